// This build's inner loops. routines.h says what each does.
#pragma once

#include "families/convolution/routines.h"
#include "simd/vector.h"

#define POOLGRAD_UNROLL _Pragma("GCC unroll 16")

namespace poolgrad::convolution::POOLGRAD_ISA {

constexpr int64_t kL = kLanes<float>;

// A whole vector, or if `Partial` its first `count` lanes.
template <bool Partial>
POOLGRAD_INLINE Floats load_some(const float* from, int64_t count) {
  return Partial ? load_first(from, static_cast<int>(count)) : load(from);
}

template <bool Partial>
POOLGRAD_INLINE void store_some(float* to, Floats value, int64_t count) {
  Partial ? store_first(to, value, static_cast<int>(count)) : store(to, value);
}

// A prefetch is only a hint, and so may name any address.
POOLGRAD_INLINE void prefetch(const float* base, int64_t offset) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(base) + offset * sizeof(float);
  __builtin_prefetch(reinterpret_cast<const void*>(address));  // NOLINT(performance-no-int-to-ptr)
}

int64_t widest_for(int64_t vectors);
int64_t tile_rows(int64_t widest);
void multiply(const Product& product);

void copy_rows(Rows<const float> from, int64_t rows, float* to, int64_t pitch, const Piece* pieces,
               int64_t piece_count);
void pack_strip(const Strip& strip, const float* weights, float* packed);
void unpack_strip(const Strip& strip, const float* packed, float* weights);

constexpr int kStencilRows = 6;
void apply_stencil(const Stencil& stencil, const float* weights, Rows<float> result,
                   Rows<const float> addend);
void correlate(const Stencil& stencil, Rows<const float> dy, float* sums);

extern const Filter kFilters[];

}  // namespace poolgrad::convolution::POOLGRAD_ISA
