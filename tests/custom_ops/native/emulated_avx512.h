// For tests on CPUs without AVX-512: the intrinsics that vector.h uses, so that the very same 16-lane kernels
// can run there. The compiler splits the 64-byte vector types by itself.
//
// Each is two AVX2 instructions of the same meaning, or a loop over the lanes.
#pragma once

#include <immintrin.h>

#include <cstdint>
#include <cstdlib>
#include <cstring>

namespace poolgrad::POOLGRAD_ISA::emulated {

template <class To, class From>
To as(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

template <class E, int Count>
struct Lanes {
  E at[Count];
};

// Converts each lane as C++ does, which zero-extends or truncates.
template <class Result, class To, class From, class Vector>
Result each_lane(const Vector& vector) {
  constexpr int count = sizeof(Vector) / sizeof(From);
  const auto from = as<Lanes<From, count>>(vector);
  Lanes<To, count> to;
  for (int i = 0; i < count; ++i) to.at[i] = static_cast<To>(from.at[i]);
  return as<Result>(to);
}

inline __m512 permute(const __m512i& index, const __m512& values) {
  auto lanes = as<Lanes<uint32_t, 16>>(index);
  for (uint32_t& lane : lanes.at) lane = as<Lanes<uint32_t, 16>>(values).at[lane % 16];
  return as<__m512>(lanes);
}

inline __m512 from_float16(const __m256i& halves) {
  const __m256 parts[] = {_mm256_cvtph_ps(_mm256_castsi256_si128(halves)),
                          _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1))};
  return as<__m512>(parts);
}

template <int Rounding>
__m256i to_float16(const __m512& values) {
  const auto lanes = as<Lanes<float, 16>>(values);
  return _mm256_set_m128i(_mm256_cvtps_ph(_mm256_loadu_ps(lanes.at + 8), Rounding),
                          _mm256_cvtps_ph(_mm256_loadu_ps(lanes.at), Rounding));
}

inline __m512 multiply_add(const __m512& a, const __m512& b, const __m512& c) {
  const auto half = [](const __m512& whole, int i) { return _mm256_loadu_ps((const float*)&whole + 8 * i); };
  const __m256 parts[] = {_mm256_fmadd_ps(half(a, 0), half(b, 0), half(c, 0)),
                          _mm256_fmadd_ps(half(a, 1), half(b, 1), half(c, 1))};
  return as<__m512>(parts);
}

inline __m512i multiply_pairs(const __m512i& a, const __m512i& b) {
  const auto half = [](const __m512i& whole, int i) {
    return _mm256_loadu_si256((const __m256i*)&whole + i);
  };
  const __m256i parts[] = {_mm256_madd_epi16(half(a, 0), half(b, 0)),
                           _mm256_madd_epi16(half(a, 1), half(b, 1))};
  return as<__m512i>(parts);
}

inline void stream(void* to, const __m512i& value) {
  if (reinterpret_cast<uintptr_t>(to) % sizeof value != 0) std::abort();  // as the instruction would fault
  std::memcpy(to, &value, sizeof value);
}

}  // namespace poolgrad::POOLGRAD_ISA::emulated

#undef _mm512_cvtph_ps
#undef _mm512_cvtps_ph
#define _mm512_cvtph_ps emulated::from_float16
#define _mm512_cvtps_ph(values, rounding) emulated::to_float16<rounding>(values)
#define _mm512_cvtepu8_epi16 emulated::each_lane<__m512i, uint16_t, uint8_t>
#define _mm512_cvtepu8_epi32 emulated::each_lane<__m512i, uint32_t, uint8_t>
#define _mm512_cvtepu16_epi32 emulated::each_lane<__m512i, uint32_t, uint16_t>
#define _mm512_cvtepi32_epi8 emulated::each_lane<__m128i, uint8_t, uint32_t>
#define _mm512_cvtepi32_epi16 emulated::each_lane<__m256i, uint16_t, uint32_t>
#define _mm512_fmadd_ps emulated::multiply_add
#define _mm512_madd_epi16 emulated::multiply_pairs
#define _mm512_permutexvar_ps emulated::permute
#define _mm512_stream_si512 emulated::stream
