// The matrix product: a tile of C stays in registers while elements of A are broadcast against vectors of B.
#include "families/convolution/simd/loops.h"

namespace poolgrad::convolution::POOLGRAD_ISA {
namespace {

// The sums must leave registers for a row of B and an element of A, and each row takes an address register.
constexpr int kWidest = kRegisters == 32 ? 4 : 3;
constexpr int rows_for(int64_t widest) { return static_cast<int>(min(8, kRegisters * 3 / 4 / widest)); }

// A last tile of fewer rows repeats its last one, so every addend is read before any result is written.
template <int Height, int Vectors, bool Partial>
POOLGRAD_INLINE void finish(const Product& p, const Panel& panel, int64_t row,
                            Floats (&sums)[Height][Vectors]) {
  const int64_t last = p.rows - 1, tail = panel.columns - (Vectors - 1) * kL;
  if (p.addend.data) {
    POOLGRAD_UNROLL
    for (int i = 0; i < Height; ++i) {
      const float* from = p.addend.data + panel.c + (p.addend.at ? p.addend.at[min(row + i, last)] : 0);
      POOLGRAD_UNROLL
      for (int j = 0; j < Vectors - 1; ++j) sums[i][j] += load(from + j * kL);
      sums[i][Vectors - 1] += load_some<Partial>(from + (Vectors - 1) * kL, tail);
    }
  }
  float* const c = p.c.data + panel.c;
  const int64_t* const at = p.c.at;
  POOLGRAD_UNROLL
  for (int i = 0; i < Height; ++i) {
    float* to = c + at[min(row + i, last)];
    POOLGRAD_UNROLL
    for (int j = 0; j < Vectors - 1; ++j) store(to + j * kL, sums[i][j]);
    store_some<Partial>(to + (Vectors - 1) * kL, sums[i][Vectors - 1], tail);
  }
}

template <int Height, int Vectors>
POOLGRAD_NOINLINE void multiply_tile(const Product& p, const Panel& panel, int64_t row) {
  const float* a[Height];
  Floats sums[Height][Vectors];
  POOLGRAD_UNROLL
  for (int i = 0; i < Height; ++i) {
    const int64_t own = min(row + i, p.rows - 1);
    a[i] = p.a.data + p.a.at[own] + panel.a;
    POOLGRAD_UNROLL
    for (int j = 0; j < Vectors; ++j) {
      sums[i][j] = Floats{};
      if (j * kL % 16 == 0) prefetch(p.c.data, p.c.at[own] + panel.c + j * kL);
    }
  }
  const int64_t a_step = p.a_step, b_step = p.b_step;
  for (const Segment* segment = p.segments; segment != p.segments + p.segment_count; ++segment) {
    const float* b = p.b + panel.b + segment->b * b_step;
    const float* const end = b + segment->depth * b_step;
    int64_t k = segment->a;
#pragma GCC unroll 2
    for (; b != end; b += b_step, k += a_step) {
      Floats columns[Vectors];
      POOLGRAD_UNROLL
      for (int j = 0; j < Vectors; ++j) columns[j] = load(b + j * kL);
      POOLGRAD_UNROLL
      for (int i = 0; i < Height; ++i) {
        const Floats element = splat(a[i][k]);
        POOLGRAD_UNROLL
        for (int j = 0; j < Vectors; ++j) sums[i][j] = multiply_add(element, columns[j], sums[i][j]);
      }
    }
  }
  if (panel.columns == Vectors * kL) {
    finish<Height, Vectors, false>(p, panel, row, sums);
  } else {
    finish<Height, Vectors, true>(p, panel, row, sums);
  }
}

template <int Widest>
void multiply_with(const Product& p) {
  if constexpr (Widest > 1) {
    if (p.widest < Widest) return multiply_with<Widest - 1>(p);
  }
  constexpr int kHeight = rows_for(Widest);
  for (int64_t row = 0; row < p.rows; row += kHeight) {
    for (const Panel* panel = p.panels; panel != p.panels + p.panel_count; ++panel) {
      if (Widest > 2 && panel->columns <= (Widest - 1) * kL) {
        multiply_tile<kHeight, (Widest > 2 ? Widest - 1 : Widest)>(p, *panel, row);
      } else {
        multiply_tile<kHeight, Widest>(p, *panel, row);
      }
    }
  }
}

}  // namespace

// Panels of two vectors are chosen only where they all are full.
int64_t widest_for(int64_t vectors) {
  if (kWidest == 3 && vectors % 2 == 0) return 2;
  return ceil_div(vectors, ceil_div(vectors, kWidest));
}

int64_t tile_rows(int64_t widest) { return rows_for(widest); }

void multiply(const Product& product) { multiply_with<kWidest>(product); }

}  // namespace poolgrad::convolution::POOLGRAD_ISA
