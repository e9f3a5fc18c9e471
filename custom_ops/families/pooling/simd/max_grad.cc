// MaxPoolGrad: finds the winners of a few planes at a time, and hands their positions to the backward kernel.
#include "families/pooling/simd/kernel.h"

namespace poolgrad::pooling::POOLGRAD_ISA {
namespace {

// A unit is this many tiles, which keeps its positions in the cache.
constexpr int64_t kTilesInUnit = 16;

// The two kernels for some of a job's planes.
struct Pair {
  bool prepare(Job job, int64_t planes) {
    job.planes = planes;
    job.op = Op::MaxPoolGradFromPositions;
    backward.plan = plan_job(job);
    job.op = Op::MaxPoolWithPositions;
    job.streams = false;
    forward.plan = plan_job(job);
    return backward.plan && forward.plan;
  }

  int64_t scratch_bytes() const { return max(forward->work().scratch_bytes, backward->work().scratch_bytes); }

  OwnedPlan forward, backward;
};

class MaxGrad final : public Kernel {
 public:
  explicit MaxGrad(const Job& job)
      : Kernel(job),
        group_(min(job.planes, max(1, kTilesInUnit * job.tile_cells / (job.x_plane * job.cell)))) {
    units_ = ceil_div(job.planes, group_);
    const int64_t left = job.planes % group_;
    usable = full_.prepare(job, group_) && (left == 0 || partial_.prepare(job, left));
    if (!usable) return;
    positions_ = reserve<uint8_t>(group_ * job.y_plane * job.cell);
    shared_ = reserve<char>(max(full_.scratch_bytes(), left == 0 ? 0 : partial_.scratch_bytes()));
  }

  bool run_units(const Tensors& tensors, Range units, void* scratch) const override {
    const int64_t bytes = job_.cell * element_size(job_.type);
    for (int64_t unit = units.begin; unit < units.end; ++unit) {
      const int64_t plane = unit * group_;
      Tensors part = {};  // no Y, which tells the forward kernel to skip it
      part.x = static_cast<const char*>(tensors.x) + plane * job_.x_plane * bytes;
      part.dy = static_cast<const char*>(tensors.dy) + plane * job_.y_plane * bytes;
      part.dx = static_cast<char*>(tensors.dx) + plane * job_.x_plane * bytes;
      part.positions = part.positions_out = positions_.in(scratch);
      const Pair& pair = plane + group_ <= job_.planes ? full_ : partial_;
      const PoolPlan* const passes[] = {pair.forward.plan, pair.backward.plan};
      for (const PoolPlan* plan : passes) {
        if (!plan->run_units(part, {0, plan->work().units}, shared_.in(scratch))) return false;
      }
    }
    return true;
  }

  bool usable;

 private:
  int64_t group_;
  Pair full_, partial_;
  Slot<uint8_t> positions_;
  Slot<char> shared_;
};

}  // namespace

PoolPlan* max_grad(const Job& job) {
  auto* kernel = new MaxGrad(job);
  if (kernel->usable) return kernel;
  delete kernel;
  return nullptr;
}

}  // namespace poolgrad::pooling::POOLGRAD_ISA
