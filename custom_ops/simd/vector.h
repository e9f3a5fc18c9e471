// The vector layer: GCC's and Clang's vector types at this build's width, and the few operations for which
// they have no operator. All intrinsics are in this file, each beside a portable form.
#pragma once

#include <utility>

#include "core/half.h"
#include "simd/basics.h"

#if defined(POOLGRAD_EMULATE_AVX512)
#include "emulated_avx512.h"  // the tests' stand-ins
#elif POOLGRAD_VECTOR_BYTES > 16
#include <immintrin.h>
#elif defined(__SSE2__)
#include <emmintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#elif defined(__wasm_simd128__)
#include <wasm_simd128.h>
#endif

namespace poolgrad::POOLGRAD_ISA {

constexpr int kVectorBytes = POOLGRAD_VECTOR_BYTES;

#if POOLGRAD_VECTOR_BYTES == 64 || defined(__aarch64__)
constexpr int kRegisters = 32;
#else
constexpr int kRegisters = 16;
#endif

// WebAssembly engines make all of a loop's loads before its arithmetic, and each then takes a register.
#ifdef __wasm__
constexpr bool kLoadsComeFirst = true;
#else
constexpr bool kLoadsComeFirst = false;
#endif

template <class E>
constexpr int kLanes = kVectorBytes / sizeof(E);

template <class E, int Lanes>
struct VectorOf {
  typedef E Type __attribute__((vector_size(Lanes * sizeof(E))));
};

template <class E, int Lanes = kLanes<E>>
using Vec = typename VectorOf<E, Lanes>::Type;

// The integer as wide as the floating-point type F, and a vector of those: a comparison's result.
template <class F>
using Int = std::conditional_t<sizeof(F) == 8, int64_t, int32_t>;
template <class F>
using Ints = Vec<Int<F>>;

// The integer as wide as the stored type T, for moving elements without converting them.
template <class T>
using Bits = std::conditional_t<sizeof(T) == 2, int16_t, Int<T>>;

using Floats = Vec<float>;
using Words = Vec<uint32_t>;
using Halves = Vec<uint16_t, kLanes<float>>;

template <class V>
POOLGRAD_INLINE V load_as(const void* from) {
  V value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class V>
POOLGRAD_INLINE void store_as(void* to, V value) {
  std::memcpy(to, &value, sizeof value);
}

// Subtracting zero keeps every value, -0 included.
template <class E>
POOLGRAD_INLINE Vec<E> splat(E value) {
  return value - Vec<E>{};
}

template <class V, class Lane, int... I>
POOLGRAD_INLINE V from_lanes(Lane lane, std::integer_sequence<int, I...>) {
  return V{lane(I)...};
}

// The vector of lane(0), lane(1), ...
template <class E, int Lanes = kLanes<E>, class Lane>
POOLGRAD_INLINE Vec<E, Lanes> from_lanes(Lane lane) {
  return from_lanes<Vec<E, Lanes>>(lane, std::make_integer_sequence<int, Lanes>{});
}

template <class Lane>
POOLGRAD_INLINE Vec<Lane> lane_numbers() {
  return from_lanes<Lane>([](int lane) { return static_cast<Lane>(lane); });
}

template <class Order, class V, int... I>
POOLGRAD_INLINE V shuffle(V a, V b, std::integer_sequence<int, I...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Order::source(I)...);
#else
  return __builtin_shuffle(a, b, decltype(a == b){Order::source(I)...});
#endif
}

// Lane i takes lane Order::source(i) of `a` followed by `b`.
template <class Order, class V>
POOLGRAD_INLINE V shuffle(V a, V b) {
  return shuffle<Order>(a, b, std::make_integer_sequence<int, sizeof(V) / sizeof(a[0])>{});
}

template <int Lanes, int Half>
struct Interleaved {
  static constexpr int source(int lane) { return Half * Lanes / 2 + lane / 2 + lane % 2 * Lanes; }
};

template <int Distance>
struct Neighbours {
  static constexpr int source(int lane) { return lane ^ Distance; }
};

// Combines all lanes, and leaves the result in each.
template <int Distance, class V, class Combine>
POOLGRAD_INLINE V across_lanes(V value, Combine combine) {
  if constexpr (Distance > 1) {
    return across_lanes<Distance / 2>(combine(value, shuffle<Neighbours<Distance / 2>>(value, value)),
                                      combine);
  } else {
    return value;
  }
}

POOLGRAD_INLINE float sum_of_lanes(Floats value) {
  return across_lanes<kLanes<float>>(value, [](Floats a, Floats b) { return a + b; })[0];
}

// a * b + c, rounded once where the CPU can. The compiler is told never to fuse by itself.
POOLGRAD_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
#if POOLGRAD_VECTOR_BYTES == 64
  return (Floats)_mm512_fmadd_ps((__m512)a, (__m512)b, (__m512)c);
#elif POOLGRAD_VECTOR_BYTES == 32
  return (Floats)_mm256_fmadd_ps((__m256)a, (__m256)b, (__m256)c);
#elif defined(__aarch64__)
  return (Floats)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
#else
  return a * b + c;
#endif
}

