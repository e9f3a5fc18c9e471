// Copies and transposes operands into the order in which the product reads them, and widens them to float32.
#pragma once

#include "gemm/operands.h"
#include "gemm/simd/transpose.h"
#include "simd/spans.h"

namespace poolgrad::gemm::POOLGRAD_ISA {

constexpr int64_t kL = kLanes<float>;

// Calls body(column, offset in the weights, packed_at) for each run of each vector of columns.
template <class Body>
POOLGRAD_INLINE void for_each_run(const Strip& strip, Body body) {
  for (int64_t column = 0; column < strip.columns; column += kL) {
    for (int64_t run = 0; run < strip.runs; ++run) {
      body(column, column * strip.column_stride + run * strip.run_stride,
           strip.packed_at + run * strip.length);
    }
  }
}

// Copies the pieces of row i to `to + i * pitch`, and fills up each one's last vector there. It takes several
// rows at a time, so that their cache misses overlap.
template <class E>
void copy_rows(Rows<const E> from, int64_t rows, float* to, int64_t pitch, List<Piece> pieces) {
  constexpr int kTogether = 4;
  for (int64_t row = 0; row < rows; row += kTogether) {
    const E* sources[kTogether];
    float* targets[kTogether];
    for (int j = 0; j < kTogether; ++j) {
      sources[j] = from.data + from.at[min(row + j, rows - 1)];
      targets[j] = to + min(row + j, rows - 1) * pitch;
    }
    const int64_t ahead = from.at[min(row + 2 * kTogether, rows - 1)] - from.at[row];
    for (const Piece& piece : pieces) {
      int64_t source = piece.from, target = piece.to;
      const int64_t end = source + piece.count;
      for (; source + kL <= end; source += kL, target += kL) {
        for (int j = 0; j < kTogether; ++j) {
          prefetch(sources[j], source + ahead);
          store(targets[j] + target, load(sources[j] + source));
        }
      }
      if (source == end) continue;
      for (int j = 0; j < kTogether; ++j)
        store(targets[j] + target, load_first(sources[j] + source, static_cast<int>(end - source)));
    }
  }
}

// Lanes beyond the last column repeat it.
template <class E>
void pack_strip(const Strip& strip, const E* weights, float* packed) {
  const int64_t length = strip.length, stride = strip.column_stride;
  for_each_run(strip, [&](int64_t column, int64_t offset, const int64_t* at) POOLGRAD_INLINED {
    const int64_t last = min(kL, strip.columns - column) - 1;
    const E* from[kL];
    POOLGRAD_UNROLL
    for (int lane = 0; lane < kL; ++lane) from[lane] = weights + offset + min(lane, last) * stride;
    int64_t i = 0;
    for (; i + 4 <= length; i += 4) {
      Floats quads[4];
      POOLGRAD_UNROLL
      for (int j = 0; j < 4; ++j)
        quads[j] = load_quads([&](int quad) POOLGRAD_INLINED { return from[4 * quad + j] + i; });
      transpose_quads(quads);
      POOLGRAD_UNROLL
      for (int j = 0; j < 4; ++j) store(packed + at[i + j] + column, quads[j]);
    }
    for (; i < length; ++i) {
      store(packed + at[i] + column,
            from_lanes<float>([&](int lane) POOLGRAD_INLINED { return widen(from[lane][i]); }));
    }
  });
}

// The way back, for sums in float32.
inline void unpack_strip(const Strip& strip, const float* packed, float* weights) {
  const int64_t length = strip.length, stride = strip.column_stride;
  for_each_run(strip, [&](int64_t column, int64_t offset, const int64_t* at) POOLGRAD_INLINED {
    const int64_t lanes = min(kL, strip.columns - column);
    float* const to = weights + offset;
    int64_t i = 0;
    for (; lanes == kL && i + 4 <= length; i += 4) {
      Floats quads[4];
      POOLGRAD_UNROLL
      for (int j = 0; j < 4; ++j) quads[j] = load(packed + at[i + j] + column);
      transpose_quads(quads);
      POOLGRAD_UNROLL
      for (int j = 0; j < 4; ++j)
        store_quads(quads[j], [&](int quad) POOLGRAD_INLINED { return to + (4 * quad + j) * stride + i; });
    }
    for (; i < length; ++i) {
      for (int64_t lane = 0; lane < lanes; ++lane) to[lane * stride + i] = packed[at[i] + column + lane];
    }
  });
}

// Writes factor * from, and then zeros up to `padded` columns.
template <class E>
POOLGRAD_NOINLINE void copy_row(const E* from, int64_t columns, float factor, float* to, int64_t padded) {
  for_each_vector({0, columns}, [&](auto at) POOLGRAD_INLINED { at.store(to, at.load(from) * factor); });
  if (padded > columns) std::memset(to + columns, 0, (padded - columns) * sizeof(float));
}

template <class E>
POOLGRAD_NOINLINE void transpose_square(View<const E> from, float factor, View<float> to) {
  Floats rows[kL];
  POOLGRAD_UNROLL
  for (int i = 0; i < kL; ++i) rows[i] = load(from[i]) * factor;
  transpose_vectors(rows);
  POOLGRAD_UNROLL
  for (int i = 0; i < kL; ++i) store(to[i], rows[i]);
}

// Writes factor * from[row][column] to to[column][row]. `to` takes `padded` rows of `from`, of which those
// beyond `rows` hold `filler`.
template <class E = float>
POOLGRAD_NOINLINE void transpose(ConstView<E> from, int64_t rows, int64_t columns, float factor,
                                 View<float> to, int64_t padded, float filler = 0) {
  const int64_t whole_rows = rows / kL * kL, whole_columns = columns / kL * kL;
  for (int64_t row = 0; row < whole_rows; row += kL) {
    for (int64_t column = 0; column < whole_columns; column += kL) {
      transpose_square(from.from(row, column), factor, to.from(column, row));
    }
  }
  for (int64_t column = padded == whole_rows ? whole_columns : 0; column < columns; ++column) {
    for (int64_t row = column < whole_columns ? whole_rows : 0; row < padded; ++row) {
      to[column][row] = row < rows ? widen(from[row][column]) * factor : filler;
    }
  }
}

}  // namespace poolgrad::gemm::POOLGRAD_ISA
