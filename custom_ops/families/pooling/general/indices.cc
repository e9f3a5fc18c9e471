#include "core/error.h"
#include "families/pooling/general/general.h"
#include "families/pooling/general/tiles.h"

namespace poolgrad::pooling::general {
namespace {

// The offset in X that element `at` of Indices names.
int64_t target(const Problem& problem, const int64_t* indices, int64_t at) {
  const int64_t index = indices[at];
  const int64_t elements = problem.batch * problem.channels * problem.x_plane;
  if (index < 0 || index >= elements) {
    fail("Indices holds index ", index, " at element ", at, ", which is out of range: expected 0 to ",
         elements - 1);
  }
  if (!problem.column_major) return index;

  const int64_t step = problem.channels_last ? problem.channels : 1;
  const int64_t counted = index / step % problem.x_plane;
  int64_t rest = counted;
  int64_t cell = 0;
  for (const Axis& axis : problem.axes) {
    cell = cell * axis.size + rest % axis.size;
    rest /= axis.size;
  }
  return index + (cell - counted) * step;
}

template <class T>
class LocalIndices : public GradientPlan<T> {
 public:
  using GradientPlan<T>::GradientPlan;

 private:
  bool add_tile(const Tensors& tensors, const Tile& tile, GradientSums<T>& sums) const override {
    const Problem& problem = this->problem_;
    const T* dy = static_cast<const T*>(tensors.dy);
    for (int64_t output = 0; output < problem.y_plane; ++output) {
      for (int64_t lane = 0; lane < tile.lanes; ++lane) {
        const int64_t at = tile.y(output, lane);
        const int64_t offset = target(problem, tensors.indices, at) - tile.x(0, lane);
        const int64_t cell = tile.step == 1 ? offset : offset / tile.step;
        if (offset < 0 || cell >= problem.x_plane || cell * tile.step != offset) return false;
        sums.add(cell, lane, widen(dy[at]));
      }
    }
    return true;
  }
};

// Takes all of dX as one tile, so for the half types its scratch is as large as dX.
template <class T>
class AnyIndices : public PoolPlan {
 public:
  AnyIndices(const Problem& problem, const Tuning& tuning)
      : PoolPlan(problem, tuning), problem_(problem), planes_(problem.batch * problem.channels) {}

  Work work() const override { return {1, GradientSums<T>::scratch_bytes(planes_ * problem_.x_plane)}; }

  bool run_units(const Tensors& tensors, Range, void* scratch) const override {
    const T* dy = static_cast<const T*>(tensors.dy);
    GradientSums<T> sums({0, 0, 1, 1}, planes_ * problem_.x_plane, tensors.dx, scratch);
    for (int64_t at = 0; at < planes_ * problem_.y_plane; ++at) {
      sums.add(target(problem_, tensors.indices, at), 0, widen(dy[at]));
    }
    sums.finish();
    return true;
  }

  const Problem problem_;
  const int64_t planes_;
};

}  // namespace

Plan* plan_local_indices(const Problem& problem, const Tuning& tuning) {
  return plan_for_type<LocalIndices>(problem, tuning);
}

Plan* plan_any_indices(const Problem& problem, const Tuning& tuning) {
  return plan_for_type<AnyIndices>(problem, tuning);
}

}  // namespace poolgrad::pooling::general
