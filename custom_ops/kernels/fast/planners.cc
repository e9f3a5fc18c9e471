// Which kernel serves which problem.
#include "kernels/fast/kernel.h"
#include "kernels/fast/vector.h"
#include "kernels/fast/windows.h"

namespace poolgrad::fast::POOLGRAD_ISA {
namespace {

// Offsets within a padded plane stay below this, which leaves 32 bits room for a vector's lanes on top.
constexpr double kMostInPlane = 1 << 26;

// A plan lists, for each cell along an axis, the windows over it. This bounds those lists.
constexpr double kMostListed = 1 << 24;

// With more windows over a cell than this, scattering dY costs less than gathering dX.
constexpr int64_t kMostGathered = kVectorBytes == 64 ? 25 : kLanes<float> + 1;

// From this size on, a maximum's gradient is cheaper one axis at a time.
constexpr int64_t kSmallestSeparable = 4;

// Longer chains of additions are left to the general kernel, which sums in double.
constexpr int64_t kLongestSum = 2048;

// A group of planes of this size still fits the cache when transposed.
constexpr int64_t kLargestTransposed = 1024;

int64_t wide_size(const Problem& problem) { return problem.type == ElementType::Float64 ? 8 : 4; }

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
    job.axes[0] = {1, 1, 1, 1, 1, 0, 0};
    --job.rank;
    index = kWidth;
  }
}

// Where the windows cut the outermost axis into equal pieces, those might as well be planes.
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

// Whether the vectors of a narrower build, which is asked next, would be enough for a row of `cells`.
bool suits_narrower_build(const Job& job, int64_t cells) {
  return kVectorBytes > 32 && 2 * cells * wide_size(job) <= kVectorBytes;
}

int64_t windows_over_a_cell(const Job& job) {
  return Windows(job, kDepth).overlap() * Windows(job, kHeight).overlap() * Windows(job, kWidth).overlap();
}

Plan* transposed(const Job& job) {
  const Job cut = job.x_plane > kLargestTransposed / 4 ? with_smallest_planes(job) : job;
  return max(cut.x_plane, cut.y_plane) <= kLargestTransposed ? planes_as_channels(cut) : nullptr;
}

// How many terms a vector of the flat kernel may have before another kernel is faster.
int64_t flat_layers(const Job& job) {
  const bool is_max = job.op == Op::MaxPoolGradFromPositions;
  if (is_max && job.x_plane >= 32 * job.y_plane) return 0;  // clearing dX is then nearly all the work
  if (!is_unrolled(job)) return !is_max && job.rank == 1 && Windows(job, kWidth).stride > 1 ? 3 : 1;
  // The unrolled kernel takes fewer steps on rows that fill its vectors, but streams only between its tiles.
  const bool waits_for_memory = job.streams && element_size(job.type) > 2;
  return waits_for_memory || job.axes[kWidth].output < 6 ? 1 : 0;
}

Plan* plan_gradient(const Job& job) {
  const Windows width(job, kWidth);
  const bool is_max = job.op == Op::MaxPoolGradFromPositions;
  if (is_max && min(job.axes[kHeight].kernel, width.kernel) >= kSmallestSeparable) {
    if (Plan* separable = separable_max_grad(job)) return separable;
  }
  if (const int64_t layers = flat_layers(job); windows_over_a_cell(job) <= 4 * layers) {
    if (Plan* flat = flat_grad(with_smallest_planes(job), layers)) return flat;
  }
  if (width.size <= 4) {
    if (Plan* plan = transposed(job)) return plan;
  }
  if (!width.adaptive && suits_narrower_build(job, width.output)) return nullptr;
  if (is_unrolled(job)) return unrolled_grad(job);
  if (is_max) return scatter_by_positions(job);
  if (suits_narrower_build(job, width.size)) return nullptr;
  if (job.rank == 1 && !width.adaptive && width.stride == 1) return long_average_grad(job);
  const double listed = static_cast<double>(width.size) * static_cast<double>(width.overlap());
  return listed > 8 * kMostListed ? nullptr : average_grad(job);
}

// Whether a forward op's own kernel would spend its time on loose ends: few windows in a row, a stride that
// it must gather cell by cell, or adaptive windows that are finished one at a time.
bool has_loose_ends(const Job& job) {
  const Windows width(job, kWidth);
  if (width.adaptive) return job.x_plane <= max(128, 24 * job.y_plane);
  return width.stride > 4 || width.output <= (job.rank > 1 ? 2 + width.stride : 3);
}

Plan* plan_forward(const Job& job) {
  if (has_loose_ends(job)) {
    if (Plan* plan = transposed(job)) return plan;
  }
  const Windows width(job, kWidth);
  if (suits_narrower_build(job, width.adaptive ? width.kernel : width.output)) return nullptr;
  return width.adaptive ? adaptive_pool(job) : max_pool(job);
}

bool is_forward(Op op) {
  return op == Op::MaxPoolWithPositions || op == Op::AdaptiveAveragePool || op == Op::AdaptiveMaxPool;
}

Plan* plan_channels_last(const Job& job) {
  const bool fills_a_vector = job.cell * wide_size(job) >= kVectorBytes;
  if (job.op == Op::MaxPoolGradFromPositions) {
    if (fills_a_vector && windows_over_a_cell(job) <= kMostGathered) return channels_last_max_grad(job);
    return fills_a_vector || kVectorBytes == 16 ? scatter_by_positions(job) : nullptr;
  }
  if (!fills_a_vector) return nullptr;
  return is_forward(job.op) ? channels_last_pool(job) : channels_last_average_grad(job);
}

}  // namespace

Plan* plan_job(const Job& job) {
  if (job.op == Op::MaxPoolGrad) return max_grad(job);
  if (job.op == Op::MaxPoolGradFromIndices) return scatter_by_indices(job);
  if (job.cell > 1) return plan_channels_last(job);
  return is_forward(job.op) ? plan_forward(job) : plan_gradient(job);
}

Plan* plan(const Problem& problem, const Tuning& tuning) {
  const int64_t written =
      problem.batch * problem.channels * (is_forward(problem.op) ? problem.y_plane : problem.x_plane);
  Job job = {problem, problem.channels_last ? problem.batch : problem.batch * problem.channels,
             problem.channels_last ? problem.channels : 1, max(1, tuning.tile_bytes / wide_size(problem)),
             written * static_cast<int64_t>(element_size(problem.type)) >= tuning.stream_bytes};
  if (job.op != Op::MaxPoolGradFromIndices) simplify(job);
  return can_serve(job) ? plan_job(job) : nullptr;
}

}  // namespace poolgrad::fast::POOLGRAD_ISA
