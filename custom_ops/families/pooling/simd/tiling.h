// Cuts a job into tiles that fit the cache: several small planes, or a band of a large one.
#pragma once

#include "families/pooling/simd/kernel.h"

namespace poolgrad::pooling::POOLGRAD_ISA {

// A stretch of the outermost spatial axis. The bands share out whichever of the two the job writes, and
// overlap in the other.
struct Band {
  Range cells;
  Range windows;
};

// Offsets and counts are in elements of X and of Y.
struct Tile {
  int64_t x_offset, x_count;
  int64_t y_offset, y_count;
  int64_t planes;
  int64_t band;
};

struct Tiling {
  enum Direction { Forward, Backward };

  Tiling(const Job& job, Direction direction);

  int64_t tiles() const { return ceil_div(planes, group) * bands.size(); }
  Tile tile(int64_t index) const;

  // The part of a band that lies along `axis`: all of any axis but the outermost.
  Band along(int axis, const Band& band) const;

  Axis axes[kMaxAxes];
  int outer;                 // the outermost axis
  int64_t x_slice, y_slice;  // elements in one step along it
  int64_t planes;
  int64_t group;  // planes in a full tile; 1 if there are several bands
  Table<Band> bands;
  int64_t most_x = 0, most_y = 0;  // the largest counts of any tile
};

}  // namespace poolgrad::pooling::POOLGRAD_ISA
