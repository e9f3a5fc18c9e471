// A box pool's gradient with its shapes checked, as the vector builds see it.
#pragma once

#include "core/plan.h"

namespace poolgrad::roi {

struct Sizes {
  ElementType type;
  int64_t batch, channels, height, width;  // X's
  int64_t boxes, bin_rows, bin_columns;    // dY's
  float spatial_scale;
};

// The kernels interleave this many planes, which share each box's geometry.
constexpr int kWideLanes = 8;

// MaxRoiPoolGrad on one row of bins. `dy`, `x` and `sums` are interleaved.
template <class F>
using PassRow = void (*)(const Sizes& sizes, Range rows, const Range* columns, const F* dy, const F* x,
                         F* sums);

// Null unless the sizes suit kWideLanes planes of float32.
Plan* plan_max_roi_pool_grad(const Sizes& sizes, const Tuning& tuning, PassRow<float> pass);

}  // namespace poolgrad::roi
