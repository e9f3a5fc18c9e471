// The vector kernels of Activation and ActivationGrad.
#include "families/activation/simd/curves.h"
#include "simd/spans.h"

namespace poolgrad::activation::POOLGRAD_ISA {

void apply(Function function, Range range, const float* x, const float* gate, float* y) {
  with_curve(function, [&](auto curve) POOLGRAD_INLINED {
    for_each_vector(range, [&](auto at) POOLGRAD_INLINED {
      const Floats value = curve.value(at.load(x));
      at.store(y, gate ? value * at.load(gate) : value);
    });
  });
}

void apply_gradient(Function function, Range range, const float* dy, const float* x, const float* gate,
                    float* dx, float* d_gate) {
  with_curve(function, [&](auto curve) POOLGRAD_INLINED {
    for_each_vector(range, [&](auto at) POOLGRAD_INLINED {
      const Floats given = at.load(dy), argument = at.load(x);
      at.store(dx, curve.gradient(argument, gate ? given * at.load(gate) : given));
      if (!gate) return;
      const Floats value = curve.value(argument);
      at.store(d_gate, value == 0.0F ? Floats{} : given * value);
    });
  });
}

Plan* forward(const Problem& problem, const Tuning& tuning) {
  const Spans spans(problem.count, 2, tuning);
  return plan_of([=](const Call& call) {
    call.parallel(spans.tasks(), [&](int64_t task) {
      apply(problem.function, spans.of(task), call.input<float>(0),
            problem.gated ? call.input<float>(1) : nullptr, call.output<float>(0));
    });
    return true;
  });
}

Plan* backward(const Problem& problem, const Tuning& tuning) {
  const Spans spans(problem.count, 3, tuning);
  return plan_of([=](const Call& call) {
    call.parallel(spans.tasks(), [&](int64_t task) {
      apply_gradient(problem.function, spans.of(task), call.input<float>(0), call.input<float>(1),
                     problem.gated ? call.input<float>(2) : nullptr, call.output<float>(0),
                     call.output<float>(1));
    });
    return true;
  });
}

}  // namespace poolgrad::activation::POOLGRAD_ISA
