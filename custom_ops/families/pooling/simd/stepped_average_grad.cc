// The gradient of an average along one axis with a long stride, channels first, in float32.
//
// dX changes only where a window begins or ends, so each step between is summed once and filled in.
#include "families/pooling/simd/kernel.h"

namespace poolgrad::pooling::POOLGRAD_ISA {
namespace {

struct Step {
  int64_t cells;
  Range windows;
};

class SteppedAverageGrad final : public Kernel {
 public:
  explicit SteppedAverageGrad(const Job& job) : Kernel(job), group_(max(1, job.tile_cells / job.x_plane)) {
    const Windows axis(job, kWidth);
    for (int64_t cell = 0; cell < axis.size; ++cell) {
      const Range around = axis.around(cell);
      const Range before = cell > 0 ? steps_[steps_.size() - 1].windows : Range{-1, -1};
      if (around.begin != before.begin || around.end != before.end) steps_.push({0, around});
      ++steps_[steps_.size() - 1].cells;
    }
    for (int64_t window = 0; window < axis.output; ++window) {
      weights_.push(static_cast<float>(1 / static_cast<double>(axis.divisor(window))));
    }
    units_ = ceil_div(job.planes, group_);
    buffer_ = reserve<float>(group_ * job.x_plane + kLanes<float>);
  }

  bool run_units(const Tensors& tensors, Range units, void* scratch) const override {
    const int64_t end = min(job_.planes, units.end * group_);
    Output<float> output(static_cast<float*>(tensors.dx), end * job_.x_plane - kLanes<float>,
                         buffer_.in(scratch), job_.streams);
    for (int64_t first = units.begin * group_; first < end; first += group_) {
      const int64_t planes = min(group_, end - first);
      float* const dx = output.open(first * job_.x_plane, planes * job_.x_plane);
      for (int64_t plane = 0; plane < planes; ++plane) {
        fill(dx + plane * job_.x_plane,
             static_cast<const float*>(tensors.dy) + (first + plane) * job_.y_plane);
      }
      output.close();
    }
    return true;
  }

 private:
  // A step's last vector runs into the next step, which then overwrites it.
  void fill(float* dx, const float* dy) const {
    const float* const weights = weights_.data();
    for (const Step step : steps_) {
      float sum = 0;
      for (int64_t window = step.windows.begin; window < step.windows.end; ++window)
        sum += dy[window] * weights[window];
      for (int64_t cell = 0; cell < step.cells; cell += kLanes<float>) store(dx + cell, splat(sum));
      dx += step.cells;
    }
  }

  int64_t group_;  // planes in a unit
  Table<Step> steps_;
  Table<float> weights_;
  Slot<float> buffer_;
};

}  // namespace

PoolPlan* stepped_average_grad(const Job& job) {
  constexpr int64_t kShortestStride = 12, kLongestRow = 1 << 16;
  const Windows axis(job, kWidth);
  if (job.type != ElementType::Float32 || job.rank != 1 || axis.dilation != 1) return nullptr;
  // Without overlap, a vector of dX has a single term in the other kernels.
  const bool suits = axis.stride >= kShortestStride && axis.overlap() > 1 && axis.size <= kLongestRow;
  return suits ? new SteppedAverageGrad(job) : nullptr;
}

}  // namespace poolgrad::pooling::POOLGRAD_ISA
