// One pooling computation with all its sizes known and checked, and what its kernels have in common.
#pragma once

#include "core/plan.h"

namespace poolgrad::pooling {

enum class Op {
  AveragePoolGrad,
  MaxPoolGrad,
  MaxPoolGradFromIndices,
  MaxPoolWithPositions,
  MaxPoolGradFromPositions,
  AdaptiveAveragePool,
  AdaptiveAveragePoolGrad,
  AdaptiveMaxPool,
};

// The byte that marks a window with no winner, and so also the most taps that Positions can number.
constexpr int kNoPosition = 255;

// The adaptive ops use only an axis's size and output, and MaxPoolGradFromIndices has no windows at all.
struct Problem {
  Op op;
  ElementType type;
  bool channels_last;  // [batch, spatial..., channels] instead of [batch, channels, spatial...]
  int64_t batch;
  int64_t channels;
  int rank;             // spatial axes of the tensors
  Axis axes[kMaxAxes];  // depth, height, width; the first kMaxAxes - rank have one cell and one tap
  int64_t x_plane;      // product of the axes' sizes
  int64_t y_plane;      // product of the axes' outputs

  bool count_include_pad;
  int64_t divisor_override;  // 0: none
  bool column_major;         // storage_order=1: an index counts X's spatial axes with the first fastest
};

// Those that an op lacks are null.
struct Tensors {
  const void* x;
  const void* dy;
  const uint8_t* positions;
  const int64_t* indices;

  void* y;
  void* dx;
  uint8_t* positions_out;
  int64_t* indices_out;  // flat over X as stored
};

bool has_window(Op op);
bool is_gradient(Op op);

// The taps of a window that land on cells of X.
Range real_taps(const Axis& axis, int64_t window);

// An average's divisor along one axis, 0 if there is nothing to count. The ceil_mode overhang never counts.
int64_t tap_count(const Axis& axis, int64_t window, bool include_pad);

// The cells of X under an adaptive window.
Range adaptive_cells(const Axis& axis, int64_t window);

// How a plan's work divides. A unit, such as a plane, writes outputs that no other unit touches.
struct Work {
  int64_t units;
  size_t scratch_bytes;  // for one task; must not grow with the batch
};

// A pooling kernel works on ranges of units, so that one can serve inside another.
class PoolPlan : public Plan {
 public:
  PoolPlan(const Problem& problem, const Tuning& tuning);
  ~PoolPlan() override;

  virtual Work work() const = 0;

  // Computes a range of units, and returns as Plan::run does. `scratch` belongs to this call.
  virtual bool run_units(const Tensors& tensors, Range units, void* scratch) const = 0;

  bool run(const Call& call) const final;

 private:
  const Op op_;
  const int64_t bytes_;
  const Tuning tuning_;
};

}  // namespace poolgrad::pooling
