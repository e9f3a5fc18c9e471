// One pooling computation with all its sizes known and checked.
//
// This header is also compiled with AVX flags, so it defines no functions: the linker could pick such a
// copy for baseline callers too.
#pragma once

#include <cstddef>
#include <cstdint>

namespace poolgrad {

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

enum class ElementType { Float32, Float64, Float16, BFloat16 };

constexpr int kMaxAxes = 3;

// The byte that marks a window with no winner, and so also the most taps that Positions can number.
constexpr int kNoPosition = 255;

// One spatial axis, with automatic padding and ceil_mode resolved. Window i has taps on the cells
// i * stride - pad_begin + tap * dilation. The last one may overhang size + pad_end, or stop short of size.
// The adaptive ops use only size and output, and MaxPoolGradFromIndices has no windows at all.
struct Axis {
  int64_t size;    // cells of X
  int64_t output;  // cells of Y
  int64_t kernel;
  int64_t stride;
  int64_t dilation;
  int64_t pad_begin;
  int64_t pad_end;
};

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

// Dense buffers that do not overlap, aligned only to their element. Those that an op lacks are null.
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

// begin <= i < end; never reversed.
struct Range {
  int64_t begin;
  int64_t end;
};

const char* op_name(Op op);
size_t element_size(ElementType type);

// The taps of a window that land on cells of X.
Range real_taps(const Axis& axis, int64_t window);

// An average's divisor along one axis, 0 if there is nothing to count. The ceil_mode overhang never counts.
int64_t tap_count(const Axis& axis, int64_t window, bool include_pad);

// The cells of X under an adaptive window.
Range adaptive_cells(const Axis& axis, int64_t window);

}  // namespace poolgrad
