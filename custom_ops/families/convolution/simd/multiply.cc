// The matrix product: a tile of C stays in registers while elements of A are broadcast against vectors of B.
#include "families/convolution/simd/loops.h"

namespace poolgrad::convolution::POOLGRAD_ISA {
namespace {

// The sums must leave registers for a row of B and an element of A, and each row takes an address register.
// SSE2 needs one more for the product. Broadcasts cost more than loads, so wide tiles beat tall ones.
constexpr int kWidest = kRegisters == 32 ? 4 : kL == 8 ? 3 : 2;
constexpr int rows_for(int64_t widest) { return static_cast<int>(min(8, kRegisters * 3 / 4 / widest)); }

// Where a tile's rows lie. A last tile of fewer rows repeats its last one.
template <int Height>
struct TileRows {
  const float* a[Height];
  float* c[Height];
  const float* addend[Height];
};

// Walks through what the caller wants next, at the pace that ends with the product.
struct Lookahead {
  uintptr_t next[2], step[2];
};

// Where nothing is wanted it stays on B: an unmapped address would cost a walk of the page tables each time.
POOLGRAD_INLINE Lookahead lookahead_of(const Product& p, int64_t tiles) {
  Lookahead ahead{};
  for (int i = 0; i < 2; ++i) {
    ahead.next[i] = reinterpret_cast<uintptr_t>(p.wanted[i].count > 0 ? p.wanted[i].after : p.b);
    ahead.step[i] = ceil_div(p.wanted[i].count * kSize<float>, max(1, tiles * (p.segments.data->depth / 2)));
  }
  return ahead;
}

// Stops the compiler from rewriting the addresses into forms that take more instructions.
POOLGRAD_INLINE void keep_as_index(int64_t& value) { asm("" : "+r"(value)); }

template <int Height, int Vectors, class Element>
POOLGRAD_INLINE void add_step(Floats (&sums)[Height][Vectors], const float* b, Element element) {
  Floats columns[Vectors];
  POOLGRAD_UNROLL
  for (int j = 0; j < Vectors; ++j) {
    columns[j] = load(b + j * kL);
    keep_in_register(columns[j]);
  }
  POOLGRAD_UNROLL
  for (int i = 0; i < Height; ++i) {
    const Floats factor = splat(element(i));
    POOLGRAD_UNROLL
    for (int j = 0; j < Vectors; ++j) {
      sums[i][j] = multiply_add(factor, columns[j], sums[i][j]);
      keep_in_register(sums[i][j]);
    }
  }
}

// The panels take turns to prefetch the next tile's rows, a cache line at a time.
template <int Pitch, int Height, int Vectors>
POOLGRAD_INLINE void add_rows_of_a(const Product& p, const Panel& panel, const TileRows<Height>& rows,
                                   const TileRows<Height>& next, Floats (&sums)[Height][Vectors]) {
  constexpr int kSteps = 4;
  const float* a[Height];
  POOLGRAD_UNROLL
  for (int i = 0; i < Height; ++i) a[i] = rows.a[i];
  for (const Segment& segment : p.segments) {
    const float* b = p.b + panel.b + segment.b * Pitch;
    int64_t k = panel.a + segment.a;
    const int64_t end = k + segment.depth;
    int64_t due = k + kLineFloats * panel.turn;
    for (; k <= end - kSteps; k += kSteps, b += kSteps * Pitch) {
      keep_as_index(k);
      if (k == due) {
        POOLGRAD_UNROLL
        for (int i = 0; i < Height; ++i) prefetch(next.a[i], k);
        due += kLineFloats * panel.turns;
      }
      POOLGRAD_UNROLL
      for (int step = 0; step < kSteps; ++step)
        add_step(sums, b + step * Pitch, [&](int i) POOLGRAD_INLINED { return a[i][k + step]; });
    }
    for (; k < end; ++k, b += Pitch) {
      keep_as_index(k);
      add_step(sums, b, [&](int i) POOLGRAD_INLINED { return a[i][k]; });
    }
  }
}

template <int Height, int Vectors>
POOLGRAD_INLINE void add_columns_of_a(const Product& p, const Panel& panel, const float* a, Lookahead& ahead,
                                      Floats (&sums)[Height][Vectors]) {
  const int64_t a_step = p.a_step, b_step = p.b_step;
  const float* b = p.b + panel.b;
  a += panel.a;
  Lookahead own = ahead;
  int64_t left = p.segments.data->depth;
  for (; left >= 2; left -= 2, a += 2 * a_step, b += 2 * b_step) {
    for (int i = 0; i < 2; ++i) prefetch_address<2>(own.next[i] += own.step[i]);
    add_step(sums, b, [&](int i) POOLGRAD_INLINED { return a[i]; });
    add_step(sums, b + b_step, [&](int i) POOLGRAD_INLINED { return a[a_step + i]; });
  }
  if (left > 0) add_step(sums, b, [&](int i) POOLGRAD_INLINED { return a[i]; });
  ahead = own;
}

// Every addend is read before any result is written, and the repeats of a last row are written before it.
template <bool Partial, int Height, int Vectors>
POOLGRAD_INLINE void finish(bool adds, const Panel& panel, const TileRows<Height>& rows,
                            Floats (&sums)[Height][Vectors]) {
  const int64_t column = panel.c, tail = panel.columns - (Vectors - 1) * kL;
  if (adds) {
    POOLGRAD_UNROLL
    for (int i = 0; i < Height; ++i) {
      const float* from = rows.addend[i] + column;
      POOLGRAD_UNROLL
      for (int j = 0; j < Vectors - 1; ++j) sums[i][j] += load(from + j * kL);
      sums[i][Vectors - 1] += load_some<Partial>(from + (Vectors - 1) * kL, tail);
    }
  }
  POOLGRAD_UNROLL
  for (int i = Height - 1; i >= 0; --i) {
    float* to = rows.c[i] + column;
    POOLGRAD_UNROLL
    for (int j = 0; j < Vectors - 1; ++j) store(to + j * kL, sums[i][j]);
    store_some<Partial>(to + (Vectors - 1) * kL, sums[i][Vectors - 1], tail);
  }
}

template <bool Transposed, int Widest, int Vectors, int Height>
POOLGRAD_NOINLINE void multiply_tile(const Product& p, const Panel& panel, const TileRows<Height>& rows,
                                     const TileRows<Height>& next, Lookahead& ahead) {
  Floats sums[Height][Vectors];
  POOLGRAD_UNROLL
  for (int i = 0; i < Height; ++i) {
    POOLGRAD_UNROLL
    for (int j = 0; j < Vectors; ++j) sums[i][j] = Floats{};
    POOLGRAD_UNROLL
    for (int64_t line = 0; line < Vectors * kL; line += kLineFloats) {
      prefetch(next.c[i], panel.c + line);
      if (p.addend.at && p.addend.data != p.c.data) prefetch(next.addend[i], panel.c + line);
    }
  }
  if constexpr (Transposed) {
    add_columns_of_a(p, panel, rows.a[0], ahead, sums);
  } else {
    add_rows_of_a<Widest * kL>(p, panel, rows, next, sums);
  }
  if (panel.columns == Vectors * kL) {
    finish<false>(p.addend.data, panel, rows, sums);
  } else {
    finish<true>(p.addend.data, panel, rows, sums);
  }
}

template <bool Transposed, int Widest>
void multiply_with(const Product& p) {
  if constexpr (Widest > 1) {
    if (p.widest < Widest) return multiply_with<Transposed, Widest - 1>(p);
  }
  constexpr int kHeight = rows_for(Widest);
  constexpr int kNarrowest = Widest > 2 || Widest == kWidest ? Widest - 1 : Widest;
  TileRows<kHeight> tiles[2];
  const auto locate = [&](int64_t row, TileRows<kHeight>& rows) POOLGRAD_INLINED {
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
    TileRows<kHeight>&rows = tiles[turn], &next = tiles[turn ^ 1];
    locate(row + kHeight, next);
    for (const Panel& panel : p.panels) {
      if (panel.columns <= kNarrowest * kL) {
        multiply_tile<Transposed, Widest, kNarrowest>(p, panel, rows, next, ahead);
      } else {
        multiply_tile<Transposed, Widest, Widest>(p, panel, rows, next, ahead);
      }
    }
  }
}

}  // namespace

int64_t widest_for(int64_t vectors) { return ceil_div(vectors, ceil_div(vectors, kWidest)); }

int64_t tile_rows(int64_t widest) { return rows_for(widest); }

void multiply(const Product& product) {
  product.a.at ? multiply_with<false, kWidest>(product) : multiply_with<true, kWidest>(product);
}

}  // namespace poolgrad::convolution::POOLGRAD_ISA
