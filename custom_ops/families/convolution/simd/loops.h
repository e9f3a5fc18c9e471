// This build's stencils, Winograd transforms and dequantiser. routines.h says what each does.
#pragma once

#include "families/convolution/routines.h"
#include "simd/vector.h"

namespace poolgrad::convolution::POOLGRAD_ISA {

constexpr int64_t kL = kLanes<float>;

constexpr int kStencilRows = 6;
void apply_stencil(const Stencil& stencil, const float* weights, Rows<float> result,
                   Rows<const float> addend);
void correlate(const Stencil& stencil, Rows<const float> dy, float* sums);

// The same two, for groups of 4 or 8 channels.
void apply_group_stencil(const Stencil& stencil, const float* weights, Rows<float> result,
                         Rows<const float> addend);
void correlate_groups(const Stencil& stencil, Rows<const float> dy, float* sums);

// A stencil's tiles visit memory in an order that the CPU cannot foresee. This prefetches what a later tile
// is the first to use, of the source and of the `other` tensor.
template <int Height, int Vectors>
POOLGRAD_INLINE void prefetch_ahead(const Stencil& s, int64_t row, int64_t c, Rows<const float> other) {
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

void dequantise(const Levels& format, const Call& call, Range rows, Range columns, gemm::View<float> to);
bool round_levels(const Problem& problem, const Call& call, Range lines, Range depths,
                  const gemm::Quantised& to);

extern const Filter kFilters[];
extern const gemm::Int16Routines kInt16Routines;

}  // namespace poolgrad::convolution::POOLGRAD_ISA
