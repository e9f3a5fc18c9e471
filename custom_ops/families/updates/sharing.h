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
  int leading = 0;              // inputs before the first weight's: `is_taken` and `factor`, or none
  int inputs = 1, outputs = 0;  // for each weight
};

}  // namespace poolgrad::updates
