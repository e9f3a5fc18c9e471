#include "families/activation/function.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"

namespace poolgrad::activation {
namespace {

// The smooth functions are x times a gate that rises from 0 to 1.
struct Gate {
  double level;
  double growth;  // x times the level's slope
};

Gate gate_at(Function function, double x) {
  constexpr double kFlat = 1000;  // every gate is 0 or 1 beyond this, even in float64
  const double u = std::clamp(function.kind == Kind::Silu ? function.alpha * x : x, -kFlat, kFlat);
  if (function.kind == Kind::Gelu) {
    return {std::erfc(-u * std::sqrt(0.5)) / 2, u * kPeakDensity * std::exp(-u * u / 2)};
  }
  if (function.kind == Kind::Mish) {
    const double level = u < -64 ? 0 : std::tanh(std::log1p(std::exp(u)));
    return {level, level == 0 ? 0 : u * (1 - level * level) / (1 + std::exp(-u))};
  }
  const double linear = function.kind == Kind::Silu ? u : kGeluLinear * u;
  const double cubic = function.kind == Kind::Silu ? 0 : kGeluCubic * u * u * u;
  if (linear + cubic < -64) return {0, 0};  // as the vector kernels' exponential does
  const double level = 1 / (1 + std::exp(-linear - cubic));
  return {level, (linear + 3 * cubic) * level * (1 - level)};
}

}  // namespace

Function read_function(const Attributes& attributes) {
  const auto kind =
      static_cast<Kind>(attributes.choice("activation", {"none", "relu", "relu6", "leaky_relu", "silu",
                                                         "hard_swish", "gelu", "gelu_tanh", "mish"}));
  const float alpha = attributes.real("alpha");
  if (kind != Kind::LeakyRelu) return {kind, alpha};
  if (alpha < 0) fail("alpha is ", decimal(alpha), ", expected a slope of at least 0 for leaky_relu");
  return {alpha == 0 ? Kind::Relu : kind, alpha};
}

double value_at(Function function, double x) {
  switch (function.kind) {
    case Kind::None: return x;
    case Kind::Relu: return x < 0 ? 0 : x;
    case Kind::Relu6: return std::clamp(x, 0.0, 6.0);
    case Kind::LeakyRelu: return x > 0 ? x : function.alpha * x;
    case Kind::HardSwish: return x <= -3 ? 0 : x * std::min(x / 6 + 0.5, 1.0);
    default: break;
  }
  const double level = gate_at(function, x).level;
  return level == 0 ? 0 : x * level;
}

double gradient_at(Function function, double x, double dy) {
  switch (function.kind) {
    case Kind::None: return dy;
    case Kind::Relu: return x <= 0 ? 0 : dy;
    case Kind::Relu6: return x <= 0 || x >= 6 ? 0 : dy;
    case Kind::LeakyRelu: return x > 0 ? dy : function.alpha * dy;
    case Kind::HardSwish: return x <= -3 ? 0 : dy * (x >= 3 ? 1 : x / 3 + 0.5);
    default: break;
  }
  const Gate gate = gate_at(function, x);
  return dy * (gate.level + gate.growth);
}

}  // namespace poolgrad::activation
