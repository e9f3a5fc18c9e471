// What the tuned kernels share, and the list of them.
#pragma once

#include "families/pooling/simd/windows.h"
#include "simd/memory.h"

namespace poolgrad::pooling::POOLGRAD_ISA {

// A Problem that the tuned kernels can serve: each window holds a cell of X, and offsets within a plane fit
// 32 bits. With channels last, a "plane" is a whole image, and each of its cells holds all channels.
struct Job : Problem {
  Tuning tuning;
  int64_t planes;
  int64_t cell;  // elements in one cell
  int64_t tile_cells;
  bool streams;  // whether dX, or Y, is written past the cache
};

// A place in a task's scratch memory.
template <class E>
struct Slot {
  size_t offset = 0;
  E* in(void* scratch) const { return reinterpret_cast<E*>(static_cast<char*>(scratch) + offset); }
};

// A plan that serves inside another.
struct OwnedPlan {
  OwnedPlan() = default;
  OwnedPlan(const OwnedPlan&) = delete;
  OwnedPlan& operator=(const OwnedPlan&) = delete;
  ~OwnedPlan() { delete plan; }
  const PoolPlan* operator->() const { return plan; }

  PoolPlan* plan = nullptr;
};

class Kernel : public PoolPlan {
 public:
  Work work() const final { return {units_, scratch_bytes_}; }

 protected:
  explicit Kernel(const Job& job) : PoolPlan(job, job.tuning), job_(job) {}

  // Room for `count` elements, with `before` more ahead of the slot.
  template <class E>
  Slot<E> reserve(int64_t count, int64_t before = 0) {
    const size_t offset = scratch_bytes_ + round_up(before * kSize<E>, kScratchAlignment);
    scratch_bytes_ = offset + round_up(count * kSize<E>, kScratchAlignment);
    return {offset};
  }

  const Job job_;
  int64_t units_ = 0;

 private:
  size_t scratch_bytes_ = 0;
};

// Each TypedKernel needs a name of its own: GCC merges these functions across unnamed namespaces.
template <template <class> class TypedKernel>
PoolPlan* make_kernel(const Job& job) {
  return with_real_type(job.type,
                        [&](auto zero) -> PoolPlan* { return new TypedKernel<decltype(zero)>(job); });
}

int64_t wide_size(const Problem& problem);
int64_t windows_over_a_cell(const Job& job);
bool fills_a_vector(const Job& job);  // with one cell's channels

// Whether the vectors of a narrower build, which is asked next, would be enough for a row of `cells`.
bool suits_narrower_build(const Job& job, int64_t cells);

// Where the windows cut the outermost axis into equal pieces, those might as well be planes.
Job with_smallest_planes(Job job);

// The first kernel in the list that takes `job`, or null.
PoolPlan* plan_job(const Job& job);

// Each returns null to decline.
using Planner = PoolPlan*(const Job& job);
Planner adaptive_pool, average_grad, flat_grad, long_average_grad, max_pool, planes_as_channels;
Planner separable_max_grad, unrolled_grad, max_grad, scatter_by_indices, scatter_by_positions;
Planner channels_last_average_grad, channels_last_max_grad, channels_last_pool;
Planner channels_as_planes, few_windows_grad, stepped_average_grad;

bool is_unrolled(const Job& job);  // whether that kernel has a class for this window and type
PoolPlan* any_scatter_by_positions(const Job& job);  // never declines

}  // namespace poolgrad::pooling::POOLGRAD_ISA
