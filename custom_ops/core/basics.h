// Element types, ranges, axes and integer arithmetic.
//
// The vector builds include this header. The linker keeps one copy of each inline function, whichever build
// it came from, so every function that they can see is POOLGRAD_INLINE and leaves no copy.
#pragma once

#include <cstddef>
#include <cstdint>

#ifdef __GNUC__
#define POOLGRAD_INLINED __attribute__((always_inline))  // for lambdas and members
#else
#define POOLGRAD_INLINED
#endif
#define POOLGRAD_INLINE inline POOLGRAD_INLINED

namespace poolgrad {

// Numbered as in ONNX.
enum class ElementType { Float32 = 1, UInt8, Int8, Int64 = 7, Bool = 9, Float16, Float64, BFloat16 = 16 };

POOLGRAD_INLINE constexpr int64_t element_size(ElementType type) {
  if (type == ElementType::UInt8 || type == ElementType::Int8 || type == ElementType::Bool) return 1;
  if (type == ElementType::Int64 || type == ElementType::Float64) return 8;
  return type == ElementType::Float32 ? 4 : 2;
}

constexpr int64_t kCacheLine = 64;

// The elements in a cache line.
template <class E>
constexpr int64_t kInLine = kCacheLine / sizeof(E);

// begin <= i < end; never reversed.
struct Range {
  int64_t begin;
  int64_t end;
};

POOLGRAD_INLINE constexpr int64_t length(Range range) { return range.end - range.begin; }
POOLGRAD_INLINE constexpr int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }
POOLGRAD_INLINE constexpr int64_t max(int64_t a, int64_t b) { return a > b ? a : b; }
POOLGRAD_INLINE constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }  // a >= 0
POOLGRAD_INLINE constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }
POOLGRAD_INLINE constexpr int64_t floor_div(int64_t a, int64_t b) { return a / b - (a % b < 0 ? 1 : 0); }

constexpr int kMaxAxes = 3;
constexpr int kDepth = 0, kHeight = 1, kWidth = 2;

// A spatial axis of a pool or a convolution, with automatic padding and ceil_mode resolved. Window i has
// taps on the cells i * stride - pad_begin + tap * dilation. The last may overhang size + pad_end.
struct Axis {
  int64_t size;    // cells of X
  int64_t output;  // cells of Y
  int64_t kernel;
  int64_t stride;
  int64_t dilation;
  int64_t pad_begin;
  int64_t pad_end;
};

constexpr Axis kUnitAxis = {1, 1, 1, 1, 1, 0, 0};

}  // namespace poolgrad
