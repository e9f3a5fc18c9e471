// The operators that tell attention where its tokens are, as the vector builds see them.
#pragma once

#include "core/plan.h"

namespace poolgrad::positions {

// X is rows in three axes. The tables' steps are 0 along an axis that is broadcast.
struct Rotation {
  int64_t sizes[3], steps[3];
  int64_t half;  // of a row
};

// Y may be X.
using RotateRow = void (*)(int64_t half, const float* x, const float* cos, const float* sin, float* y);
Plan* plan_rotation(const Rotation& problem, const Tuning& tuning, RotateRow rotate);

// Each of `count` matrices of X has a table of its own, and all share the indices.
struct Gathering {
  // Where the product of a row of X and a column of the indices lies in a matrix of Y.
  POOLGRAD_INLINED int64_t cell(int64_t row, int64_t column) const {
    return transposed ? column * rows + row : row * columns + column;
  }

  int64_t count, rows, columns;
  int64_t table_rows, width;
  float scale;
  bool transposed;
};

}  // namespace poolgrad::positions
