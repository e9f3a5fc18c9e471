// Arithmetic on vectors of positions, and the check that each names a tap on a cell of X.
#pragma once

#include "families/pooling/simd/tiling.h"

namespace poolgrad::pooling::POOLGRAD_ISA {

template <class Bytes>
POOLGRAD_INLINE bool is_zero(Bytes bytes) {
  uint64_t folded = 0;
  for (size_t i = 0; i < sizeof bytes / 8; ++i) folded |= ((Vec<uint64_t, sizeof bytes / 8>)bytes)[i];
  return folded == 0;
}

template <class Bytes>
POOLGRAD_INLINE Bytes excess_over(Bytes value, Bytes limit) {
  return (value > limit ? value : limit) - limit;
}

// Long division without the quotient: a subtraction that wraps round gives a larger byte, and is dropped.
template <class Bytes>
POOLGRAD_INLINE Bytes remainder_of(Bytes value, int modulus, int steps) {
  for (int step = steps - 1; step >= 0; --step) {
    const auto multiple = static_cast<uint8_t>(modulus << step);
    const Bytes less = value - multiple;
    value = less < value ? less : value;
  }
  return value;
}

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

}  // namespace poolgrad::pooling::POOLGRAD_ISA
