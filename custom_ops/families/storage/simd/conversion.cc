// The vector kernel of Narrow and Widen.
#include "families/storage/problem.h"
#include "simd/memory.h"
#include "simd/spans.h"

namespace poolgrad::storage::POOLGRAD_ISA {

Plan* conversion(const Problem& problem, const Tuning& tuning) {
  const Spans spans(problem.count, 2, tuning);
  return plan_of([=](const Call& call) {
    call.parallel(spans.tasks(), [&](int64_t task) {
      const Range span = spans.of(task);
      if (problem.narrows) {
        convert(call.output<BFloat16>(0) + span.begin, call.input<float>(0) + span.begin, length(span));
      } else {
        convert(call.output<float>(0) + span.begin, call.input<BFloat16>(0) + span.begin, length(span));
      }
    });
    return true;
  });
}

}  // namespace poolgrad::storage::POOLGRAD_ISA
