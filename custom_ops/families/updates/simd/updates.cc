// The optimizers' vector kernels. The updates fuse no product, so they round as standard operators would.
#include "families/updates/problem.h"
#include "simd/functions.h"
#include "simd/spans.h"

namespace poolgrad::updates::POOLGRAD_ISA {
namespace {

// The steps are not inlined, which keeps their arithmetic within the life of DenormalsAsZero.
POOLGRAD_NOINLINE void adamw_step(const Problem& /*problem*/, const Call& call, Range range) {
  const AdamW rule(call);
  const float *w = call.input<float>(0), *dw = call.input<float>(1);
  const float *means = call.input<float>(2), *squares = call.input<float>(3);
  float *next_w = call.output<float>(0), *next_means = call.output<float>(1),
        *next_squares = call.output<float>(2);
  for_each_vector(range, [&](auto at) POOLGRAD_INLINED {
    const Floats g = at.load(dw);
    const Floats mean = at.load(means) * (1 - rule.mean_rate) + g * rule.mean_rate;
    const Floats square = at.load(squares) * (1 - rule.square_rate) + g * rule.square_rate * g;
    at.store(next_w, at.load(w) * rule.retained - mean / (square_root(square) + rule.eps) * rule.step_size);
    at.store(next_means, mean);
    at.store(next_squares, square);
  });
}

POOLGRAD_NOINLINE void sgd_step(const Problem& problem, const Call& call, Range range) {
  const Sgd rule(call);
  const float *w = call.input<float>(0), *dw = call.input<float>(1);
  const float* velocity = problem.has_velocity ? call.input<float>(2) : nullptr;
  float *next_w = call.output<float>(0), *next_velocity = call.output<float>(1);
  for_each_vector(range, [&](auto at) POOLGRAD_INLINED {
    const Floats weight = at.load(w);
    Floats g = at.load(dw) + rule.weight_decay * weight;
    if (velocity) {
      g = rule.momentum * at.load(velocity) + g;
      at.store(next_velocity, g);
    }
    at.store(next_w, weight - rule.learning_rate * g);
  });
}

// The moments of a unit that gets no gradient decay into denormal numbers, and would stay there.
Plan* plan_update(const Problem& problem, const Tuning& tuning,
                  void (*step)(const Problem&, const Call&, Range)) {
  const Spans spans(problem.count, 4, tuning);
  return plan_of([=](const Call& call) {
    call.parallel(spans.tasks(), [&](int64_t task) {
      const DenormalsAsZero flushing;
      step(problem, call, spans.of(task));
    });
    return true;
  });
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

Plan* adamw(const Problem& problem, const Tuning& tuning) { return plan_update(problem, tuning, adamw_step); }
Plan* sgd(const Problem& problem, const Tuning& tuning) { return plan_update(problem, tuning, sgd_step); }

Plan* l2_norm(const Problem& problem, const Tuning& tuning) {
  const Spans spans(problem.count, 1, tuning);
  return plan_of([=](const Call& call) {
    const Scratch scratch(spans.tasks() * kSize<double>);
    auto* sums = scratch.as<double>();
    call.parallel(spans.tasks(),
                  [&](int64_t task) { sums[task] = sum_span(call.input<float>(0), spans.of(task)); });
    double sum = 0;
    for (int64_t task = 0; task < spans.tasks(); ++task) sum += sums[task];
    *call.output<float>(0) = static_cast<float>(__builtin_sqrt(sum));
    return true;
  });
}

}  // namespace poolgrad::updates::POOLGRAD_ISA
