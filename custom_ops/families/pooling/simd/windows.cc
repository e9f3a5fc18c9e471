#include "families/pooling/simd/windows.h"

namespace poolgrad::pooling::POOLGRAD_ISA {

Windows::Windows(const Problem& problem, int axis)
    : Axis(problem.axes[axis]),
      adaptive(problem.op == Op::AdaptiveAveragePool || problem.op == Op::AdaptiveAveragePoolGrad ||
               problem.op == Op::AdaptiveMaxPool),
      include_pad_(problem.count_include_pad),
      fixed_divisor_(axis == kWidth ? problem.divisor_override : problem.divisor_override != 0) {
  if (!adaptive) return;
  stride = ceil_div(size, output);
  kernel = size % output == 0 ? stride : min(size, stride + 1);
  dilation = 1;
  pad_begin = pad_end = 0;
}

Span Windows::cells(int64_t window) const {
  if (adaptive) {
    const Range range = adaptive_cells(*this, window);
    return {range.begin, length(range), 0};
  }
  const Range taps = real_taps(*this, window);
  return {window * stride - pad_begin + taps.begin * dilation, length(taps), taps.begin};
}

Range Windows::around(int64_t cell) const {
  if (adaptive) return {cell * output / size, ceil_div((cell + 1) * output, size)};
  const int64_t end = min(output, (cell + pad_begin) / stride + 1);
  return {min(end, ceil_div(max(0, cell + pad_begin - extent() + 1), stride)), end};
}

int64_t Windows::tap_on(int64_t cell, int64_t window) const {
  if (adaptive) return cell - adaptive_cells(*this, window).begin;
  const int64_t distance = cell + pad_begin - window * stride;
  return distance % dilation == 0 ? distance / dilation : -1;
}

int64_t Windows::overlap() const {
  if (!adaptive) return min(output, min(kernel, ceil_div(extent(), stride)));
  int64_t most = 1;
  for (int64_t cell = 0; cell < size; ++cell) most = max(most, length(around(cell)));
  return most;
}

int64_t Windows::divisor(int64_t window) const {
  if (adaptive) return length(adaptive_cells(*this, window));
  return fixed_divisor_ != 0 ? fixed_divisor_ : tap_count(*this, window, include_pad_);
}

}  // namespace poolgrad::pooling::POOLGRAD_ISA
