// A LinearCrossEntropy with its shapes checked.
#pragma once

#include "core/part.h"
#include "families/tokens/problem.h"

namespace poolgrad::tokens {

enum Input { kX, kW, kScales, kZeros, kCodes, kU, kV, kBias, kLabels, kShares };
enum Output { kLoss, kDX, kDU, kDV, kDBias, kHits };

// X W or U V.
struct Term {
  Input source, weights;
  PartName product;
  int64_t width = 0;  // of the source; 0 if the term is absent
};

struct Head {
  Shapes shapes;
  Term frozen, trained;
  int64_t rows, classes;
  float softcap;
  bool only_scores;
};

}  // namespace poolgrad::tokens
