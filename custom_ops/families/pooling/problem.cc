#include "families/pooling/problem.h"

#include <atomic>

namespace poolgrad::pooling {
namespace {

// The taps of a window that land on cells low <= cell < high.
Range taps_within(const Axis& axis, int64_t window, int64_t low, int64_t high) {
  const int64_t start = window * axis.stride - axis.pad_begin;
  const auto taps_before = [&](int64_t cell) -> int64_t {
    if (cell <= start) return 0;
    if (cell > start + (axis.kernel - 1) * axis.dilation) return axis.kernel;
    return (cell - start + axis.dilation - 1) / axis.dilation;
  };
  return {taps_before(low), taps_before(high)};
}

}  // namespace

bool has_window(Op op) {
  return op == Op::AveragePoolGrad || op == Op::MaxPoolGrad || op == Op::MaxPoolWithPositions ||
         op == Op::MaxPoolGradFromPositions;
}

bool is_gradient(Op op) {
  return op != Op::MaxPoolWithPositions && op != Op::AdaptiveAveragePool && op != Op::AdaptiveMaxPool;
}

Range real_taps(const Axis& axis, int64_t window) { return taps_within(axis, window, 0, axis.size); }

int64_t tap_count(const Axis& axis, int64_t window, bool include_pad) {
  const Range taps = include_pad ? taps_within(axis, window, -axis.pad_begin, axis.size + axis.pad_end)
                                 : real_taps(axis, window);
  return taps.end - taps.begin;
}

Range adaptive_cells(const Axis& axis, int64_t window) {
  return {window * axis.size / axis.output, ((window + 1) * axis.size + axis.output - 1) / axis.output};
}

PoolPlan::PoolPlan(const Problem& problem, const Tuning& tuning)
    : op_(problem.op),
      bytes_(problem.batch * problem.channels * (problem.x_plane + problem.y_plane) *
             element_size(problem.type)),
      tuning_(tuning) {}

PoolPlan::~PoolPlan() = default;

bool PoolPlan::run(const Call& call) const {
  Tensors tensors{};
  (is_gradient(op_) ? tensors.dy : tensors.x) = call.inputs[0];
  (is_gradient(op_) ? tensors.dx : tensors.y) = call.outputs[0];
  if (op_ == Op::MaxPoolGrad) tensors.x = call.inputs[1];
  if (op_ == Op::MaxPoolGradFromPositions) tensors.positions = call.input<uint8_t>(1);
  if (op_ == Op::MaxPoolGradFromIndices) tensors.indices = call.input<int64_t>(1);
  if (op_ == Op::MaxPoolWithPositions) tensors.positions_out = call.output<uint8_t>(1);
  if (op_ == Op::AdaptiveMaxPool) tensors.indices_out = call.output<int64_t>(1);

  const Work all = work();
  const Split split(all.units, bytes_, tuning_);
  std::atomic<bool> served{true};
  call.parallel(split.tasks, [&](int64_t task) {
    const Scratch scratch(static_cast<int64_t>(all.scratch_bytes));
    if (!run_units(tensors, split.of(task), scratch.as<void>())) served = false;
  });
  return served;
}

}  // namespace poolgrad::pooling
