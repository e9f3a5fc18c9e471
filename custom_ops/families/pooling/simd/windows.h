// Sliding and adaptive windows along one axis, behind one interface.
#pragma once

#include "families/pooling/problem.h"
#include "simd/basics.h"

namespace poolgrad::pooling::POOLGRAD_ISA {

// The cells of X under a window: first, first + dilation, ... They are its taps tap, tap + 1, ...
struct Span {
  int64_t first;
  int64_t count;
  int64_t tap;
};

// An adaptive axis has no padding and a dilation of 1; its kernel and stride are upper bounds.
struct Windows : Axis {
  Windows(const Problem& problem, int axis);

  int64_t extent() const { return (kernel - 1) * dilation + 1; }

  Span cells(int64_t window) const;

  // The windows that reach from before or at `cell` to it or beyond. With dilation some may step over it.
  Range around(int64_t cell) const;

  // Which tap of a window around `cell` lands on it, or -1.
  int64_t tap_on(int64_t cell, int64_t window) const;

  // The most windows that have a tap on one cell.
  int64_t overlap() const;

  // This axis's factor of an average's divisor.
  int64_t divisor(int64_t window) const;

  bool adaptive;

 private:
  bool include_pad_;
  int64_t fixed_divisor_;  // 0: none
};

}  // namespace poolgrad::pooling::POOLGRAD_ISA
