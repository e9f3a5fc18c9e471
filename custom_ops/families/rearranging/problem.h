// The operators that move items between layers, as the vector builds see them: Rearrange and BandedProduct.
#pragma once

#include "core/plan.h"

namespace poolgrad::rearranging {

constexpr int kMostAxes = 8;

// An axis of Y. The cells that are not `filled` from X are zero.
struct Course {
  int64_t size;
  Range filled;
  int64_t x_stride, y_stride;
};

// Y is a stack of planes. The last course runs along Y's memory, and it or the one before along X's.
struct Rearrangement {
  Course courses[kMostAxes + 2];
  int depth;
  int64_t first;  // the offset in X of the first filled cell
};

// to[row * to_pitch + column] = from[row * row_stride + column * column_stride]
struct Block {
  int64_t rows, columns, row_stride, column_stride, to_pitch;
};

using CopyBlock = void (*)(const Block& block, const float* from, float* to);
Plan* plan_rearrangement(const Rearrangement& problem, const Tuning& tuning, CopyBlock copy);

// W is [rows, depth], X [batch, depth, columns] and Y [batch, rows, columns].
struct Product {
  int64_t batch, rows, depth, columns;
};

// to = the sum over i < count of weights[i] times row i of `from`
using MixRows = void (*)(const float* weights, int64_t count, const float* from, int64_t columns, float* to);
Plan* plan_product(const Product& problem, const Tuning& tuning, MixRows mix);

}  // namespace poolgrad::rearranging
