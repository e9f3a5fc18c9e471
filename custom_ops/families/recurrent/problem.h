// One direction of a recurrent layer, with its shapes checked.
#pragma once

#include "core/plan.h"

namespace poolgrad::recurrent {

enum class Cell { Rnn, Gru, Lstm };

enum class Kind {
  Sigmoid,
  Tanh,
  Relu,
  Affine,
  LeakyRelu,
  ThresholdedRelu,
  ScaledTanh,
  HardSigmoid,
  Elu,
  Softsign,
  Softplus
};

struct Curve {
  Kind kind;
  float alpha, beta;
  float clip;  // bounds the argument, unless it is 0
};

struct Problem {
  Cell cell;
  Curve f, g, h;
  int64_t time, batch, hidden, gates;
  bool is_gradient, reverse, input_forget;
  bool has_v, has_lengths, has_dy;
  bool has_h, has_c;  // the first states or, in the gradient, those of the last
};

// The places of the tensors.
struct In {
  static constexpr int kX = 0, kR = 1, kV = 2, kLengths = 3, kH = 4, kC = 5;
};
struct Out {
  static constexpr int kY = 0, kH = 1, kC = 2, kSums = 3, kPrevious = 4, kKept = 5;
};
struct GradIn {
  static constexpr int kDy = 0, kH = 1, kC = 2, kR = 3, kV = 4, kLengths = 5, kSums = 6, kPrevious = 7,
                       kKept = 8;
};
struct GradOut {
  static constexpr int kDx = 0, kTerms = 1, kH = 2, kC = 3;
};

// Null if the node has none. Refuses a length that does not fit the time axis.
const int64_t* checked_lengths(const Problem& problem, const Call& call);

Plan* general(const Problem& problem, const Tuning& tuning);

}  // namespace poolgrad::recurrent
