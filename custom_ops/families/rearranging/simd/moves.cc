// The inner loops of Rearrange and BandedProduct.
#include "families/rearranging/problem.h"
#include "gemm/simd/transpose.h"

namespace poolgrad::rearranging::POOLGRAD_ISA {
namespace {

constexpr int kWidth = kLanes<float>;

// Calls body(start) for vectors that cover `count` items, at least a vector's worth. The last two may
// overlap.
template <class Body>
POOLGRAD_INLINE void cover(int64_t count, const Body& body) {
  for (int64_t start = 0; start < count - kWidth; start += kWidth) body(start);
  body(count - kWidth);
}

template <int First>
struct EveryOther {
  static constexpr int source(int lane) { return 2 * lane + First; }
};

void copy_items(const Block& block, const float* from, float* to) {
  const bool goes_down = block.rows > block.columns;
  const int64_t count = goes_down ? block.rows : block.columns,
                lines = goes_down ? block.columns : block.rows;
  const int64_t from_step = goes_down ? block.row_stride : block.column_stride,
                to_step = goes_down ? block.to_pitch : 1;
  for (int64_t line = 0; line < lines; ++line) {
    const float* const source = from + line * (goes_down ? block.column_stride : block.row_stride);
    float* const target = to + line * (goes_down ? 1 : block.to_pitch);
#pragma GCC unroll 4
    for (int64_t i = 0; i < count; ++i) target[i * to_step] = source[i * from_step];
  }
}

void transpose_squares(Block block, const float* from, float* to) {
  cover(block.rows, [&](int64_t row) POOLGRAD_INLINED {
    cover(block.columns, [&](int64_t column) POOLGRAD_INLINED {
      Floats square[kWidth];
      POOLGRAD_UNROLL
      for (int i = 0; i < kWidth; ++i) square[i] = load(from + (column + i) * block.column_stride + row);
      gemm::POOLGRAD_ISA::transpose_vectors(square);
      POOLGRAD_UNROLL
      for (int i = 0; i < kWidth; ++i) store(to + (row + i) * block.to_pitch + column, square[i]);
    });
  });
}

// Pairs have loops of their own, for the shuffling of two groups of channels and its gradient.
void copy_block(const Block& given, const float* from, float* to) {
  const Block block = given;
  const bool is_tall = block.row_stride == 1 && block.rows >= kWidth, is_wide = block.columns >= kWidth;
  if (block.column_stride == 1 && is_wide) {
    for (int64_t row = 0; row < block.rows; ++row) {
      const float* const source = from + row * block.row_stride;
      float* const line = to + row * block.to_pitch;
      cover(block.columns, [&](int64_t i) POOLGRAD_INLINED { store(line + i, load(source + i)); });
    }
  } else if (is_tall && is_wide) {
    transpose_squares(block, from, to);
  } else if (is_tall && block.columns == 2 && block.to_pitch == 2) {
    cover(block.rows, [&](int64_t row) POOLGRAD_INLINED {
      const Floats a = load(from + row), b = load(from + block.column_stride + row);
      store(to + 2 * row, shuffle<Interleaved<kWidth, 0>>(a, b));
      store(to + 2 * row + kWidth, shuffle<Interleaved<kWidth, 1>>(a, b));
    });
  } else if (is_wide && block.rows == 2 && block.row_stride == 1 && block.column_stride == 2) {
    cover(block.columns, [&](int64_t column) POOLGRAD_INLINED {
      const Floats a = load(from + 2 * column), b = load(from + 2 * column + kWidth);
      store(to + column, shuffle<EveryOther<0>>(a, b));
      store(to + block.to_pitch + column, shuffle<EveryOther<1>>(a, b));
    });
  } else {
    copy_items(block, from, to);
  }
}

void mix_rows(const float* weights, int64_t count, const float* from, int64_t columns, float* to) {
  const auto mixed = [&](const auto& row) POOLGRAD_INLINED {
    Floats sum{};
    for (int64_t i = 0; i < count; ++i) sum = multiply_add(splat(weights[i]), row(from + i * columns), sum);
    return sum;
  };
  if (columns < kWidth) {
    const auto lanes = static_cast<int>(columns);
    return store_first(to, mixed([&](const float* row) { return load_first(row, lanes); }), lanes);
  }
  cover(columns, [&](int64_t column) POOLGRAD_INLINED {
    store(to + column, mixed([&](const float* row) POOLGRAD_INLINED { return load(row + column); }));
  });
}

}  // namespace

Plan* blocks(const Rearrangement& problem, const Tuning& tuning) {
  return plan_rearrangement(problem, tuning, copy_block);
}
Plan* bands(const Product& problem, const Tuning& tuning) { return plan_product(problem, tuning, mix_rows); }

}  // namespace poolgrad::rearranging::POOLGRAD_ISA
