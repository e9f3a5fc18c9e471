// Mathematical functions of vectors.
#pragma once

#include "simd/vector.h"

namespace poolgrad::POOLGRAD_ISA {

#if POOLGRAD_VECTOR_BYTES == 64 && !defined(POOLGRAD_EMULATE_AVX512)
#define POOLGRAD_X86(name) _mm512_##name
#elif POOLGRAD_VECTOR_BYTES == 32
#define POOLGRAD_X86(name) _mm256_##name
#elif POOLGRAD_VECTOR_BYTES == 16 && defined(__SSE2__)
#define POOLGRAD_X86(name) _mm_##name
#endif

// These two give `b` if either is NaN.
POOLGRAD_INLINE Floats larger(Floats a, Floats b) {
#ifdef POOLGRAD_X86
  return POOLGRAD_X86(max_ps)(a, b);
#else
  return a > b ? a : b;
#endif
}

POOLGRAD_INLINE Floats smaller(Floats a, Floats b) {
#ifdef POOLGRAD_X86
  return POOLGRAD_X86(min_ps)(a, b);
#else
  return a < b ? a : b;
#endif
}

POOLGRAD_INLINE Floats square_root(Floats x) {
#ifdef POOLGRAD_X86
  return POOLGRAD_X86(sqrt_ps)(x);
#elif defined(__aarch64__)
  return vsqrtq_f32(x);
#elif defined(__wasm_simd128__)
  return (Floats)wasm_f32x4_sqrt((v128_t)x);
#else
  return from_lanes<float>([&](int lane) { return __builtin_sqrtf(x[lane]); });
#endif
}

using Doubles = Vec<double>;

// As many floats as a vector holds doubles.
POOLGRAD_INLINE Doubles load_doubles(const float* from) {
  const auto narrow = load_as<Vec<float, kLanes<double>>>(from);
#if defined(POOLGRAD_X86) && POOLGRAD_VECTOR_BYTES > 16
  return POOLGRAD_X86(cvtps_pd)(narrow);
#else
  return __builtin_convertvector(narrow, Doubles);
#endif
}

using Longs = Vec<uint64_t>;

// The square of each lane's lower half.
POOLGRAD_INLINE Longs square_of_low_words(Longs x) {
#ifdef POOLGRAD_X86
  using Native = Vec<long long>;
  return (Longs)POOLGRAD_X86(mul_epu32)((Native)x, (Native)x);
#elif defined(__aarch64__)
  return vmull_u32(vmovn_u64(x), vmovn_u64(x));
#elif defined(__wasm_simd128__)
  const v128_t low = wasm_i32x4_shuffle((v128_t)x, (v128_t)x, 0, 2, 0, 2);
  return (Longs)wasm_u64x2_extmul_low_u32x4(low, low);
#else
  return (x & 0xffffffff) * (x & 0xffffffff);
#endif
}

// Keeps a NaN.
POOLGRAD_INLINE Floats clamped(Floats x, float low, float high) {
  return smaller(splat(high), larger(splat(low), x));
}

POOLGRAD_INLINE Floats magnitude(Floats x) { return (Floats)((Words)x & 0x7fffffff); }

POOLGRAD_INLINE float largest_lane(Floats value) {
  return across_lanes<kLanes<float>>(value, [](Floats a, Floats b) { return larger(a, b); })[0];
}

// The coefficients begin with the constant term.
template <class... Higher>
POOLGRAD_INLINE Floats polynomial(Floats x, float lowest, Higher... higher) {
  if constexpr (sizeof...(Higher) == 0) {
    return splat(lowest);
  } else {
    return multiply_add(polynomial(x, higher...), x, splat(lowest));
  }
}

// exp(x) within 3e-7 of its value, for x from -80 to 80.
POOLGRAD_INLINE Floats bounded_exponential(Floats x) {
  // Adding this rounds to an integer, and leaves that in the low bits with the exponent's bias.
  constexpr float kRounder = 0x1.8p23F + 127;
  const Floats rounded = multiply_add(x, splat(1.44269504F), splat(kRounder));
  const Floats doublings = rounded - kRounder;
#if POOLGRAD_VECTOR_BYTES > 16 || defined(__aarch64__)
  const Floats rest = multiply_add(doublings, splat(-0.693147181F), x);
#else
  // With no fused product, log(2) comes in two parts, of which the first has an exact one.
  const Floats rest = x - doublings * 0x1.62e4p-1F - doublings * 1.42860677e-6F;
#endif
  const Floats series =
      polynomial(rest, 1.0F, 0.9999997F, 0.49999148F, 0.16667637F, 0.04189812F, 0.008290293F);
  return series * (Floats)((Words)rounded << 23);
}

// Below this, exp counts as exactly 0. The products that follow then stay clear of denormal numbers, on
// which some CPUs are very slow.
constexpr float kLeastExponent = -64;

// For any x up to 80.
POOLGRAD_INLINE Floats exponential(Floats x) {
  return x < kLeastExponent ? Floats{} : bounded_exponential(x);
}

// While one lives, an x86 thread takes denormal numbers for zero. Arm handles them at full speed.
class DenormalsAsZero {
 public:
  DenormalsAsZero(const DenormalsAsZero&) = delete;
  DenormalsAsZero& operator=(const DenormalsAsZero&) = delete;

#if defined(__SSE2__) && defined(__x86_64__)
  DenormalsAsZero() { _mm_setcsr(saved_ | kInputs | kResults); }
  ~DenormalsAsZero() { _mm_setcsr(saved_); }

 private:
  static constexpr unsigned kInputs = 1U << 6, kResults = 1U << 15;
  const unsigned saved_ = _mm_getcsr();
#else
  DenormalsAsZero() {}
#endif
};

// WebAssembly has no such mode, so there a value that is kept must be flushed by hand.
POOLGRAD_INLINE Floats flushed(Floats x) {
#ifdef __wasm__
  return magnitude(x) < __FLT_MIN__ ? Floats{} : x;
#else
  return x;
#endif
}

}  // namespace poolgrad::POOLGRAD_ISA
