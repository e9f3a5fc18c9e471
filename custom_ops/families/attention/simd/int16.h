// Under mixed precision, the products over the width: K by Q, and V by dY. Their operands are rounded once
// and read many times. The other products would have to round each block of weights, and stay in float32.
#pragma once

#include "families/attention/simd/blocks.h"
#include "gemm/int16.h"

namespace poolgrad::attention::POOLGRAD_ISA {

// K or V, for all groups. It holds nothing where float32 is faster.
class RoundedRows {
 public:
  RoundedRows(const Problem& problem, const float* tensor, const Steps& steps, int64_t width,
              const Call& call, const Tuning& tuning);

  bool is_empty() const { return lines_ == 0; }
  gemm::Quantised of(Place place) const;

 private:
  gemm::Quantised from(int64_t line) const;

  int64_t groups_, in_group_, lines_, pitch_;
  Scratch memory_;
};

// A group's keys or values, to be multiplied by the transposed queries or dY of one block.
class WidthProduct {
 public:
  WidthProduct(ConstRows rows, const RoundedRows& rounded, Place place, const Matrix& columns, int64_t width);

  // Call this once the columns are filled.
  void prepare(int64_t panels) const;

  // Writes a row of `to`, which lies in a block, for each key.
  void multiply_panel(int64_t panel, Range keys, Rows to) const;

 private:
  gemm::Quantised rounded_panel(int64_t panel) const;

  ConstRows rows_, columns_;
  gemm::Quantised rounded_;
  int64_t width_;
  Scratch memory_;
};

}  // namespace poolgrad::attention::POOLGRAD_ISA
