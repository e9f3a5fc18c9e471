// Checks that each position names a tap on a cell of X.
#pragma once

#include "kernels/fast/tiling.h"

namespace poolgrad::fast::POOLGRAD_ISA {

class PositionCheck {
 public:
  // Channels first, one call may cover up to `group` whole planes.
  PositionCheck(const Job& job, int64_t group);
  PositionCheck(const Job& job, const Tiling& tiling)
      : PositionCheck(job, job.cell == 1 ? tiling.group : 1) {}

  // `positions` holds `count` windows, starting with window `first` of a plane. kNoPosition fails too: no
  // window of a Job is empty, so it is rare enough to leave to the general kernel.
  bool passes(const uint8_t* positions, int64_t first, int64_t count) const;

 private:
  // An axis on which some windows reach into the padding. A position's remainder by `modulus` drops the
  // outer axes' taps, and must then lie in [low, low + span] of its window.
  struct Limits {
    int modulus;
    int steps;  // bits in the quotient
    Table<uint8_t> low, span;
  };

  bool within(const Limits& limits, const uint8_t* positions, int64_t first, int64_t count) const;

  // For channels last, where only the windows on the border need a look.
  bool cells_within(const Limits& limits, const uint8_t* positions, int64_t first, int64_t count) const;

  int64_t taps_;
  int64_t cell_;
  int64_t y_plane_;
  int padded_axes_ = 0;
  Limits limits_[kMaxAxes];
};

}  // namespace poolgrad::fast::POOLGRAD_ISA
