// The product of small matrices whose rows are evenly spaced. At such sizes the lists and prefetches of
// indirect.h would add 10% to 100% to the time.
#pragma once

#include "gemm/simd/tile.h"

namespace poolgrad::gemm::POOLGRAD_ISA {

// B and C are one panel of this many vectors, or of kPanel columns.
constexpr int kPanelVectors = kRegisters == 32 && kVectorBytes == 16 ? 4 : 2;
constexpr int64_t kPanel = kPanelVectors * kLanes<float>;

// Returns the first row that is left over.
template <int Height, class A, class B, class C>
POOLGRAD_NOINLINE int64_t multiply_whole_tiles(Strided<A> a, View<const B> b, Range rows, int64_t depth,
                                               View<C> c, bool adds) {
  int64_t row = rows.begin;
  for (; row + Height <= rows.end; row += Height) {
    Tile<Height, kPanelVectors, false> tile;
    const A* left = a.data + row * a.row_step;
    const B* right = b.data;
#ifndef __wasm__
#pragma GCC unroll 2
#endif
    for (int64_t k = 0; k < depth; ++k, left += a.depth_step, right += b.pitch)
      tile.add([&](int i) POOLGRAD_INLINED { return left[i * a.row_step]; }, right);
    const auto row_of_c = [&](int i) POOLGRAD_INLINED { return c[row + i]; };
    tile.template finish<false>(adds, row_of_c, row_of_c, kPanel);
  }
  return row;
}

// C = A B, or C += A B if `adds`.
template <class A = float, class B = float, class C = float>
void multiply(Strided<A> a, ConstView<B> b, int64_t rows, int64_t depth, View<C> c, bool adds) {
  constexpr int kTallest = tile_rows(kPanelVectors);
  // Fewer than four rows cannot keep the multipliers busy, so eight go as two fours.
  const int64_t spared = kTallest == 6 && rows % 6 == 2 && rows > 2 ? 8 : 0;
  int64_t row = multiply_whole_tiles<kTallest>(a, b, {0, rows - spared}, depth, c, adds);
  if (row < rows) row = multiply_whole_tiles<4>(a, b, {row, rows}, depth, c, adds);
  if (row < rows) multiply_whole_tiles<1>(a, b, {row, rows}, depth, c, adds);
}

}  // namespace poolgrad::gemm::POOLGRAD_ISA
