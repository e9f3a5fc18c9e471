// What the channels-last gradients share: the windows over each cell of dX.
#pragma once

#include "families/pooling/simd/channels_last.h"
#include "families/pooling/simd/position_check.h"

namespace poolgrad::pooling::POOLGRAD_ISA {

// How far ahead of its use dY is prefetched.
constexpr int64_t kPrefetchBytes = 2048;

// A window over a cell. For an average, `weight` is its divisor's reciprocal; for a maximum, `position` is
// the one that names the cell.
template <class F>
struct Term {
  int64_t offset;
  F weight;
  int32_t position;
};

// The windows over each cell of one axis.
template <class F>
struct Cover {
  POOLGRAD_NOINLINE Cover(const Job& job, int index) : axis(job, index), overlap(axis.overlap()) {
    for (int64_t cell = 0; cell < axis.size; ++cell) around.push(axis.around(cell));
    for (int64_t window = 0; window < axis.output; ++window) {
      weights.push(static_cast<F>(1 / static_cast<double>(axis.divisor(window))));
    }
  }

  // What for_windows needs, as plain values that a loop can keep in registers.
  struct View {
    // Calls body(window, tap). The taps of adaptive windows mean nothing. `Dense` promises no dilation.
    template <bool Dense = false, class Body>
    POOLGRAD_INLINE void for_windows(int64_t cell, Body body) const {
      const Range windows = around[cell];
      int64_t distance = cell + pad - windows.begin * stride;
      for (int64_t window = windows.begin; window < windows.end; ++window, distance -= stride) {
        if (Dense || dilation == 1) {
          body(window, distance);
        } else if (distance % dilation == 0) {
          body(window, distance / dilation);
        }
      }
    }

    const Range* around;
    const F* weights;
    int64_t pad, stride, dilation;
  };

  View view() const { return {around.data(), weights.data(), axis.pad_begin, axis.stride, axis.dilation}; }

  Windows axis;
  int64_t overlap;
  Table<Range> around;
  Table<F> weights;
};

template <class T>
class CoveredCells : public ChannelsLastKernel {
 protected:
  using F = Wide<T>;

  explicit CoveredCells(const Job& job)
      : ChannelsLastKernel(job, &Axis::size, job.tile_cells / job.cell),
        depth_(job, kDepth),
        height_(job, kHeight),
        width_(job, kWidth) {
    rows_ = reserve<Term<F>>(depth_.overlap * height_.overlap);
  }

  // Lists the rows of dY over a stretch, and returns their number.
  int64_t list_rows(const Stretch& at, Term<F>* rows) const {
    int64_t count = 0;
    depth_.view().for_windows(at.depth, [&](int64_t d, int64_t depth_tap) {
      height_.view().for_windows(at.height, [&](int64_t h, int64_t height_tap) {
        const int64_t row = (at.plane * depth_.axis.output + d) * height_.axis.output + h;
        rows[count++] = {
            row * width_.axis.output * job_.cell, depth_.weights[d] * height_.weights[h],
            static_cast<int32_t>((depth_tap * height_.axis.kernel + height_tap) * width_.axis.kernel)};
      });
    });
    return count;
  }

  // A bad position does a gather no harm, so any unit may check it. Each takes the share of its `cells`.
  bool checks_share(const PositionCheck& check, const uint8_t* positions, Range cells) const {
    const int64_t first = window_at(cells.begin), count = window_at(cells.end) - first;
    return check.passes(positions + first * job_.cell, first % job_.y_plane, count);
  }

  Cover<F> depth_, height_, width_;
  Slot<Term<F>> rows_;

 private:
  int64_t window_at(int64_t cell) const {
    return cell / job_.x_plane * job_.y_plane + cell % job_.x_plane * job_.y_plane / job_.x_plane;
  }
};

}  // namespace poolgrad::pooling::POOLGRAD_ISA
