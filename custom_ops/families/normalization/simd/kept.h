// Writes and reads Kept, which problem.h describes.
#pragma once

#include "families/activation/simd/curves.h"
#include "families/normalization/problem.h"
#include "simd/spans.h"

namespace poolgrad::normalization::POOLGRAD_ISA {

template <class E>
POOLGRAD_INLINE E* from(E* tensor, int64_t start) {
  return tensor ? tensor + start : nullptr;
}

// X, or else Kept, from some element on.
struct Source {
  template <class Tensors>
  POOLGRAD_INLINED Source(const Tensors& tensors, int64_t start)
      : x(from(tensors.x, start)), kept(from(tensors.kept, start)) {}

  template <class At>
  POOLGRAD_INLINED Floats centred(At at, float mean) const {
    return kept ? at.load(kept) : at.load(x) - mean;
  }

  const float* x;
  const BFloat16* kept;
};

// From a marked value, an argument on the same side of the kinks as the forward pass's: 1 or -1.
POOLGRAD_INLINE Floats side_of(Floats marked) { return (Floats)((Words)marked << 15 | (Words)splat(1.0F)); }

class Keeper {
 public:
  explicit Keeper(const Problem& problem) : rectifier_(problem.function.kind), marks_(problem.marks) {}

  POOLGRAD_INLINED void store(WholeVector at, BFloat16* kept, Floats centred, Floats argument) const {
    store_as(kept + at.offset, rounded(centred, argument));
  }

  POOLGRAD_INLINED void store(PartVector at, BFloat16* kept, Floats centred, Floats argument) const {
    const Halves halves = rounded(centred, argument);
    std::memcpy(kept + at.offset, &halves, at.count * sizeof(BFloat16));
  }

 private:
  POOLGRAD_INLINED Halves rounded(Floats centred, Floats argument) const {
    if (!marks_) return pack<BFloat16>(centred);
    const auto bits = (Words)(centred + kNearZero);
    const auto is_cut = (Words)((argument <= 0.0F) | (argument >= rectifier_.ceiling));
    return upper_halves_of(bits + keep(centred == centred, (bits ^ is_cut) & 0x10000));
  }

  activation::POOLGRAD_ISA::Rectifier rectifier_;
  bool marks_;
};

}  // namespace poolgrad::normalization::POOLGRAD_ISA
