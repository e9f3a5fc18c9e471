// The optimizers' vector kernels. The updates fuse no product, so they round as standard operators would.
#include "families/updates/problem.h"
#include "simd/functions.h"
#include "simd/spans.h"

namespace poolgrad::updates::POOLGRAD_ISA {
namespace {

// The steps are not inlined, which keeps their arithmetic within the life of DenormalsAsZero.
POOLGRAD_NOINLINE void adamw_step(const Weight& weight, Range range) {
  const AdamW rule(weight);
  const float factor = weight.factor;
  const float *w = weight.inputs[0], *dw = weight.inputs[1];
  const float *means = weight.inputs[2], *squares = weight.inputs[3];
  float *next_w = weight.outputs[0], *next_means = weight.outputs[1], *next_squares = weight.outputs[2];
  for_each_vector(range, [&](auto at) POOLGRAD_INLINED {
    const Floats g = (dw ? at.load(dw) : Floats{}) * factor;
    const Floats mean = at.load(means) * (1 - rule.mean_rate) + g * rule.mean_rate;
    const Floats square = at.load(squares) * (1 - rule.square_rate) + g * rule.square_rate * g;
    at.store(next_w, at.load(w) * rule.retained - mean / (square_root(square) + rule.eps) * rule.step_size);
    at.store(next_means, flushed(mean));
    at.store(next_squares, flushed(square));
  });
}

POOLGRAD_NOINLINE void sgd_step(const Weight& weight, Range range) {
  const Sgd rule(weight);
  const float factor = weight.factor;
  const float *w = weight.inputs[0], *dw = weight.inputs[1];
  const float* velocity = weight.has_moments ? weight.inputs[2] : nullptr;
  float *next_w = weight.outputs[0], *next_velocity = weight.outputs[1];
  if (!dw && !velocity && rule.weight_decay == 0 && next_w == w) return;
  for_each_vector(range, [&](auto at) POOLGRAD_INLINED {
    const Floats old = at.load(w);
    Floats g = (dw ? at.load(dw) : Floats{}) * factor + rule.weight_decay * old;
    if (velocity) {
      g = rule.momentum * at.load(velocity) + g;
      at.store(next_velocity, flushed(g));
    }
    at.store(next_w, old - rule.learning_rate * g);
  });
}

// The moments of a unit that gets no gradient decay into denormal numbers, and would stay there.
template <Step kStep>
void flushing(const Weight& weight, Range range) {
  const DenormalsAsZero while_updating;
  kStep(weight, range);
}

double sum_span(const float* x, Range range) {
  constexpr int kChains = 4;
  Doubles sums[kChains] = {};
  int64_t i = range.begin;
  while (i + kChains * kLanes<double> <= range.end) {
    for (Doubles& sum : sums) {
      const Doubles value = load_doubles(x + i);
      sum += value * value;
      i += kLanes<double>;
    }
  }
  const Doubles lanes = (sums[0] + sums[1]) + (sums[2] + sums[3]);
  double sum = 0;
  for (int lane = 0; lane < kLanes<double>; ++lane) sum += lanes[lane];
  for (; i < range.end; ++i) sum += double{x[i]} * x[i];
  return sum;
}

}  // namespace

Plan* adamw(const Problem& problem, const Tuning& tuning) {
  return plan_update(problem, tuning, flushing<adamw_step>);
}

Plan* sgd(const Problem& problem, const Tuning& tuning) {
  return plan_update(problem, tuning, flushing<sgd_step>);
}

Plan* l2_norm(const Problem& problem, const Tuning& tuning) { return plan_norm(problem, tuning, sum_span); }

}  // namespace poolgrad::updates::POOLGRAD_ISA
