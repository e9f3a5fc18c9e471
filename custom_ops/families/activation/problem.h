// An activation function, and the two operators that apply one, as the vector builds see them.
#pragma once

#include "core/plan.h"

namespace poolgrad::activation {

// In the order of the attribute's names. Those up to LeakyRelu can tell their slope from their result.
enum class Kind { None, Relu, Relu6, LeakyRelu, Silu, HardSwish, Gelu, GeluTanh, Mish };

struct Function {
  Kind kind;
  float alpha;
};

// gelu_tanh(x) = x * sigmoid(kGeluLinear * x + kGeluCubic * x^3)
constexpr double kGeluLinear = 1.5957691216057308, kGeluCubic = kGeluLinear * 0.044715;
constexpr double kPeakDensity = 0.3989422804014327;  // of the normal distribution

struct Problem {
  Function function;
  int64_t count;
  bool gated;
};

}  // namespace poolgrad::activation
