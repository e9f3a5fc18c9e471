#include "families/pooling/general/general.h"
#include "families/pooling/general/tiles.h"
#include "families/pooling/general/windows.h"

namespace poolgrad::pooling::general {
namespace {

// In double, because three kernel sizes may overflow an integer.
double divisor(const Problem& problem, const Window& window) {
  if (problem.divisor_override != 0) return static_cast<double>(problem.divisor_override);
  double product = 1;
  for (const Span& span : window.spans) product *= static_cast<double>(span.count);
  return product;
}

template <class T>
class AverageForward : public TilePlan {
 public:
  using TilePlan::TilePlan;

  bool run_units(const Tensors& tensors, Range units, void*) const override {
    const T* x = static_cast<const T*>(tensors.x);
    T* y = static_cast<T*>(tensors.y);
    for (int64_t unit = units.begin; unit < units.end; ++unit) {
      const Tile t = tile(unit);
      for_each_window(problem_, [&](int64_t output, const Window& window) {
        // One window may hold a whole large plane, which float32 would sum with few digits left.
        double sums[kMaxLanes];
        std::fill_n(sums, t.lanes, 0.0);
        for_each_tap(problem_, window, [&](int64_t cell, uint8_t) {
          for (int64_t lane = 0; lane < t.lanes; ++lane) sums[lane] += widen(x[t.x(cell, lane)]);
        });
        const double cells = divisor(problem_, window);
        for (int64_t lane = 0; lane < t.lanes; ++lane) {
          y[t.y(output, lane)] = narrow<T>(static_cast<Wide<T>>(sums[lane] / cells));
        }
      });
    }
    return true;
  }
};

template <class T>
class AverageBackward : public GradientPlan<T> {
 public:
  using GradientPlan<T>::GradientPlan;

 private:
  bool add_tile(const Tensors& tensors, const Tile& tile, GradientSums<T>& sums) const override {
    const Problem& problem = this->problem_;
    const T* dy = static_cast<const T*>(tensors.dy);
    for_each_window(problem, [&](int64_t output, const Window& window) {
      const auto cells = static_cast<Wide<T>>(divisor(problem, window));
      if (cells == 0) return;
      Wide<T> shares[kMaxLanes];
      for (int64_t lane = 0; lane < tile.lanes; ++lane)
        shares[lane] = widen(dy[tile.y(output, lane)]) / cells;
      for_each_tap(problem, window, [&](int64_t cell, uint8_t) {
        for (int64_t lane = 0; lane < tile.lanes; ++lane) sums.add(cell, lane, shares[lane]);
      });
    });
    return true;
  }
};

}  // namespace

Plan* plan_average(const Problem& problem, const Tuning& tuning) {
  return is_gradient(problem.op) ? plan_for_type<AverageBackward>(problem, tuning)
                                 : plan_for_type<AverageForward>(problem, tuning);
}

}  // namespace poolgrad::pooling::general