// These two touch the first `count` lanes alone, from none to all. The others load as zero.
POOLGRAD_INLINE Floats load_first(const float* from, int count) {
#if POOLGRAD_VECTOR_BYTES == 64 && !defined(POOLGRAD_EMULATE_AVX512)
  return (Floats)_mm512_maskz_loadu_ps((1u << count) - 1, from);
#elif POOLGRAD_VECTOR_BYTES == 32
  return (Floats)_mm256_maskload_ps(from, (__m256i)(lane_numbers<int32_t>() < count));
#else
  return from_lanes<float>([&](int lane) { return lane < count ? from[lane] : 0.0f; });
#endif
}

POOLGRAD_INLINE void store_first(float* to, Floats value, int count) {
#if POOLGRAD_VECTOR_BYTES == 64 && !defined(POOLGRAD_EMULATE_AVX512)
  _mm512_mask_storeu_ps(to, (1u << count) - 1, (__m512)value);
#elif POOLGRAD_VECTOR_BYTES == 32
  _mm256_maskstore_ps(to, (__m256i)(lane_numbers<int32_t>() < count), (__m256)value);
#else
  for (int lane = 0; lane < count; ++lane) to[lane] = value[lane];
#endif
}

// Lane i takes values[index[i] % lanes].
POOLGRAD_INLINE Floats permute(Floats values, Ints<float> index) {
#if POOLGRAD_VECTOR_BYTES == 64
  return (Floats)_mm512_permutexvar_ps((__m512i)index, (__m512)values);
#elif POOLGRAD_VECTOR_BYTES == 32
  return (Floats)_mm256_permutevar8x32_ps((__m256)values, (__m256i)index);
#else
  return from_lanes<float>([&](int lane) { return values[index[lane] & (kLanes<float> - 1)]; });
#endif
}

// Lane i takes from[index[i] % lanes]. A whole vector at `from` must be readable.
template <class F>
POOLGRAD_INLINE Vec<F> pick(const F* from, Ints<F> index) {
  if constexpr (sizeof(F) == 4 && kVectorBytes > 16) return permute(load_as<Floats>(from), index);
  index &= kLanes<F> - 1;
  return from_lanes<F>([&](int lane) { return from[index[lane]]; });
}

// `value` where `mask` is set and zero elsewhere, even where `value` is inf or NaN.
template <class V, class Mask>
POOLGRAD_INLINE V keep(Mask mask, V value) {
  return mask ? value : V{};
}

// `sum`, plus `value` where `mask` is set. AVX-512 has one instruction for that.
template <class V, class Mask>
POOLGRAD_INLINE V add_where(Mask mask, V sum, V value) {
  return kVectorBytes == 64 ? (mask ? sum + value : sum) : sum + keep(mask, value);
}

// Where `value` takes over from `best`: if it is larger, or the first NaN.
template <class V>
POOLGRAD_INLINE auto beats(V value, V best) {
  return ~(value <= best) & (best == best);  // NOLINT(misc-redundant-expression): false for NaN
}

