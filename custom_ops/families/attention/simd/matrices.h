// Products, copies and transposes of the small matrices that attention works on.
#pragma once

#include "simd/functions.h"

namespace poolgrad::attention::POOLGRAD_ISA {

// A product's columns come in panels of so many vectors.
constexpr int kPanelVectors = kRegisters == 32 && kVectorBytes == 16 ? 4 : 2;
constexpr int64_t kPanel = kPanelVectors * kLanes<float>;

template <class E>
struct RowsOf {
  POOLGRAD_INLINED E* operator[](int64_t row) const { return data + row * pitch; }
  POOLGRAD_INLINED RowsOf from(int64_t row, int64_t column) const { return {(*this)[row] + column, pitch}; }
  // NOLINTNEXTLINE(misc-explicit-constructor): as a pointer converts to a constant one
  POOLGRAD_INLINED operator RowsOf<const float>() const { return {data, pitch}; }

  E* data;
  int64_t pitch;
};
using Rows = RowsOf<float>;
using ConstRows = RowsOf<const float>;

// A product's left factor, which is read one element at a time and so may lie either way.
struct Factor {
  const float* data;
  int64_t row_step, depth_step;
};

POOLGRAD_INLINE Factor upright(ConstRows rows) { return {rows.data, rows.pitch, 1}; }
POOLGRAD_INLINE Factor turned(ConstRows rows) { return {rows.data, 1, rows.pitch}; }

// One panel of c becomes a times b, or has that added. `depth` is at least 1.
void multiply(Factor a, ConstRows b, int64_t rows, int64_t depth, Rows c, bool adds);

// Writes factor * from, and then zeros up to `padded` columns.
void copy_row(const float* from, int64_t columns, float factor, float* to, int64_t padded);

// Writes factor * from[row][column] to to[column][row]. `to` takes `padded` rows of `from`, of which those
// beyond `rows` hold `filler`.
void transpose(ConstRows from, int64_t rows, int64_t columns, float factor, Rows to, int64_t padded,
               float filler = 0);

}  // namespace poolgrad::attention::POOLGRAD_ISA
