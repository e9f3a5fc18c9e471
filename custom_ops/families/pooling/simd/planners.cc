// The tuned kernels in order of preference, and the problems that they can serve at all.
#include "families/pooling/simd/kernel.h"

namespace poolgrad::pooling::POOLGRAD_ISA {
namespace {

// Offsets within a padded plane stay below this, which leaves 32 bits room for a vector's lanes on top.
constexpr double kMostInPlane = 1 << 26;

// A plan lists, for each cell along an axis, the windows over it. This bounds those lists.
constexpr double kMostListed = 1 << 24;

// Longer chains of additions are left to the general kernel, which sums in double.
constexpr int64_t kLongestSum = 2048;

// How far a window, a stride or a pad may exceed the input.
constexpr int64_t kMostOvershoot = 32;

constexpr int bit(Op op) { return 1 << static_cast<int>(op); }
constexpr int kMaxGrad = bit(Op::MaxPoolGradFromPositions), kAverageGrad = bit(Op::AveragePoolGrad);
constexpr int kAverageGrads = kAverageGrad | bit(Op::AdaptiveAveragePoolGrad);
constexpr int kAdaptive = bit(Op::AdaptiveAveragePool) | bit(Op::AdaptiveMaxPool);
constexpr int kForward = kAdaptive | bit(Op::MaxPoolWithPositions);

enum Layout { kFirst = 1, kLast = 2, kEither = 3 };

constexpr struct {
  Planner* planner;
  int ops;
  Layout layout;
} kKernels[] = {
    {max_grad, bit(Op::MaxPoolGrad), kEither},
    {scatter_by_indices, bit(Op::MaxPoolGradFromIndices), kEither},
    {separable_max_grad, kMaxGrad, kFirst},
    {stepped_average_grad, kAverageGrads, kFirst},
    {flat_grad, kMaxGrad | kAverageGrads, kFirst},
    {planes_as_channels, kMaxGrad | kAverageGrads | kForward, kFirst},
    {unrolled_grad, kMaxGrad | kAverageGrad, kFirst},
    {long_average_grad, kAverageGrad, kFirst},
    {average_grad, kAverageGrads, kFirst},
    {adaptive_pool, kAdaptive, kFirst},
    {max_pool, bit(Op::MaxPoolWithPositions), kFirst},
    {channels_as_planes, kMaxGrad | kAverageGrads | (kForward & ~bit(Op::AdaptiveMaxPool)), kLast},
    {few_windows_grad, kMaxGrad | kAverageGrads, kLast},
    {channels_last_max_grad, kMaxGrad, kLast},
    {channels_last_average_grad, kAverageGrads, kLast},
    {channels_last_pool, kForward, kLast},
    {scatter_by_positions, kMaxGrad, kEither},
};

bool has_empty_window(const Windows& axis) {
  if (axis.adaptive) return false;
  if (axis.dilation <= axis.size) return axis.cells(0).count == 0 || axis.cells(axis.output - 1).count == 0;
  for (int64_t window = 0; window < axis.output; ++window) {
    if (axis.cells(window).count == 0) return true;
  }
  return false;
}

// Drops the axes that pool nothing, so that the kernels see long rows: one of a single cell, as when a 1-D
// pool is written as a 2-D one, and an outermost one whose cells might as well be planes.
void simplify(Job& job) {
  for (int index = kWidth; job.rank > 1 && index >= kMaxAxes - job.rank;) {
    const Windows axis(job, index);
    const bool is_idle = axis.kernel == 1 && axis.pad_begin == 0 && axis.output == axis.size &&
                         (axis.size == 1 || (axis.stride == 1 && index == kMaxAxes - job.rank));
    if (!is_idle) {
      --index;
      continue;
    }
    job.planes *= axis.size;
    job.x_plane /= axis.size;
    job.y_plane /= axis.size;
    for (int i = index; i > 0; --i) job.axes[i] = job.axes[i - 1];
    job.axes[0] = kUnitAxis;
    --job.rank;
    index = kWidth;
  }
}

bool can_serve(const Job& job) {
  if (job.op == Op::MaxPoolGradFromIndices) {
    // A half type needs scratch for a whole plane.
    const bool fits =
        element_size(job.type) > 2 || static_cast<double>(job.x_plane * job.cell) <= kMostInPlane;
    return fits && (!job.column_major || job.rank == 1);
  }
  if (job.op == Op::AdaptiveAveragePool) {
    // Channels first, a row is summed in blocks of vectors.
    const int64_t along_row = Windows(job, kWidth).kernel / (job.cell == 1 ? 256 : 1);
    if (max(Windows(job, kDepth).kernel * Windows(job, kHeight).kernel, along_row) > kLongestSum)
      return false;
  }
  double padded = static_cast<double>(job.cell), rows = 1, taps = 1;
  for (int index = 0; index < kMaxAxes; ++index) {
    const Windows axis(job, index);
    const int64_t cells = max(axis.output, axis.size + axis.pad_begin + axis.pad_end);
    padded *= static_cast<double>(cells);
    if (padded > kMostInPlane || has_empty_window(axis)) return false;
    taps *= static_cast<double>(axis.kernel);
    if (index != kWidth) rows *= static_cast<double>(cells);
    if (index != kWidth && rows * static_cast<double>(ceil_div(axis.extent(), axis.stride)) > kMostListed)
      return false;
  }
  return job.op != Op::MaxPoolGrad || taps <= kNoPosition;
}

}  // namespace

int64_t wide_size(const Problem& problem) { return problem.type == ElementType::Float64 ? 8 : 4; }

int64_t windows_over_a_cell(const Job& job) {
  return Windows(job, kDepth).overlap() * Windows(job, kHeight).overlap() * Windows(job, kWidth).overlap();
}

bool fills_a_vector(const Job& job) { return job.cell * wide_size(job) >= kVectorBytes; }

bool suits_narrower_build(const Job& job, int64_t cells) {
  // An average does little beside storing, so a vector and a half is better had as three narrow ones.
  const int64_t halves = ceil_div(2 * cells * wide_size(job), kVectorBytes);
  return kVectorBytes > 32 && (halves <= 1 || (halves == 3 && job.op == Op::AveragePoolGrad));
}

Job with_smallest_planes(Job job) {
  const Windows axis(job, kMaxAxes - job.rank);
  if (axis.kernel != axis.stride || axis.dilation != 1 || axis.pad_begin != 0) return job;
  if (axis.size != axis.output * axis.stride) return job;
  job.planes *= axis.output;
  job.x_plane /= axis.output;
  job.y_plane /= axis.output;
  job.axes[kMaxAxes - job.rank] = {axis.kernel, 1, axis.kernel, axis.stride, 1, 0, 0};
  return job;
}

PoolPlan* plan_job(const Job& job) {
  for (const auto& kernel : kKernels) {
    if (!(kernel.ops & bit(job.op)) || !(kernel.layout & (job.cell > 1 ? kLast : kFirst))) continue;
    if (PoolPlan* plan = kernel.planner(job)) return plan;
  }
  return nullptr;
}

Plan* tuned(const Problem& problem, const Tuning& tuning) {
  for (const Axis& axis : problem.axes) {
    const int64_t extent = (axis.kernel - 1) * axis.dilation + 1;
    if (max(max(extent, axis.stride), max(axis.pad_begin, axis.pad_end)) > axis.size + kMostOvershoot)
      return nullptr;
  }
  const int64_t written =
      problem.batch * problem.channels * (is_gradient(problem.op) ? problem.x_plane : problem.y_plane);
  Job job = {problem,
             tuning,
             problem.channels_last ? problem.batch : problem.batch * problem.channels,
             problem.channels_last ? problem.channels : 1,
             max(1, tuning.tile_bytes / wide_size(problem)),
             written * element_size(problem.type) >= tuning.stream_bytes};
  if (job.op != Op::MaxPoolGradFromIndices) simplify(job);
  return can_serve(job) ? plan_job(job) : nullptr;
}

}  // namespace poolgrad::pooling::POOLGRAD_ISA
