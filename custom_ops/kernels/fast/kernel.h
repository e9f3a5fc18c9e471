// What the tuned kernels share, and the list of them.
#pragma once

#include "kernels/fast/basics.h"
#include "kernels/fast/fast.h"
#include "kernels/half.h"

namespace poolgrad::fast::POOLGRAD_ISA {

// A Problem that the tuned kernels can serve: each window holds a cell of X, and offsets within a plane fit
// 32 bits. With channels last, a "plane" is a whole image, and each of its cells holds all channels.
struct Job : Problem {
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
class OwnedPlan {
 public:
  OwnedPlan() = default;
  OwnedPlan(const OwnedPlan&) = delete;
  OwnedPlan& operator=(const OwnedPlan&) = delete;
  ~OwnedPlan() { delete plan_; }

  // Returns whether there is a plan.
  bool reset(Plan* plan) {
    delete plan_;
    plan_ = plan;
    return plan != nullptr;
  }

  const Plan* operator->() const { return plan_; }

 private:
  Plan* plan_ = nullptr;
};

class Kernel : public Plan {
 public:
  Work work() const final { return {units_, scratch_bytes_, 1}; }

 protected:
  explicit Kernel(const Job& job) : job_(job) {}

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
Plan* make_kernel(const Job& job) {
  switch (job.type) {
    case ElementType::Float32: return new TypedKernel<float>(job);
    case ElementType::Float64: return new TypedKernel<double>(job);
    case ElementType::Float16: return new TypedKernel<Float16>(job);
    case ElementType::BFloat16: return new TypedKernel<BFloat16>(job);
  }
  return nullptr;
}

// The first of the kernels below that suits `job`, or null.
Plan* plan_job(const Job& job);

Plan* adaptive_pool(const Job& job);
Plan* average_grad(const Job& job);
Plan* flat_grad(const Job& job, int64_t most_layers);  // null if a vector would need more
Plan* long_average_grad(const Job& job);
Plan* max_pool(const Job& job);
Plan* planes_as_channels(const Job& job);
Plan* separable_max_grad(const Job& job);  // null unless 2-D, at stride 1, with Y as large as X
Plan* unrolled_grad(const Job& job);
bool is_unrolled(const Job& job);  // whether that kernel has a class for this window and type

Plan* channels_last_average_grad(const Job& job);
Plan* channels_last_max_grad(const Job& job);
Plan* channels_last_pool(const Job& job);

Plan* max_grad(const Job& job);
Plan* scatter_by_indices(const Job& job);
Plan* scatter_by_positions(const Job& job);

}  // namespace poolgrad::fast::POOLGRAD_ISA
