// The product of large matrices whose rows lie at listed offsets, as the cells of a convolution do.
#pragma once

#include "gemm/simd/tile.h"

namespace poolgrad::gemm::POOLGRAD_ISA {

// Where a tile's rows lie. A last tile of fewer rows repeats its last one.
template <int Height, class A, class C>
struct TileRows {
  const A* a[Height];
  C* c[Height];
  const C* addend[Height];
};

// Steps through a product's upcoming memory, at a pace that reaches its end when the product does.
struct Lookahead {
  uintptr_t next[2], step[2];
};

// With nothing upcoming it stays on B: an unmapped address would cost a walk of the page tables each time.
template <class A, class B, class C>
POOLGRAD_INLINE Lookahead lookahead_of(const Product<A, B, C>& p, int64_t tiles) {
  Lookahead ahead{};
  for (int i = 0; i < 2; ++i) {
    ahead.next[i] = reinterpret_cast<uintptr_t>(p.upcoming[i].bytes > 0 ? p.upcoming[i].data : p.b);
    ahead.step[i] = ceil_div(p.upcoming[i].bytes, max(1, tiles * (p.segments.data->depth / 2)));
  }
  return ahead;
}

// Stops the compiler from rewriting the addresses into forms that take more instructions.
POOLGRAD_INLINE void keep_as_index([[maybe_unused]] int64_t& value) {
#ifndef __wasm__
  asm("" : "+r"(value));
#endif
}

// The panels take turns to prefetch the next tile's rows, a cache line at a time.
template <int Pitch, int Height, int Vectors, class A, class B, class C>
POOLGRAD_INLINE void add_rows_of_a(const Product<A, B, C>& p, const Panel& panel,
                                   const TileRows<Height, A, C>& rows, const TileRows<Height, A, C>& next,
                                   Tile<Height, Vectors, true>& tile) {
  constexpr int kSteps = 4;
  const A* a[Height];
  POOLGRAD_UNROLL
  for (int i = 0; i < Height; ++i) a[i] = rows.a[i];
  for (const Segment& segment : p.segments) {
    const B* b = p.b + panel.b + segment.b * Pitch;
    int64_t k = panel.a + segment.a;
    const int64_t end = k + segment.depth;
    int64_t due = k + kInLine<A> * panel.turn;
    for (; !kLoadsComeFirst && k <= end - kSteps; k += kSteps, b += kSteps * Pitch) {
      keep_as_index(k);
      if (k == due) {
        POOLGRAD_UNROLL
        for (int i = 0; i < Height; ++i) prefetch(next.a[i], k);
        due += kInLine<A> * panel.turns;
      }
      POOLGRAD_UNROLL
      for (int step = 0; step < kSteps; ++step)
        tile.add([&](int i) POOLGRAD_INLINED { return a[i][k + step]; }, b + step * Pitch);
    }
    for (; k < end; ++k, b += Pitch) {
      keep_as_index(k);
      tile.add([&](int i) POOLGRAD_INLINED { return a[i][k]; }, b);
    }
  }
}

template <int Height, int Vectors, class A, class B, class C>
POOLGRAD_INLINE void add_columns_of_a(const Product<A, B, C>& p, const Panel& panel, const A* a,
                                      Lookahead& ahead, Tile<Height, Vectors, true>& tile) {
  const int64_t a_step = p.a_step, b_step = p.b_step;
  const B* b = p.b + panel.b;
  a += panel.a;
  Lookahead own = ahead;
  int64_t left = p.segments.data->depth;
  for (; kLoadsComeFirst && left > 0; --left, a += a_step, b += b_step)
    tile.add([&](int i) POOLGRAD_INLINED { return a[i]; }, b);
  for (; left >= 2; left -= 2, a += 2 * a_step, b += 2 * b_step) {
    for (int i = 0; i < 2; ++i) prefetch_address<2>(own.next[i] += own.step[i]);
    tile.add([&](int i) POOLGRAD_INLINED { return a[i]; }, b);
    tile.add([&](int i) POOLGRAD_INLINED { return a[a_step + i]; }, b + b_step);
  }
  if (left > 0) tile.add([&](int i) POOLGRAD_INLINED { return a[i]; }, b);
  ahead = own;
}

template <bool Transposed, int Widest, int Vectors, int Height, class A, class B, class C>
POOLGRAD_NOINLINE void multiply_tile(const Product<A, B, C>& p, const Panel& panel,
                                     const TileRows<Height, A, C>& rows, const TileRows<Height, A, C>& next,
                                     Lookahead& ahead) {
  constexpr int64_t kColumns = Vectors * kLanes<float>;
  Tile<Height, Vectors, true> tile;
  POOLGRAD_UNROLL
  for (int i = 0; i < Height; ++i) {
    POOLGRAD_UNROLL
    for (int64_t line = 0; line < kColumns; line += kInLine<C>) {
      prefetch(next.c[i], panel.c + line);
      if (p.addend.at && p.addend.data != p.c.data) prefetch(next.addend[i], panel.c + line);
    }
  }
  if constexpr (Transposed) {
    add_columns_of_a(p, panel, rows.a[0], ahead, tile);
  } else {
    add_rows_of_a<Widest * kLanes<float>>(p, panel, rows, next, tile);
  }
  const int64_t column = panel.c;
  const auto addend = [&](int i) POOLGRAD_INLINED { return rows.addend[i] + column; };
  const auto c = [&](int i) POOLGRAD_INLINED { return rows.c[i] + column; };
  if (panel.columns == kColumns) {
    tile.template finish<false>(p.addend.data, addend, c, panel.columns);
  } else {
    tile.template finish<true>(p.addend.data, addend, c, panel.columns);
  }
}

template <bool Transposed, int Widest, class A, class B, class C>
void multiply_with(const Product<A, B, C>& p) {
  if constexpr (Widest > 1) {
    if (p.widest < Widest) return multiply_with<Transposed, Widest - 1>(p);
  }
  constexpr int kHeight = tile_rows(Widest);
  constexpr int kNarrowest = Widest > 2 || Widest == kWidest ? Widest - 1 : Widest;
  TileRows<kHeight, A, C> tiles[2];
  const auto locate = [&](int64_t row, TileRows<kHeight, A, C>& rows) POOLGRAD_INLINED {
    POOLGRAD_UNROLL
    for (int i = 0; i < kHeight; ++i) {
      const int64_t own = min(row + i, p.rows - 1);
      rows.a[i] = p.a.data + (Transposed ? row : p.a.at[own]);
      rows.c[i] = p.c.data + p.c.at[own];
      rows.addend[i] = p.addend.at ? p.addend.data + p.addend.at[own] : p.addend.data;
    }
  };
  locate(0, tiles[0]);
  Lookahead ahead = Transposed ? lookahead_of(p, ceil_div(p.rows, kHeight) * p.panels.count) : Lookahead{};
  for (int64_t row = 0, turn = 0; row < p.rows; row += kHeight, turn ^= 1) {
    TileRows<kHeight, A, C>&rows = tiles[turn], &next = tiles[turn ^ 1];
    locate(row + kHeight, next);
    for (const Panel& panel : p.panels) {
      if (panel.columns <= kNarrowest * kLanes<float>) {
        multiply_tile<Transposed, Widest, kNarrowest>(p, panel, rows, next, ahead);
      } else {
        multiply_tile<Transposed, Widest, Widest>(p, panel, rows, next, ahead);
      }
    }
  }
}

// The best `widest` for a product whose columns fill so many vectors.
constexpr int64_t widest_for(int64_t vectors) { return ceil_div(vectors, ceil_div(vectors, kWidest)); }

template <class A, class B, class C>
void multiply(const Product<A, B, C>& product) {
  product.a.at ? multiply_with<false, kWidest>(product) : multiply_with<true, kWidest>(product);
}

}  // namespace poolgrad::gemm::POOLGRAD_ISA
