// A pass seen as a product: each cell of the result sums, over its taps, a row of the source times a matrix
// of weights. For dX the source is dY and the taps are reversed. dW is that of the forward pass's product.
#pragma once

#include <vector>

#include "families/convolution/routines.h"

namespace poolgrad::convolution {

constexpr int64_t kFloatBytes = sizeof(float);

struct Flow : Problem {
  explicit Flow(const Problem& problem);

  int64_t source_size(int axis) const { return reversed ? axes[axis].output : axes[axis].size; }
  int64_t result_size(int axis) const { return reversed ? axes[axis].size : axes[axis].output; }

  int64_t weights() const { return groups * out * in * taps; }

  // In multiplications that take as long.
  double cost_of_writing() const { return 16 * static_cast<double>(result_cells * groups * columns); }

  // The Addend input from `channel` on, for results whose rows begin at `at`.
  Rows<const float> addend_of(const Call& call, int64_t channel, const int64_t* at) const;

  bool reversed;
  int64_t taps, result_cells;
  int64_t depth, columns;               // channels of one group, in the source and in the result
  int64_t depth_stride, column_stride;  // in W
};

// Part `index` of `count` nearly equal parts of `total`, which begin at multiples of `granule`.
Range portion(int64_t total, int64_t index, int64_t count, int64_t granule = 1);

// The size, a multiple of `granule`, of the fewest nearly equal blocks of about `most` that cover `total`.
int64_t block_size(int64_t total, int64_t most, int64_t granule = 1);

// How many tasks should share so many multiplications. Depends on the threads, so it must not cut a sum.
int64_t tasks_for(double products, const Tuning& tuning);

// Whether there are the tasks `wanted`, and they leave no core idle for long at the end.
bool is_enough(int64_t tasks, int64_t wanted, const Tuning& tuning);

// A distance between rows of `count` floats that spreads them over a cache's sets.
int64_t spread_pitch(int64_t count);

template <class E>
List<E> list_of(const std::vector<E>& items) {
  return {items.data(), static_cast<int64_t>(items.size())};
}

// `sums` as the addend of their own next terms, unless those are the first.
inline Rows<const float> sums_so_far(Rows<float> sums, bool is_first) {
  return is_first ? Rows<const float>{} : Rows<const float>{sums.data, sums.at};
}

// 0, step, 2 * step, ...
std::vector<int64_t> multiples(int64_t count, int64_t step);

}  // namespace poolgrad::convolution