// One byte into each lane.
template <class Lane>
POOLGRAD_INLINE Vec<Lane> load_bytes(const uint8_t* from) {
#if POOLGRAD_VECTOR_BYTES == 64
  if constexpr (sizeof(Lane) == 2) return (Vec<Lane>)_mm512_cvtepu8_epi16(load_as<__m256i>(from));
  if constexpr (sizeof(Lane) == 4) return (Vec<Lane>)_mm512_cvtepu8_epi32(load_as<__m128i>(from));
#elif POOLGRAD_VECTOR_BYTES == 32
  if constexpr (sizeof(Lane) == 2) return (Vec<Lane>)_mm256_cvtepu8_epi16(load_as<__m128i>(from));
  if constexpr (sizeof(Lane) == 4)
    return (Vec<Lane>)_mm256_cvtepu8_epi32(__m128i{load_as<long long>(from), 0});
#elif defined(__SSE2__)
  if constexpr (sizeof(Lane) == 2)
    return (Vec<Lane>)_mm_unpacklo_epi8(__m128i{load_as<long long>(from), 0}, __m128i{});
  if constexpr (sizeof(Lane) == 4) {
    const __m128i bytes = _mm_cvtsi32_si128(load_as<int>(from));
    return (Vec<Lane>)_mm_unpacklo_epi16(_mm_unpacklo_epi8(bytes, __m128i{}), __m128i{});
  }
#elif defined(__wasm_simd128__)
  if constexpr (sizeof(Lane) == 2) return (Vec<Lane>)wasm_u16x8_load8x8(from);
  if constexpr (sizeof(Lane) == 4)
    return (Vec<Lane>)wasm_u32x4_extend_low_u16x8(wasm_u16x8_extend_low_u8x16(wasm_v128_load32_zero(from)));
#endif
  return __builtin_convertvector(load_as<Vec<uint8_t, kLanes<Lane>>>(from), Vec<Lane>);
}

// Each lane must fit a byte.
template <class F>
POOLGRAD_INLINE void store_bytes(uint8_t* to, Ints<F> value) {
#if POOLGRAD_VECTOR_BYTES == 64
  if constexpr (sizeof(F) == 4) return store_as(to, _mm512_cvtepi32_epi8((__m512i)value));
#elif POOLGRAD_VECTOR_BYTES == 32
  if constexpr (sizeof(F) == 4) {
    const auto wide = (__m256i)value;
    const __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128(wide), _mm256_extracti128_si256(wide, 1));
    return store_as(to, _mm_cvtsi128_si64(_mm_packus_epi16(shorts, shorts)));
  }
#elif defined(__SSE2__)
  if constexpr (sizeof(F) == 4) {
    const __m128i shorts = _mm_packs_epi32((__m128i)value, (__m128i)value);
    return store_as(to, _mm_cvtsi128_si32(_mm_packus_epi16(shorts, shorts)));
  }
#elif defined(__wasm_simd128__)
  if constexpr (sizeof(F) == 4) {
    const v128_t shorts = wasm_i16x8_narrow_i32x4(value, value);
    return wasm_v128_store32_lane(to, wasm_u8x16_narrow_i16x8(shorts, shorts), 0);
  }
#endif
  store_as(to, __builtin_convertvector(value, Vec<uint8_t, kLanes<F>>));
}

// Each of `halves` as the upper half of a word.
POOLGRAD_INLINE Words to_upper_halves(Halves halves) {
#if POOLGRAD_VECTOR_BYTES == 64
  return (Words)_mm512_cvtepu16_epi32((__m256i)halves) << 16;
#elif POOLGRAD_VECTOR_BYTES == 32
  const Words bytes = from_lanes<uint32_t>([](int lane) { return 0x0100ffffu + 0x02020000u * lane; });
  return (Words)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256((__m128i)halves), (__m256i)bytes);
#else
  return __builtin_convertvector(halves, Words) << 16;
#endif
}

