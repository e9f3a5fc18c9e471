// Elementwise's routines on vectors.
#include "families/activation/simd/curves.h"
#include "families/elementwise/problem.h"
#include "families/elementwise/simd/elementary.h"
#include "simd/spans.h"

namespace poolgrad::elementwise::POOLGRAD_ISA {
namespace {

template <class Function>
POOLGRAD_INLINE void map(const float* const* operands, float* result, int64_t count,
                         const Function& function) {
  const float *const a = operands[0], *const b = operands[1], *const c = operands[2];
  const auto at_one = [&](auto at) POOLGRAD_INLINED {
    at.store(result, function(at.load(a), at.load(b), at.load(c)));
  };
  constexpr int64_t kPair = 2 * kLanes<float>;
  int64_t i = 0;
  for (; i + kPair <= count; i += kPair) {
    const WholeVector first{i}, second{i + kLanes<float>};
    const Floats one = function(first.load(a), first.load(b), first.load(c));
    const Floats other = function(second.load(a), second.load(b), second.load(c));
    first.store(result, one);
    second.store(result, other);
  }
  for (; i < count; i += kLanes<float>)
    at_one(PartVector{i, static_cast<int>(min(kLanes<float>, count - i))});
}

template <class Mask>
POOLGRAD_INLINE Floats truth(Mask mask) {
  return keep(mask, splat(1.0F));
}

void apply(const Step& step, const float* const* operands, float* result, int64_t count) {
#define POOLGRAD_STEP(name, formula)                                              \
  case Operation::name:                                                           \
    return map(operands, result, count,                                           \
               [](Floats a, [[maybe_unused]] Floats b, [[maybe_unused]] Floats c) \
                   POOLGRAD_INLINED { return formula; })
  switch (step.operation) {
    POOLGRAD_STEP(Identity, a);
    POOLGRAD_STEP(Neg, -a);
    POOLGRAD_STEP(Abs, magnitude(a));
    POOLGRAD_STEP(Sign, magnitude(a) > 0.0F ? with_sign_of(splat(1.0F), a) : magnitude(a));
    POOLGRAD_STEP(Floor, rounded_down(a));
    POOLGRAD_STEP(Reciprocal, 1.0F / a);
    POOLGRAD_STEP(Sqrt, square_root(a));
    POOLGRAD_STEP(Exp, exp(a));
    POOLGRAD_STEP(Log, log(a));
    POOLGRAD_STEP(Sigmoid, sigmoid(a));
    POOLGRAD_STEP(Tanh, hyperbolic_tangent(a));
    POOLGRAD_STEP(Softplus, softplus(a));
    POOLGRAD_STEP(Erf, erf(a));
    POOLGRAD_STEP(Add, a + b);
    POOLGRAD_STEP(Sub, a - b);
    POOLGRAD_STEP(Mul, a * b);
    POOLGRAD_STEP(Div, a / b);
    POOLGRAD_STEP(Max, b == b ? larger(b, a) : b);
    POOLGRAD_STEP(Min, b == b ? smaller(b, a) : b);
    POOLGRAD_STEP(Equal, truth(a == b));
    POOLGRAD_STEP(Greater, truth(a > b));
    POOLGRAD_STEP(GreaterOrEqual, truth(a >= b));
    POOLGRAD_STEP(Where, a != 0.0F ? b : c);
    case Operation::Activation:
      return activation::POOLGRAD_ISA::apply(step.function, {0, count}, operands[0], nullptr, result);
    case Operation::ActivationGrad:
      return activation::POOLGRAD_ISA::apply_gradient(step.function, {0, count}, operands[0], operands[1],
                                                      nullptr, result, nullptr);
    case Operation::Constant: return;
  }
#undef POOLGRAD_STEP
}

void add_to(double* sums, const float* terms, int64_t count) {
  int64_t i = 0;
  for (; i + kLanes<double> <= count; i += kLanes<double>)
    store(sums + i, load(sums + i) + load_doubles(terms + i));
  for (; i < count; ++i) sums[i] += terms[i];
}

double sum(const float* terms, int64_t count) {
  constexpr int kChains = 4, kStep = kChains * kLanes<double>;
  double total = 0;
  int64_t i = 0;
  if (count >= kStep) {
    Doubles chains[kChains] = {};
    for (; i + kStep <= count; i += kStep) {
      POOLGRAD_UNROLL
      for (int chain = 0; chain < kChains; ++chain)
        chains[chain] += load_doubles(terms + i + chain * kLanes<double>);
    }
    total = across_lanes<kLanes<double>>(chains[0] + chains[1] + (chains[2] + chains[3]),
                                         [](Doubles a, Doubles b) { return a + b; })[0];
  }
  for (; i < count; ++i) total += terms[i];
  return total;
}

}  // namespace

Plan* tiles(const Problem& problem, const Tuning& tuning) {
  return plan_tiles(problem, {apply, add_to, sum}, tuning);
}

}  // namespace poolgrad::elementwise::POOLGRAD_ISA
