// A normalization with its shapes checked, and what all of its kernels share.
#pragma once

#include "core/half.h"
#include "families/activation/problem.h"

namespace poolgrad::normalization {

// Kept is X less its mean as bfloat16, which the backward pass may read in place of both. Before a function
// with kinks it is marked: rounded to the neighbour whose last bit is set where the function cuts.
enum class Kept { None, Written, Read };

// Stands for 0 in a marked Kept. The odd neighbour of 0 is subnormal, and slow to compute with.
constexpr float kNearZero = 0x1p-100F;

// X is [images, cells, channels], and has statistics for each image and group of channels. So BatchNorm is
// one image with a group for each channel, and LayerNorm has images of one cell and one group.
struct Problem {
  int64_t images, cells, channels, groups;
  double share;  // of one element in its statistics
  bool centred;  // else the mean is 0
  bool frozen;   // the statistics are constants
  float epsilon;
  activation::Function function;
  bool has_scale, has_bias, has_addend, has_y, with_sum;
  Kept kept;
  bool marks;
};

// The tensors of a run. Those that are absent are null.
struct Forward {
  Forward(const Problem& problem, const Call& call);

  const float *x, *scale, *bias, *addend;
  const float *mean, *inverse;  // the given ones, or else the outputs
  float *y, *mean_out, *inverse_out, *variance_out;
  const BFloat16* kept;
  BFloat16* kept_out;
};

struct Backward {
  Backward(const Problem& problem, const Call& call);

  const float *dy, *x, *scale, *bias, *y, *mean, *inverse, *addend;
  float *dx, *d_scale, *d_bias, *d_sum;
  const BFloat16* kept;
};

// Of some elements' distances from an origin. The nearer that is to their mean, the less the variance loses.
struct Moments {
  double origin, sum, sum_of_squares;
};

// Writes one group's statistics. All three are NaN if the mean is not finite, and no elements count as zeros.
void write_statistics(const Problem& problem, const Forward& tensors, int64_t index, const Moments& moments);

// What a group's statistics add to dX: offset + slope * (x - mean).
struct Correction {
  float offset, slope;
};

// From the group's sums of g and of g * (x - mean), where g is the gradient of the normalised value.
Correction correction_of(const Problem& problem, double inverse, double sum, double moment);

Plan* general_forward(const Problem& problem, const Tuning& tuning);
Plan* general_backward(const Problem& problem, const Tuning& tuning);

}  // namespace poolgrad::normalization