POOLGRAD_INLINE Halves upper_halves_of(Words words) {
#if POOLGRAD_VECTOR_BYTES == 64
  return (Halves)_mm512_cvtepi32_epi16((__m512i)(words >> 16));
#elif POOLGRAD_VECTOR_BYTES == 32
  const __m256i packed = _mm256_shuffle_epi8((__m256i)words, _mm256_set1_epi64x(0x0f0e0b0a07060302));
  return (Halves)_mm256_castsi256_si128(_mm256_permute4x64_epi64(packed, 0b1000));
#else
  return __builtin_convertvector(words >> 16, Halves);
#endif
}

// The portable forms of these two follow half.h, lane by lane.
POOLGRAD_INLINE Floats from_float16(Halves halves) {
#if POOLGRAD_VECTOR_BYTES == 64
  return (Floats)_mm512_cvtph_ps((__m256i)halves);
#elif POOLGRAD_VECTOR_BYTES == 32
  return (Floats)_mm256_cvtph_ps((__m128i)halves);
#else
  const Words bits = __builtin_convertvector(halves, Words);
  const auto magnitude = (Ints<float>)(bits & 0x7fff);
  const auto subnormal = (Ints<float>)(__builtin_convertvector(magnitude, Floats) * 0x1p-24f);
  Ints<float> wide = magnitude >= 0x0400 ? (magnitude << 13) + ((127 - 15) << 23) : subnormal;
  wide |= (magnitude >= 0x7c00) & 0x7f800000;
  return (Floats)((Words)wide | (bits & 0x8000) << 16);
#endif
}

POOLGRAD_INLINE Halves round_to_float16(Floats value) {
#if POOLGRAD_VECTOR_BYTES == 64
  return (Halves)_mm512_cvtps_ph((__m512)value, _MM_FROUND_TO_NEAREST_INT);
#elif POOLGRAD_VECTOR_BYTES == 32
  return (Halves)_mm256_cvtps_ph((__m256)value, _MM_FROUND_TO_NEAREST_INT);
#else
  const auto magnitude = (Ints<float>)value & 0x7fffffff;
  const auto bits = (Words)magnitude;
  const auto normal = (Ints<float>)((bits - ((127 - 15) << 23) + 0xfff + (bits >> 13 & 1)) >> 13);
  const auto subnormal = (Ints<float>)((Floats)magnitude + 0.5f) - (Ints<float>)splat(0.5f);
  Ints<float> half = magnitude >= (127 - 14) << 23 ? normal : subnormal;
  half = magnitude >= (127 + 16) << 23 ? splat(0x7c00) : half;
  half = magnitude > 0x7f800000 ? 0x7e00 | (magnitude >> 13 & 0x3ff) : half;
  return __builtin_convertvector((Words)half | ((Words)value >> 16 & 0x8000), Halves);
#endif
}

// The result is each lane's upper half. A NaN is only made quiet, as rounding could carry it over to 0.
POOLGRAD_INLINE Words round_to_bfloat16(Floats value) {
  const auto bits = (Words)value;
  return value == value ? bits + 0x7fff + (bits >> 16 & 1) : bits | 0x400000;
}

// As many elements of T, as they are stored, as a vector has lanes for once they are widened.
template <class T>
using Packed = Vec<std::conditional_t<std::is_arithmetic_v<T>, T, uint16_t>, kLanes<Wide<T>>>;

template <class T>
POOLGRAD_INLINE Vec<Wide<T>> unpack(Packed<T> packed) {
  if constexpr (std::is_same_v<T, Float16>) {
    return from_float16(packed);
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    return (Floats)to_upper_halves(packed);
  } else if constexpr (std::is_integral_v<T>) {
    return __builtin_convertvector(__builtin_convertvector(packed, Ints<float>), Floats);
  } else {
    return packed;
  }
}

template <class T>
POOLGRAD_INLINE Packed<T> pack(Vec<Wide<T>> value) {
  if constexpr (std::is_same_v<T, Float16>) {
    return round_to_float16(value);
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    return upper_halves_of(round_to_bfloat16(value));
  } else {
    return value;
  }
}

