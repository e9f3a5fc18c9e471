// What the channels-last kernels share. Their vectors run over the channels of one cell, and a unit is a
// stretch of the output's cells.
#pragma once

#include "families/pooling/simd/kernel.h"

namespace poolgrad::pooling::POOLGRAD_ISA {

// Calls body(Constant<vectors>, channel) until all channels are covered. They must fill at least one vector:
// the last overlaps the one before it.
template <class F, class Body>
POOLGRAD_INLINE void for_channel_blocks(int64_t channels, Body body) {
  constexpr int lanes = kLanes<F>;
  int64_t channel = 0;
  for (; channel + 4 * lanes <= channels; channel += 4 * lanes) body(Constant<4>{}, channel);
  if (channel + 2 * lanes <= channels) {
    body(Constant<2>{}, channel);
    channel += 2 * lanes;
  }
  for (; channel < channels; channel += lanes) body(Constant<1>{}, min(channel, channels - lanes));
}

// Prefetches what `Vectors` loads at `distance` elements past `from` would read.
template <int Vectors, class T>
POOLGRAD_INLINE void prefetch_block(const T* from, int64_t distance) {
  for (size_t byte = 0; byte < Vectors * sizeof(Packed<T>); byte += kCacheLine) {
    const uintptr_t address = reinterpret_cast<uintptr_t>(from) + distance * sizeof(T) + byte;
    prefetch_address<3>(address);
  }
}

// Some cells of one row of the output.
struct Stretch {
  int64_t plane, depth, height;
  Range cells;
};

class ChannelsLastKernel : public Kernel {
 protected:
  // `extent` is Axis::size if the output is shaped like X, and Axis::output if like Y.
  ChannelsLastKernel(const Job& job, int64_t Axis::* extent, int64_t cells_in_unit)
      : Kernel(job),
        sizes_{job.axes[kDepth].*extent, job.axes[kHeight].*extent, job.axes[kWidth].*extent},
        total_(job.planes * sizes_[kDepth] * sizes_[kHeight] * sizes_[kWidth]),
        cells_in_unit_(min(total_, max(1, cells_in_unit))) {
    units_ = ceil_div(total_, cells_in_unit_);
  }

  int64_t cells_in_unit() const { return cells_in_unit_; }
  Range cells_of(int64_t unit) const {
    return {unit * cells_in_unit_, min(total_, (unit + 1) * cells_in_unit_)};
  }

  // Calls body(stretch, done) for each row that `cells` touches, where `done` counts the cells before it.
  template <class Body>
  POOLGRAD_INLINE void for_stretches(Range cells, Body body) const {
    const int64_t row = cells.begin / sizes_[kWidth], slice = row / sizes_[kHeight];
    Stretch at = {slice / sizes_[kDepth],
                  slice % sizes_[kDepth],
                  row % sizes_[kHeight],
                  {cells.begin % sizes_[kWidth], 0}};
    for (int64_t done = 0; done < length(cells); at.cells.begin = 0) {
      at.cells.end = min(sizes_[kWidth], at.cells.begin + length(cells) - done);
      body(at, done);
      done += length(at.cells);
      if (++at.height < sizes_[kHeight]) continue;
      at.height = 0;
      if (++at.depth < sizes_[kDepth]) continue;
      at.depth = 0;
      ++at.plane;
    }
  }

 private:
  int64_t sizes_[kMaxAxes];
  int64_t total_;
  int64_t cells_in_unit_;
};

}  // namespace poolgrad::pooling::POOLGRAD_ISA
