// The product of quantised operands: a tile of integer sums stays in registers for a run.
#pragma once

#include "gemm/int16.h"
#include "gemm/simd/indirect.h"
#include "gemm/simd/inner_products.h"

namespace poolgrad::gemm::POOLGRAD_ISA {

// Besides the sums, a row of B, a word of A and one product need registers.
constexpr int kInt16Rows = kLoadsComeFirst ? 4 : 6, kInt16Vectors = kRegisters / 8;
constexpr int64_t kInt16Columns = kInt16Vectors * kLanes<float>;

// Goes through a block's upcoming memory, a cache line at a time.
class Prefetcher {
 public:
  POOLGRAD_INLINED void start(const Prefetch& part) {
    at_ = part.at;
    end_ = part.at + part.bytes;
    bytes_ = part.bytes;
    pitch_ = part.pitch;
    last_end_ = end_ + (part.rows - 1) * part.pitch;
  }

  POOLGRAD_INLINED bool is_done() const { return end_ > last_end_; }

  POOLGRAD_INLINED void step() {
    prefetch_address<2>(at_);
    at_ += kCacheLine;
    if (at_ < end_) return;
    end_ += pitch_;
    at_ = end_ - bytes_;
  }

 private:
  uintptr_t at_ = 0, end_ = 1, last_end_ = 0, bytes_ = 0, pitch_ = 0;
};

// Adds to `sums` the products of `steps` words of each row at `a` and of the panel at `b`. Calls between()
// now and then.
template <bool Vnni, int Height, int Vectors, class Between>
POOLGRAD_INLINE void sum_run(Words (&sums)[Height][Vectors], const uint32_t* a, int64_t pitch,
                             const uint32_t* b, int64_t steps, Between between) {
  const uint32_t* rows[Height];
  POOLGRAD_UNROLL
  for (int i = 0; i < Height; ++i) {
    rows[i] = a + i * pitch + steps;
    asm("" : "+r"(rows[i]));  // or GCC adds up each address anew
  }
  constexpr int kSteps = kLoadsComeFirst ? 1 : kStepsAtOnce;
  for (int64_t k = -steps; k < 0; k += kSteps) {
    keep_as_index(k);
    between();
    POOLGRAD_UNROLL
    for (int step = 0; step < kSteps; ++step, b += kInt16Columns) {
      Words columns[Vectors];
      POOLGRAD_UNROLL
      for (int j = 0; j < Vectors; ++j) {
        auto column = load_as<Floats>(b + j * kLanes<float>);
        keep_in_register(column);
        columns[j] = (Words)column;
      }
      POOLGRAD_UNROLL
      for (int i = 0; i < Height; ++i)
        add_products_of_pairs<Vnni>(sums[i], splat(rows[i][k + step]), columns);
    }
  }
}

// One run of one tile. Its rows of C and of the addend count from `column`.
struct Int16Tile {
  Quantised a, b;
  int64_t steps, column, columns;
  float* const* c;
  const float* const* addend;  // or null
};

template <int Height, int Vectors, bool Vnni, bool Partial, bool Prefetches, bool ByInnerProducts = false>
POOLGRAD_NOINLINE void multiply_run(const Int16Tile& t, Prefetcher& ahead) {
  Words sums[Height][Vectors];
  POOLGRAD_UNROLL
  for (int i = 0; i < Height; ++i) {
    POOLGRAD_UNROLL
    for (int j = 0; j < Vectors; ++j)
      sums[i][j] = ByInnerProducts ? -(load_as<uint32_t>(t.a.from(0, i).own_terms()) +
                                       load_as<Words>(t.b.from(0, j * kLanes<float>).own_terms()))
                                   : Words{};
  }
  Prefetcher own = ahead;
  const auto between = [&]() POOLGRAD_INLINED {
    if constexpr (Prefetches && !kLoadsComeFirst) own.step();  // WebAssembly has no prefetch
  };
  if constexpr (ByInnerProducts) {
    sum_run_by_inner_products(sums, t.a.words, t.a.pitch, t.b.words, t.steps, between);
  } else {
    sum_run<Vnni>(sums, t.a.words, t.a.pitch, t.b.words, t.steps, between);
  }
  if constexpr (Prefetches) ahead = own;
  Tile<Height, Vectors, true> tile([&](int i, int j) POOLGRAD_INLINED {
    const Floats root = splat(t.a.roots[i]) * load(t.b.roots + j * kLanes<float>);
    return __builtin_convertvector((Ints<float>)sums[i][j], Floats) * root * root;
  });
  tile.template finish<Partial>(
      t.addend, [rows = t.addend, column = t.column](int i) POOLGRAD_INLINED { return rows[i] + column; },
      [rows = t.c, column = t.column](int i) POOLGRAD_INLINED { return rows[i] + column; }, t.columns);
}

template <int Height, bool Vnni, int Vectors = kInt16Vectors>
POOLGRAD_INLINE void multiply_fitting_run(const Int16Tile& t, Prefetcher& ahead) {
  if constexpr (Vectors > 1) {
    if (t.columns <= (Vectors - 1) * kLanes<float>)
      return multiply_fitting_run<Height, Vnni, Vectors - 1>(t, ahead);
  }
  if (t.columns < Vectors * kLanes<float>) return multiply_run<Height, Vectors, Vnni, true, false>(t, ahead);
  if constexpr (Vnni && Height == kInt16Rows && Vectors == kInt16Vectors) {
    if (t.a.to_terms && ahead.is_done())
      return multiply_run<Height, Vectors, Vnni, false, false, true>(t, ahead);
    if (t.a.to_terms) return multiply_run<Height, Vectors, Vnni, false, true, true>(t, ahead);
  }
  if (ahead.is_done()) return multiply_run<Height, Vectors, Vnni, false, false>(t, ahead);
  multiply_run<Height, Vectors, Vnni, false, Height == kInt16Rows>(t, ahead);
}

inline void write_own_terms(int64_t lines, int64_t depth, Layout layout, const Quantised& of) {
  const bool are_rows = layout == Layout::Rows;
  for (int64_t line = 0; line < lines; line += are_rows ? 1 : kInt16Columns) {
    const Quantised own = of.from(0, line);
    are_rows ? store_as(own.own_terms(), own_term_of_row(own.words, steps_for(depth)))
             : write_own_terms_of_panel<kInt16Vectors>(own.words, steps_for(depth), own.own_terms());
  }
}

// A tile's rows of A stay in the first-level cache while the panels pass, and its part of C for all runs.
template <bool Vnni>
void multiply_int16_with(const Int16Block& p) {
  Prefetcher ahead;
  int started = 0;
  TileRows<kInt16Rows, float, float> tiles[2];
  const auto locate = [&](int64_t row, TileRows<kInt16Rows, float, float>& rows) POOLGRAD_INLINED {
    POOLGRAD_UNROLL
    for (int i = 0; i < kInt16Rows; ++i) {
      const int64_t own = min(row + i, p.rows - 1);
      rows.c[i] = p.c.data + p.c.at[own];
      rows.addend[i] = p.addend.at ? p.addend.data + p.addend.at[own] : p.addend.data;
    }
  };
  const bool has_far_addend = p.addend.at && p.addend.data != p.c.data;
  locate(0, tiles[0]);
  for (int64_t row = 0, turn = 0; row < p.rows; row += kInt16Rows, turn ^= 1) {
    auto &rows = tiles[turn], &next = tiles[turn ^ 1];
    locate(row + kInt16Rows, next);
    for (int64_t column = 0; column < p.columns; column += kInt16Columns) {
      for (; started < 3 && ahead.is_done(); ++started) {
        if (p.upcoming[started].rows > 0) ahead.start(p.upcoming[started]);
      }
      POOLGRAD_UNROLL
      for (int64_t line = 0; line < kInt16Columns; line += kInLine<float>) {
        POOLGRAD_UNROLL
        for (const auto* c : next.c) prefetch(c, column + line);
        if (!has_far_addend) continue;
        POOLGRAD_UNROLL
        for (const auto* addend : next.addend) prefetch(addend, column + line);
      }
      Int16Tile tile = {p.a.from(0, row),
                        p.b.from(0, column),
                        p.steps,
                        column,
                        p.columns - column,
                        rows.c,
                        p.addend.data ? rows.addend : nullptr};
      for (int64_t left = p.runs; left > 0; --left) {
        if (left == 1) tile.steps = p.last_steps;
        p.rows - row <= kInt16Rows / 2 ? multiply_fitting_run<kInt16Rows / 2, Vnni>(tile, ahead)
                                       : multiply_fitting_run<kInt16Rows, Vnni>(tile, ahead);
        tile.a = tile.a.from(1, 0);
        tile.b = tile.b.from(1, 0);
        tile.addend = rows.c;
      }
    }
  }
}

inline void multiply_int16(const Int16Block& block) {
  has_vnni() ? multiply_int16_with<kMayHaveVnni>(block) : multiply_int16_with<false>(block);
}

}  // namespace poolgrad::gemm::POOLGRAD_ISA
