// Scalar conversions between the stored types and the types that sums use.
//
// The functions are static, so that a file compiled with AVX flags keeps its copies to itself.
#pragma once

#include <cstring>
#include <type_traits>

#include "core/basics.h"

namespace poolgrad {

struct Float16 {
  uint16_t bits;
};

struct BFloat16 {
  uint16_t bits;
};

template <class T>
using Wide = std::conditional_t<std::is_same_v<T, double>, double, float>;

// Returns visit(T{}) for the real type T that `type` names.
template <class Visit>
static inline auto with_real_type(ElementType type, Visit visit) {
  if (type == ElementType::Float64) return visit(double{});
  if (type == ElementType::Float16) return visit(Float16{});
  return type == ElementType::BFloat16 ? visit(BFloat16{}) : visit(float{});
}

template <class To, class From>
static inline To same_bits(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

static inline float widen(float value) { return value; }
static inline double widen(double value) { return value; }
static inline float widen(int8_t value) { return value; }
static inline float widen(BFloat16 value) { return same_bits<float>(uint32_t{value.bits} << 16); }

static inline float widen(Float16 value) {
  const uint32_t sign = (value.bits & 0x8000u) << 16;
  const uint32_t magnitude = value.bits & 0x7fffu;
  if (magnitude >= 0x7c00u) return same_bits<float>(sign | 0x7f800000u | magnitude << 13);
  if (magnitude >= 0x0400u) return same_bits<float>(sign | ((magnitude << 13) + ((127u - 15u) << 23)));
  return same_bits<float>(sign | same_bits<uint32_t>(static_cast<float>(magnitude) * 0x1p-24f));
}

static inline BFloat16 to_bfloat16(float value) {
  const auto bits = same_bits<uint32_t>(value);
  if ((bits & 0x7fffffffu) > 0x7f800000u) return {static_cast<uint16_t>(bits >> 16 | 0x40u)};
  return {static_cast<uint16_t>((bits + 0x7fffu + (bits >> 16 & 1u)) >> 16)};
}

static inline Float16 to_float16(float value) {
  const auto bits = same_bits<uint32_t>(value);
  const uint32_t magnitude = bits & 0x7fffffffu;
  uint32_t half;
  if (magnitude > 0x7f800000u) {
    half = 0x7e00u | (magnitude >> 13 & 0x3ffu);
  } else if (magnitude >= (127u + 16u) << 23) {
    half = 0x7c00u;
  } else if (magnitude >= (127u - 14u) << 23) {
    half = (magnitude - ((127u - 15u) << 23) + 0xfffu + (magnitude >> 13 & 1u)) >> 13;
  } else {
    // Floats from 0.5 up are spaced like float16's subnormals, so this addition does the rounding.
    half = same_bits<uint32_t>(same_bits<float>(magnitude) + 0.5f) - same_bits<uint32_t>(0.5f);
  }
  return {static_cast<uint16_t>((bits >> 16 & 0x8000u) | half)};
}

// Rounds to nearest, ties to even. A NaN stays a NaN.
template <class T>
static inline T narrow(Wide<T> value) {
  if constexpr (std::is_same_v<T, Float16>) {
    return to_float16(value);
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    return to_bfloat16(value);
  } else {
    return value;
  }
}

}  // namespace poolgrad
