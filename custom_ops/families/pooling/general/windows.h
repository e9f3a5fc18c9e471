// Walks a plane's windows. Only taps on real cells are visited, so a huge kernel or pad costs nothing.
#pragma once

#include "families/pooling/problem.h"

namespace poolgrad::pooling::general {

// A window along one axis.
struct Span {
  int64_t start;  // the cell under tap 0
  Range taps;     // those on cells of X
  int64_t count;  // what an average divides by
};

struct Window {
  Span spans[kMaxAxes];
};

inline Span span_of(const Problem& problem, bool adaptive, const Axis& axis, int64_t index) {
  if (adaptive) {
    const Range cells = adaptive_cells(axis, index);
    return {cells.begin, {0, cells.end - cells.begin}, cells.end - cells.begin};
  }
  const int64_t start = index * axis.stride - axis.pad_begin;
  const bool inside = start >= 0 && start + (axis.kernel - 1) * axis.dilation < axis.size;
  if (inside) return {start, {0, axis.kernel}, axis.kernel};
  return {start, real_taps(axis, index), tap_count(axis, index, problem.count_include_pad)};
}

// Calls visit(cell of Y, window) in row-major order.
template <class Visit>
void for_each_window(const Problem& problem, Visit visit) {
  const Axis* axes = problem.axes;
  const bool adaptive = !has_window(problem.op);
  Window window;
  int64_t cell = 0;
  for (int64_t d = 0; d < axes[0].output; ++d) {
    window.spans[0] = span_of(problem, adaptive, axes[0], d);
    for (int64_t h = 0; h < axes[1].output; ++h) {
      window.spans[1] = span_of(problem, adaptive, axes[1], h);
      for (int64_t w = 0; w < axes[2].output; ++w) {
        window.spans[2] = span_of(problem, adaptive, axes[2], w);
        visit(cell++, window);
      }
    }
  }
}

// Calls visit(cell of X, position) in row-major order. The position is the tap's number, modulo 256.
template <class Visit>
void for_each_tap(const Problem& problem, const Window& window, Visit visit) {
  const Axis* axes = problem.axes;
  const Span* spans = window.spans;
  for (int64_t d = spans[0].taps.begin; d < spans[0].taps.end; ++d) {
    const int64_t slice = spans[0].start + d * axes[0].dilation;
    for (int64_t h = spans[1].taps.begin; h < spans[1].taps.end; ++h) {
      const int64_t row = (slice * axes[1].size + (spans[1].start + h * axes[1].dilation)) * axes[2].size;
      const int64_t row_position = static_cast<uint8_t>(d * axes[1].kernel + h) * axes[2].kernel;
      for (int64_t w = spans[2].taps.begin; w < spans[2].taps.end; ++w) {
        visit(row + (spans[2].start + w * axes[2].dilation), static_cast<uint8_t>(row_position + w));
      }
    }
  }
}

}  // namespace poolgrad::pooling::general
