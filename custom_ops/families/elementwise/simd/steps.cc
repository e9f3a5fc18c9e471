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

void spread(const float* from, int64_t step, int64_t rows, int64_t columns, float* to) {
  for (int64_t row = 0; row < rows; ++row, to += columns) {
    const Floats value = splat(from[row * step]);
#pragma GCC unroll 2
    for (int64_t i = 0; i < columns; i += kLanes<float>) store(to + i, value);
  }
}

constexpr int kChains = 4, kDoubles = kLanes<double>;

template <int Chains>
POOLGRAD_INLINE void add_strip(const float* terms, int64_t rows, int64_t columns, double* sums) {
  Doubles chains[Chains];
  POOLGRAD_UNROLL
  for (int64_t i = 0; i < Chains; ++i) chains[i] = load(sums + i * kDoubles);
  for (int64_t row = 0; row < rows; ++row) {
    POOLGRAD_UNROLL
    for (int64_t i = 0; i < Chains; ++i) chains[i] += load_doubles(terms + row * columns + i * kDoubles);
  }
  POOLGRAD_UNROLL
  for (int64_t i = 0; i < Chains; ++i) store(sums + i * kDoubles, chains[i]);
}

void add_down(const float* terms, int64_t rows, int64_t columns, double* sums) {
  constexpr int64_t kStrip = int64_t{kChains} * kDoubles;
  int64_t i = 0;
  for (; i + kStrip <= columns; i += kStrip) add_strip<kChains>(terms + i, rows, columns, sums + i);
  for (; i + kDoubles <= columns; i += kDoubles) add_strip<1>(terms + i, rows, columns, sums + i);
  for (; i < columns; ++i) {
    double sum = sums[i];
    for (int64_t row = 0; row < rows; ++row) sum += terms[row * columns + i];
    sums[i] = sum;
  }
}

void add_across(const float* terms, int64_t rows, int64_t columns, double* sums) {
  constexpr int64_t kStrip = int64_t{kChains} * kDoubles;
  const int64_t strips = columns / kStrip;
  for (int64_t row = 0; row < rows; ++row, terms += columns) {
    double sum = sums[row];
    if (strips > 0) {
      double lanes[kStrip] = {};
      add_strip<kChains>(terms, strips, kStrip, lanes);
      Doubles all{};
      for (int64_t i = 0; i < kStrip; i += kDoubles) all += load(lanes + i);
      sum += across_lanes<kDoubles>(all, [](Doubles a, Doubles b) { return a + b; })[0];
    }
    for (int64_t i = strips * kStrip; i < columns; ++i) sum += terms[i];
    sums[row] = sum;
  }
}

}  // namespace

Plan* tiles(const Problem& problem, const Tuning& tuning) {
  return plan_tiles(problem, {apply, spread, add_down, add_across}, tuning);
}

}  // namespace poolgrad::elementwise::POOLGRAD_ISA
