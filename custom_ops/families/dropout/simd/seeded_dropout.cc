// SeededDropout's vector kernel.
#include "families/dropout/simd/hashes.h"
#include "simd/spans.h"

namespace poolgrad::dropout::POOLGRAD_ISA {

Plan* hashed(const Problem& problem, const Tuning& tuning) {
  const Spans spans(problem.count, 2, tuning);
  return plan_of([=](const Call& call) {
    const Mask mask(problem.ratio, call.input<int64_t>(1));
    call.parallel(spans.tasks(), [&](int64_t task) {
      const float *x = call.input<float>(0), *addend = problem.has_addend ? call.input<float>(2) : nullptr;
      auto* y = call.output<float>(0);
      const float factor = mask.factor;
      Hashes hashes(mask, spans.of(task).begin, 1, kLanes<float>);
      for_each_vector(spans.of(task), [&](auto at) POOLGRAD_INLINED {
        const Floats value = keep(hashes.next(), at.load(x) * factor);
        at.store(y, addend ? value + at.load(addend) : value);
      });
    });
    return true;
  });
}

}  // namespace poolgrad::dropout::POOLGRAD_ISA
