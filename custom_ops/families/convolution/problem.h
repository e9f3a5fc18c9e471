// One pass of a convolution, with its sizes checked. A matrix product is a convolution with one tap.
#pragma once

#include "families/convolution/levels.h"

namespace poolgrad::convolution {

enum class Pass { Forward, InputGrad, WeightGrad };
enum class Addend { None, Bias, Full };
enum class Int16 { Never, WhereFaster, Always };

// X is [batch, sizes, groups * in], and Y is [batch, outputs, groups * out]. The weight of an output channel,
// an input channel of its group and a tap is at output * out_stride + input * in_stride + tap.
struct Problem {
  Pass pass;
  int64_t batch, groups, in, out;
  Axis axes[kMaxAxes];  // the tensors' own are last
  int64_t out_stride, in_stride;
  bool transposed;  // whether a matrix product's W has a row for each output
  Addend addend;
  bool with_bias;
  ElementType x_type;  // only dW may have an X in bfloat16
  Levels levels;       // of a QuantizedProduct's W
  bool allows_winograd;
  Int16 int16;
  int64_t most_lanes;  // of the widest build that may run
};

}  // namespace poolgrad::convolution
