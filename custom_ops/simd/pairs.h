// Vectors whose lanes each hold two int16, and their products summed in 32 bits.
#pragma once

#include "core/cpu.h"
#include "simd/vector.h"

namespace poolgrad::POOLGRAD_ISA {

// Rounds low * scale and high * scale, which must fit int16, into the halves of each lane. Adding 1.5 * 2^23
// leaves the nearest integer in a float's last bits.
POOLGRAD_INLINE Words round_to_pairs(Floats low, Floats high, Floats scale) {
  const Floats shifter = splat(0x1.8p23F);
  return ((Words)multiply_add(low, scale, shifter) & 0xffff) | (Words)multiply_add(high, scale, shifter)
                                                                   << 16;
}

// VNNI multiplies and adds in one instruction. Only some CPUs with AVX-512 have it.
#if POOLGRAD_VECTOR_BYTES == 64 && !defined(POOLGRAD_EMULATE_AVX512)
constexpr bool kMayHaveVnni = true;
inline bool has_vnni() { return cpu_features().vnni; }
// AMD's cores have two more units that can add integers but not multiply them.
inline bool has_spare_adders() { return has_vnni() && cpu_features().amd; }
#else
constexpr bool kMayHaveVnni = false;
inline bool has_vnni() { return false; }
inline bool has_spare_adders() { return false; }
#endif

// How many times as fast as multiply_add this CPU sums products of pairs. NEON's widening multiplication
// makes four products, as its float one does, and many cores have only half as many units for it.
inline double speedup_of_pairs() {
#if defined(__SSE2__) || defined(__wasm_simd128__)
  if (has_spare_adders()) return 2.5;
  return has_vnni() || kVectorBytes == 16 ? 2 : kVectorBytes == 32 ? 1.55 : 1;
#else
  return 1;
#endif
}

// In each lane, the product of the lower halves plus that of the upper halves.
POOLGRAD_INLINE Words multiply_pairs(Words a, Words b) {
#if POOLGRAD_VECTOR_BYTES == 64
  return (Words)_mm512_madd_epi16((__m512i)a, (__m512i)b);
#elif POOLGRAD_VECTOR_BYTES == 32
  return (Words)_mm256_madd_epi16((__m256i)a, (__m256i)b);
#elif defined(__SSE2__)
  return (Words)_mm_madd_epi16((__m128i)a, (__m128i)b);
#elif defined(__wasm_simd128__)
  return (Words)wasm_i32x4_dot_i16x8((v128_t)a, (v128_t)b);
#else
  const auto upper = [](Words pairs) { return (Ints<float>)pairs >> 16; };
  return (Words)(upper(a << 16) * upper(b << 16)) + (Words)(upper(a) * upper(b));
#endif
}

// Adds multiply_pairs(a, b[i]) to sums[i], where all lanes of `a` are equal. The sums wrap around.
//
// On x86 the additions are written as text, or GCC would move the sums between registers and spill them. So
// VNNI needs no build of its own either.
template <bool Vnni, int Count>
POOLGRAD_INLINE void add_products_of_pairs(Words (&sums)[Count], Words a, const Words (&b)[Count]) {
  [[maybe_unused]] Words products[Count];
  POOLGRAD_UNROLL
  for (int i = 0; i < Count; ++i) products[i] = multiply_pairs(a, b[i]);
  POOLGRAD_UNROLL
  for (int i = 0; i < Count; ++i) {
#if POOLGRAD_VECTOR_BYTES > 16 && !defined(POOLGRAD_EMULATE_AVX512)
    if constexpr (Vnni) {
      asm volatile("vpdpwssd %2, %1, %0" : "+v"(sums[i]) : "v"(a), "v"(b[i]));
    } else {
      asm volatile("vpaddd %1, %0, %0" : "+v"(sums[i]) : "v"(products[i]));
    }
#elif POOLGRAD_VECTOR_BYTES == 16 && defined(__SSE2__) && !defined(__AVX__)
    asm volatile("paddd %1, %0" : "+x"(sums[i]) : "x"(products[i]));
#elif defined(__aarch64__)
    const int16x4_t pair = vget_low_s16((int16x8_t)a);
    const int16x4_t lower = vmovn_s32((int32x4_t)b[i]), upper = vshrn_n_s32((int32x4_t)b[i], 16);
    sums[i] = (Words)vmlal_lane_s16(vmlal_lane_s16((int32x4_t)sums[i], lower, pair, 0), upper, pair, 1);
#else
    sums[i] += products[i];
#endif
  }
}

// Adds multiply_pairs(a0 + b1, a1 + b0) to the sum, with VNNI. The halves of a lane are added apart.
POOLGRAD_INLINE void add_product_of_sums(Words& sum, Words a0, Words a1, Words b0, Words b1) {
#if POOLGRAD_VECTOR_BYTES == 64 && !defined(POOLGRAD_EMULATE_AVX512)
  Words left, right;
  asm volatile("vpaddw %3, %6, %1\n vpaddw %4, %5, %2\n vpdpwssd %1, %2, %0"
               : "+v"(sum), "=&v"(left), "=&v"(right)
               : "v"(a0), "v"(a1), "v"(b0), "v"(b1));
#else
  using Shorts = Vec<uint16_t>;
  sum += multiply_pairs((Words)((Shorts)a0 + (Shorts)b1), (Words)((Shorts)a1 + (Shorts)b0));
#endif
}

}  // namespace poolgrad::POOLGRAD_ISA
