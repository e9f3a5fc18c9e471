// Reads quantised weights a vector at a time.
#pragma once

#include "families/convolution/simd/loops.h"

namespace poolgrad::convolution::POOLGRAD_ISA {

// `column` begins at a whole vector.
template <int Bits, bool HighFirst = false>
POOLGRAD_INLINE Ints<float> load_levels(const uint8_t* row, uint64_t column) {
  const uint8_t* const bytes = row + column / (8 / Bits);
  if constexpr (Bits == 8) {
    return load_bytes<int32_t>(bytes);
  } else {
    using Word =
        std::conditional_t<kL * Bits == 8, uint8_t, std::conditional_t<kL * Bits == 16, uint16_t, uint32_t>>;
    const Words bits = (lane_numbers<uint32_t>() ^ (HighFirst ? 1 : 0)) * Bits;
    Words words = splat<uint32_t>(load_as<Word>(bytes));
    if constexpr (kL * Bits > 32)
      words = (Words)permute((Floats)splat(load_as<uint64_t>(bytes)), (Ints<float>)(bits / 32));
    return (Ints<float>)(words >> (bits & 31) & ((1 << Bits) - 1));
  }
}

POOLGRAD_INLINE Floats real(Ints<float> levels) { return __builtin_convertvector(levels, Floats); }

}  // namespace poolgrad::convolution::POOLGRAD_ISA
