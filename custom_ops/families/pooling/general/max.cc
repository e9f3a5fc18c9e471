#include <cmath>
#include <limits>

#include "core/error.h"
#include "families/pooling/general/general.h"
#include "families/pooling/general/tiles.h"
#include "families/pooling/general/windows.h"

namespace poolgrad::pooling::general {
namespace {

constexpr int64_t kNoCell = -1;

struct Winner {
  int64_t cell;
  uint8_t position;
};

// The first maximum wins, and the first NaN beats every number.
template <class T>
Winner find_winner(const Problem& problem, const Window& window, const T* x, const Tile& tile, int64_t lane) {
  Winner winner{kNoCell, kNoPosition};
  Wide<T> best = 0;
  for_each_tap(problem, window, [&](int64_t cell, uint8_t position) {
    const Wide<T> value = widen(x[tile.x(cell, lane)]);
    if (winner.cell == kNoCell || (!(value <= best) && !std::isnan(best))) {
      winner = {cell, position};
      best = value;
    }
  });
  return winner;
}

template <class T>
class MaxForward : public TilePlan {
 public:
  using TilePlan::TilePlan;

  bool run_units(const Tensors& tensors, Range units, void*) const override {
    const T* x = static_cast<const T*>(tensors.x);
    T* y = static_cast<T*>(tensors.y);
    const T lowest = narrow<T>(-std::numeric_limits<Wide<T>>::infinity());
    for (int64_t unit = units.begin; unit < units.end; ++unit) {
      const Tile t = tile(unit);
      for_each_window(problem_, [&](int64_t output, const Window& window) {
        for (int64_t lane = 0; lane < t.lanes; ++lane) {
          const Winner winner = find_winner(problem_, window, x, t, lane);
          const int64_t at = t.y(output, lane);
          y[at] = winner.cell == kNoCell ? lowest : x[t.x(winner.cell, lane)];
          if (tensors.positions_out) tensors.positions_out[at] = winner.position;
          if (tensors.indices_out) tensors.indices_out[at] = t.x(winner.cell, lane);
        }
      });
    }
    return true;
  }
};

template <class T>
class MaxBackwardFromX : public GradientPlan<T> {
 public:
  using GradientPlan<T>::GradientPlan;

 private:
  bool add_tile(const Tensors& tensors, const Tile& tile, GradientSums<T>& sums) const override {
    const T* x = static_cast<const T*>(tensors.x);
    const T* dy = static_cast<const T*>(tensors.dy);
    for_each_window(this->problem_, [&](int64_t output, const Window& window) {
      for (int64_t lane = 0; lane < tile.lanes; ++lane) {
        const Winner winner = find_winner(this->problem_, window, x, tile, lane);
        if (winner.cell != kNoCell) sums.add(winner.cell, lane, widen(dy[tile.y(output, lane)]));
      }
    });
    return true;
  }
};

template <class T>
class MaxBackwardFromPositions : public GradientPlan<T> {
 public:
  MaxBackwardFromPositions(const Problem& problem, const Tuning& tuning) : GradientPlan<T>(problem, tuning) {
    for (int d = 0; d < problem.axes[0].kernel; ++d) {
      for (int h = 0; h < problem.axes[1].kernel; ++h) {
        for (int w = 0; w < problem.axes[2].kernel; ++w) {
          taps_[tap_count_++] = {{uint8_t(d), uint8_t(h), uint8_t(w)}};
        }
      }
    }
  }

 private:
  bool add_tile(const Tensors& tensors, const Tile& tile, GradientSums<T>& sums) const override {
    const T* dy = static_cast<const T*>(tensors.dy);
    for_each_window(this->problem_, [&](int64_t output, const Window& window) {
      for (int64_t lane = 0; lane < tile.lanes; ++lane) {
        const int64_t at = tile.y(output, lane);
        const int position = tensors.positions[at];
        if (position != kNoPosition) sums.add(cell_under(window, position, at), lane, widen(dy[at]));
      }
    });
    return true;
  }

  int64_t cell_under(const Window& window, int position, int64_t at) const {
    if (position >= tap_count_) {
      fail("Positions holds position ", position, " at element ", at,
           ", which is out of range: expected 0 to ", tap_count_ - 1, ", or ", kNoPosition, " for none");
    }
    int64_t cell = 0;
    for (int i = 0; i < kMaxAxes; ++i) {
      const Axis& axis = this->problem_.axes[i];
      const Span& span = window.spans[i];
      const int64_t tap = taps_[position].along[i];
      if (tap < span.taps.begin || tap >= span.taps.end) {
        fail("Positions holds position ", position, " at element ", at,
             ", which is out of range: it lies in the padding, expected a tap on a cell of X");
      }
      cell = cell * axis.size + span.start + tap * axis.dilation;
    }
    return cell;
  }

  struct Tap {
    uint8_t along[kMaxAxes];
  };
  Tap taps_[kNoPosition] = {};
  int tap_count_ = 0;
};

}  // namespace

Plan* plan_max(const Problem& problem, const Tuning& tuning) {
  if (!is_gradient(problem.op)) return plan_for_type<MaxForward>(problem, tuning);
  return problem.op == Op::MaxPoolGrad ? plan_for_type<MaxBackwardFromX>(problem, tuning)
                                       : plan_for_type<MaxBackwardFromPositions>(problem, tuning);
}

}  // namespace poolgrad::pooling::general
