// The operands of a product in scaled 16-bit integers. Portable code may include this.
//
// The inner dimension is cut into runs. A line, which is a row of A or a column of B, has a scale of its own
// in each run. That brings the run's Euclidean norm to at most 46,000, so by the Cauchy-Schwarz inequality no
// sum of products passes 2^31. An element is then off by at most norm / 65,534, or by norm / 92,000 if none
// dominates its run. Each run's sums are scaled back, and added to C in float32.
//
// For the faster tile of simd/inner_products.h, an element of A and one of B are added. Then both stay within
// half the range, which costs a bit where one dominates its run, and each line has its "own term" too.
//
// An inf or NaN spoils its run's scale, and so every result that reads that run.
#pragma once

#include "gemm/operands.h"

namespace poolgrad::gemm {

constexpr int64_t kMostInRun = 384;

// A word holds two elements: one from each half of the run. The tile takes this many words at a time.
constexpr int64_t kStepsAtOnce = 4;
POOLGRAD_INLINE constexpr int64_t steps_for(int64_t depth) {
  return round_up(ceil_div(depth, 2), kStepsAtOnce);
}

// Rows hold a line's words side by side, as A needs. Panels hold the words of one step for a tile's columns.
enum class Layout { Rows, Panels };

// Some lines of one run, unquantised. Either the lines or the run's elements lie `pitch` apart.
struct Source {
  const void* data;
  ElementType type;  // float32, or across the lines also bfloat16
  int64_t pitch;
  bool is_along_lines;    // whether a line's elements are side by side
  float* sums = nullptr;  // across the lines, takes each one's sum while it is at hand
};

// Quantised runs. There must be room for whole panels of lines, and `pitch` is in whole vectors.
//
// A line's `root` is the square root of what one integer stands for. Two of those can be multiplied without
// overflow or underflow, however large or small the operands are.
struct Quantised {
  POOLGRAD_INLINED Quantised from(int64_t run, int64_t line) const {
    return {words + (run * lines + line) * pitch, roots + run * lines + line, lines, pitch, to_terms};
  }

  POOLGRAD_INLINED void* own_terms() const { return roots + to_terms; }

  uint32_t* words;
  float* roots;
  int64_t lines, pitch;  // in a run; words for each line
  int64_t to_terms = 0;  // from a root to its own term, if there are any
};

// Prefetches `rows` stretches of `bytes`, `pitch` apart, while a product runs.
struct Prefetch {
  uintptr_t at;
  int64_t bytes, pitch, rows;
};

// C = A B + addend. The addend is as in Product.
struct Int16Block {
  int64_t rows, columns;
  int64_t runs, steps, last_steps;
  Quantised a, b;
  Rows<float> c;
  Rows<const float> addend;
  Prefetch upcoming[3];
};

struct Int16Routines {
  int64_t lanes, tile_rows, panel_columns;
  double (*speedup)();  // of the tile, over the one in float32
  void (*quantise)(const Source& source, int64_t lines, int64_t depth, Layout layout, const Quantised& to);
  bool (*takes_own_terms)();
  void (*write_own_terms)(int64_t lines, int64_t depth, Layout layout, const Quantised& of);
  void (*multiply)(const Int16Block& block);
};

}  // namespace poolgrad::gemm
