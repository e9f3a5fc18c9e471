// The dropout mask for a vector of elements at a time.
#pragma once

#include "families/dropout/mask.h"
#include "simd/functions.h"

namespace poolgrad::dropout::POOLGRAD_ISA {

// Walks along the elements. The lanes' indices start `lane_step` apart, and each moves on by `step`.
class Hashes {
 public:
  POOLGRAD_INLINED Hashes(const Mask& mask, int64_t first, int64_t lane_step, int64_t step)
      : growth_(mask.growth(step)),
        c_(mask.c),
        d_(mask.d),
        least_kept_(static_cast<int32_t>(mask.least_kept)) {
    uint32_t lanes[kLanes<float>], value = mask.linear(first);
    const uint32_t across = mask.growth(lane_step);
    for (uint32_t& lane : lanes) {
      lane = value;
      value += across - (value + across >= kPrime ? kPrime : 0);
    }
    linear_ = load_as<Words>(lanes);
  }

  // Which lanes are kept.
  POOLGRAD_INLINED Ints<float> next() {
    const Longs even = squared_twice((Longs)linear_), odd = squared_twice((Longs)linear_ >> 32);
    linear_ = reduced(linear_ + growth_);
    return (Ints<float>)reduced((Words)(even | odd << 32)) >= least_kept_;
  }

 private:
  // From below twice the prime.
  POOLGRAD_INLINED static Words reduced(Words x) {
    const Words less = x - kPrime;
    return less < x ? less : x;
  }

  // 2^31 is 1 modulo the prime, so the upper bits fold onto the lower. That leaves less than twice the prime.
  POOLGRAD_INLINED static Longs square_plus(Longs x, uint64_t constant) {
    const Longs sum = square_of_low_words(x) + constant;
    return (sum & kPrime) + (sum >> 31);
  }

  POOLGRAD_INLINED Longs squared_twice(Longs x) const {
    return square_plus((Longs)reduced((Words)square_plus(x, c_)), d_);
  }

  Words linear_;
  uint32_t growth_;
  uint64_t c_, d_;
  int32_t least_kept_;
};

}  // namespace poolgrad::dropout::POOLGRAD_ISA
