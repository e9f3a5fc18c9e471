// Narrow and Widen, between which the forward pass's tensors wait for the backward pass as bfloat16.
// Narrow's empty Done and Widen's unread After only fix their places in a run.
#include "core/half.h"
#include "core/operator.h"
#include "families/storage/problem.h"

namespace poolgrad::storage {

POOLGRAD_DECLARE_BUILDS(conversion, Problem)

namespace {

Plan* general(const Problem& problem, const Tuning& tuning) {
  const Split split(problem.count, 6 * problem.count, tuning);
  return plan_of([=](const Call& call) {
    call.parallel(split.tasks, [&](int64_t task) {
      for (int64_t i = split.of(task).begin; i < split.of(task).end; ++i) {
        if (problem.narrows) {
          call.output<BFloat16>(0)[i] = to_bfloat16(call.input<float>(0)[i]);
        } else {
          call.output<float>(0)[i] = widen(call.input<BFloat16>(0)[i]);
        }
      }
    });
    return true;
  });
}

class Conversion {
 public:
  Conversion(const Attributes& /*attributes*/, bool narrows) : narrows_(narrows) {}

  Problem check(const Inputs& inputs) const {
    return {checked_count("X's shape", inputs.shapes[0]), narrows_};
  }

  Shapes output_shapes(const Inputs& inputs) const {
    return narrows_ ? Shapes{inputs.shapes[0], absent()} : Shapes{inputs.shapes[0]};
  }

 private:
  bool narrows_;
};

bool define_conversions() {
  constexpr ElementType kWide = ElementType::Float32, kNarrow = ElementType::BFloat16;
  const std::vector<Kernel<Problem>> kernels = {POOLGRAD_BUILDS(conversion), {"general", {general}}};
  define<Conversion>({"Narrow", {{"X"}}, {{"Y", kNarrow}, {"Done"}}, {kWide}, {}}, kernels, true);
  return define<Conversion>({"Widen", {{"X", kNarrow}, {"After"}}, {{"Y"}}, {kWide}, {}}, kernels, false);
}

[[maybe_unused]] const bool kDefined = define_conversions();

}  // namespace
}  // namespace poolgrad::storage
