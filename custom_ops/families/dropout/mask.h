// The dropout mask: a hash of an element's index, in arithmetic that standard operators can repeat.
#pragma once

#include "core/plan.h"

namespace poolgrad::dropout {

constexpr uint32_t kPrime = 0x7fffffff;

struct Mask {
  // Throws Error for a bad key. A ratio of 0 keeps everything, and its key is not read.
  Mask(float ratio, const int64_t* key);

  // The hash's first stage, which is linear in the index. Two squarings follow.
  uint32_t linear(int64_t index) const;
  uint32_t growth(int64_t distance) const;  // of `linear`, between indices so far apart
  bool keeps(int64_t index) const;

  uint32_t a = 0, b = 0, c = 0, d = 0;
  uint32_t least_kept;  // of the hashes
  float factor;         // for what is kept
};

struct Problem {
  int64_t count;
  float ratio;
  bool has_addend;
};

}  // namespace poolgrad::dropout
