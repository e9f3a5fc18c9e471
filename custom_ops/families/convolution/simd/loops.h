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
template <int Locality>
POOLGRAD_INLINE void prefetch_address(uintptr_t address) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, Locality);
}

POOLGRAD_INLINE void prefetch(const float* base, int64_t offset) {
  prefetch_address<3>(reinterpret_cast<uintptr_t>(base) + offset * sizeof(float));
}

// With every register taken, GCC would otherwise reload or spill vectors inside the loops.
POOLGRAD_INLINE void keep_in_register([[maybe_unused]] Floats& value) {
#if POOLGRAD_VECTOR_BYTES == 32
  asm volatile("" : "+x"(value));
#elif defined(__aarch64__)
  asm volatile("" : "+w"(value));
#endif
}

int64_t widest_for(int64_t vectors);
int64_t tile_rows(int64_t widest);
void multiply(const Product& product);

void copy_rows(Rows<const float> from, int64_t rows, float* to, int64_t pitch, List<Piece> pieces);
void pack_strip(const Strip& strip, const float* weights, float* packed);
void unpack_strip(const Strip& strip, const float* packed, float* weights);

constexpr int kStencilRows = 6;
void apply_stencil(const Stencil& stencil, const float* weights, Rows<float> result,
                   Rows<const float> addend);
void correlate(const Stencil& stencil, Rows<const float> dy, float* sums);

// The same two, for groups of 4 or 8 channels.
void apply_group_stencil(const Stencil& stencil, const float* weights, Rows<float> result,
                         Rows<const float> addend);
void correlate_groups(const Stencil& stencil, Rows<const float> dy, float* sums);

// A stencil's tiles visit memory in an order that the CPU cannot foresee. This asks for what a later tile is
// the first to use, of the source and of the `other` tensor.
template <int Height, int Vectors>
POOLGRAD_INLINE void look_ahead(const Stencil& s, int64_t row, int64_t c, Rows<const float> other) {
  row += s.ahead;
  if (row + Height > s.rows) return;
  POOLGRAD_UNROLL
  for (int line = 0; line < Vectors * kL; line += kLineFloats) {
    POOLGRAD_UNROLL
    for (int i = 0; i < Height; ++i) prefetch(other.data, other.at[row + i] + c + line);
    for (const int64_t tap : s.fresh) {
      POOLGRAD_UNROLL
      for (int i = 0; i < Height; ++i) prefetch(s.source.data, s.source.at[row + i] + tap + c + line);
    }
  }
}

extern const Filter kFilters[];

}  // namespace poolgrad::convolution::POOLGRAD_ISA