template <class T>
POOLGRAD_INLINE Vec<Wide<T>> load(const T* from) {
  return unpack<T>(load_as<Packed<T>>(from));
}

template <class T>
POOLGRAD_INLINE void store(T* to, Vec<Wide<T>> value) {
  store_as(to, pack<T>(value));
}

// load_first and store_first for the narrower types. AVX2 can mask only pairs of halves.
template <class T>
POOLGRAD_INLINE Floats load_first(const T* from, int count) {
  if constexpr (sizeof(T) == 2) {
#if POOLGRAD_VECTOR_BYTES == 64 && !defined(POOLGRAD_EMULATE_AVX512)
    return unpack<T>((Packed<T>)_mm256_maskz_loadu_epi16((1u << count) - 1, from));
#elif POOLGRAD_VECTOR_BYTES == 32
    const auto in_pairs = (__m128i)(Vec<int32_t, 4>{0, 1, 2, 3} < count / 2);
    const auto pairs = (Halves)_mm_maskload_epi32(reinterpret_cast<const int*>(from), in_pairs);
    if (count % 2 == 0) return unpack<T>((Packed<T>)pairs);
    const auto is_last = Halves{0, 1, 2, 3, 4, 5, 6, 7} == static_cast<uint16_t>(count - 1);
    return unpack<T>((Packed<T>)(is_last ? Halves{} + load_as<uint16_t>(from + count - 1) : pairs));
#endif
  }
  Packed<T> packed{};
  std::memcpy(&packed, from, count * sizeof(T));
  return unpack<T>(packed);
}

template <class T>
POOLGRAD_INLINE void store_first(T* to, Floats value, int count) {
  const Packed<T> packed = pack<T>(value);
  std::memcpy(to, &packed, count * sizeof(T));
}

// A whole vector, or if `Partial` its first `count` lanes.
template <bool Partial, class T>
POOLGRAD_INLINE Floats load_some(const T* from, int64_t count) {
  return Partial ? load_first(from, static_cast<int>(count)) : load(from);
}

template <bool Partial, class T>
POOLGRAD_INLINE void store_some(T* to, Floats value, int64_t count) {
  Partial ? store_first(to, value, static_cast<int>(count)) : store(to, value);
}

// With every register taken, GCC would otherwise reload or spill vectors inside the loops.
POOLGRAD_INLINE void keep_in_register([[maybe_unused]] Floats& value) {
#if POOLGRAD_VECTOR_BYTES == 32
  asm volatile("" : "+x"(value));
#elif defined(__aarch64__)
  asm volatile("" : "+w"(value));
#endif
}

// A prefetch is only a hint, and so may name any address.
template <int Locality>
POOLGRAD_INLINE void prefetch_address(uintptr_t address) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, Locality);
}

template <class T>
POOLGRAD_INLINE void prefetch(const T* array, int64_t index) {
  prefetch_address<3>(reinterpret_cast<uintptr_t>(array) + index * sizeof(T));
}

// Stores past the cache, where the CPU can. `to` must be aligned to the size of `value`.
template <class V>
POOLGRAD_INLINE void stream(void* to, V value) {
#if POOLGRAD_VECTOR_BYTES >= 64
  if constexpr (sizeof(V) == 64) return _mm512_stream_si512(static_cast<__m512i*>(to), (__m512i)value);
#endif
#if POOLGRAD_VECTOR_BYTES >= 32
  if constexpr (sizeof(V) == 32) return _mm256_stream_si256(static_cast<__m256i*>(to), (__m256i)value);
#endif
#ifdef __SSE2__
  if constexpr (sizeof(V) == 16) return _mm_stream_si128(static_cast<__m128i*>(to), (__m128i)value);
#endif
  store_as(to, value);
}

// Makes streamed stores visible to other threads.
POOLGRAD_INLINE void finish_streaming() {
#ifdef __SSE2__
  _mm_sfence();
#endif
}

}  // namespace poolgrad::POOLGRAD_ISA
