// The tensors of one node, whose items are shared among the same tasks.
#pragma once

#include <vector>

#include "families/updates/problem.h"

namespace poolgrad::updates {

constexpr int kMostInputs = 9, kMostOutputs = 3;  // for one weight

struct Problem {
  struct Tensor {
    int64_t count;
    bool has_moments;
  };

  std::vector<Tensor> tensors;
  int leading = 0;              // inputs before the first weight's: `is_taken`, `factor` and `rows`, or fewer
  int inputs = 1, outputs = 0;  // for each weight
  int64_t rows = -1, width = 0;  // of dW, if it has only some rows of a table
};

}  // namespace poolgrad::updates
