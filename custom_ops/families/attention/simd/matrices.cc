#include "families/attention/simd/matrices.h"

#include "simd/spans.h"

namespace poolgrad::attention::POOLGRAD_ISA {
namespace {

constexpr int kL = kLanes<float>;
constexpr int kTallest = kVectorBytes == 64 ? 8 : 6;

// The tile's sums stay in registers.
template <int Height>
POOLGRAD_INLINE void multiply_tile(Factor a, ConstRows b, int64_t depth, Rows c, bool adds) {
  Floats sums[Height][kPanelVectors];
#pragma GCC unroll 32
  for (int i = 0; i < Height * kPanelVectors; ++i) sums[i / kPanelVectors][i % kPanelVectors] = Floats{};
  const float *left = a.data, *right = b.data;
#pragma GCC unroll 2
  for (int64_t k = 0; k < depth; ++k, left += a.depth_step, right += b.pitch) {
    Floats columns[kPanelVectors];
#pragma GCC unroll 4
    for (int j = 0; j < kPanelVectors; ++j) columns[j] = load(right + j * kL);
#pragma GCC unroll 8
    for (int i = 0; i < Height; ++i) {
      const Floats element = splat(left[i * a.row_step]);
#pragma GCC unroll 4
      for (int j = 0; j < kPanelVectors; ++j) sums[i][j] = multiply_add(element, columns[j], sums[i][j]);
    }
  }
#pragma GCC unroll 32
  for (int i = 0; i < Height * kPanelVectors; ++i) {
    float* const to = c[i / kPanelVectors] + i % kPanelVectors * kL;
    const Floats sum = sums[i / kPanelVectors][i % kPanelVectors];
    store(to, adds ? sum + load(to) : sum);
  }
}

template <int Height>
POOLGRAD_NOINLINE int64_t multiply_tiles(Factor a, ConstRows b, Range rows, int64_t depth, Rows c,
                                         bool adds) {
  int64_t row = rows.begin;
  for (; row + Height <= rows.end; row += Height) {
    multiply_tile<Height>({a.data + row * a.row_step, a.row_step, a.depth_step}, b, depth, c.from(row, 0),
                          adds);
  }
  return row;
}

// Interleaves two vectors within each four lanes, which one instruction does at any width.
template <int Half>
struct InFours {
  static constexpr int source(int lane) { return lane / 4 * 4 + 2 * Half + lane % 4 / 2 + lane % 2 * kL; }
};

// Exchanges one vector's odd runs of lanes for another's even ones.
template <int Run, int Half>
struct Runs {
  static constexpr int source(int lane) { return (lane & ~Run) + Half * Run + ((lane & Run) != 0 ? kL : 0); }
};

template <int Run = 4>
POOLGRAD_INLINE void exchange_runs(Floats (&rows)[kL]) {
  if constexpr (Run < kL) {
#pragma GCC unroll 16
    for (int i = 0; i < kL; ++i) {
      if ((i & Run) != 0) continue;
      const Floats a = rows[i], b = rows[i + Run];
      rows[i] = shuffle<Runs<Run, 0>>(a, b);
      rows[i + Run] = shuffle<Runs<Run, 1>>(a, b);
    }
    exchange_runs<2 * Run>(rows);
  }
}

POOLGRAD_NOINLINE void transpose_square(ConstRows from, float factor, Rows to) {
  Floats rows[kL];
#pragma GCC unroll 16
  for (int i = 0; i < kL; ++i) rows[i] = load(from[i]) * factor;
#pragma GCC unroll 8
  for (int round = 0; round < kL / 2; ++round) {
    Floats* const four = rows + round / 2 * 4;
    const Floats a = four[0], b = four[1], c = four[2], d = four[3];
    four[0] = shuffle<InFours<0>>(a, c);
    four[1] = shuffle<InFours<1>>(a, c);
    four[2] = shuffle<InFours<0>>(b, d);
    four[3] = shuffle<InFours<1>>(b, d);
  }
  exchange_runs(rows);
#pragma GCC unroll 16
  for (int i = 0; i < kL; ++i) store(to[i], rows[i]);
}

}  // namespace

void multiply(Factor a, ConstRows b, int64_t rows, int64_t depth, Rows c, bool adds) {
  // Fewer than four rows cannot keep the multipliers busy, so eight go as two fours.
  const int64_t spared = kTallest == 6 && rows % 6 == 2 && rows > 2 ? 8 : 0;
  int64_t row = multiply_tiles<kTallest>(a, b, {0, rows - spared}, depth, c, adds);
  if (row < rows) row = multiply_tiles<4>(a, b, {row, rows}, depth, c, adds);
  if (row < rows) multiply_tiles<1>(a, b, {row, rows}, depth, c, adds);
}

void copy_row(const float* from, int64_t columns, float factor, float* to, int64_t padded) {
  for_each_vector({0, columns}, [&](auto at) POOLGRAD_INLINED { at.store(to, at.load(from) * factor); });
  if (padded > columns) std::memset(to + columns, 0, (padded - columns) * sizeof(float));
}

void transpose(ConstRows from, int64_t rows, int64_t columns, float factor, Rows to, int64_t padded,
               float filler) {
  const int64_t whole_rows = rows / kL * kL, whole_columns = columns / kL * kL;
  for (int64_t row = 0; row < whole_rows; row += kL) {
    for (int64_t column = 0; column < whole_columns; column += kL) {
      transpose_square(from.from(row, column), factor, to.from(column, row));
    }
  }
  for (int64_t column = padded == whole_rows ? whole_columns : 0; column < columns; ++column) {
    for (int64_t row = column < whole_columns ? whole_rows : 0; row < padded; ++row) {
      to[column][row] = row < rows ? from[row][column] * factor : filler;
    }
  }
}

}  // namespace poolgrad::attention::POOLGRAD_ISA
