// The blocks in which the vector kernels work. A block has a row for each key and a column for each query, so
// that a softmax never looks across lanes, and K and V need no transposing.
#pragma once

#include "families/attention/problem.h"
#include "gemm/simd/packing.h"
#include "gemm/simd/strided.h"
#include "simd/functions.h"

namespace poolgrad::attention::POOLGRAD_ISA {

using namespace gemm::POOLGRAD_ISA;
using Rows = gemm::View<float>;
using ConstRows = gemm::View<const float>;

constexpr int64_t kQueryBlock = 64, kKeyBlock = 96;
constexpr int64_t kPanels = kQueryBlock / kPanel;
// The spare columns spread a panel over the cache's sets.
constexpr int64_t kBlockPitch = kQueryBlock + 16;
constexpr float kNoScore = -__builtin_inff();

// As many bytes as an elementwise kernel would move in the same time.
POOLGRAD_INLINE int64_t work_of(const Problem& problem) {
  return 32 * problem.batch * problem.heads * problem.queries * problem.keys;
}

POOLGRAD_INLINE int64_t blocks_in_group(const Problem& problem) {
  return ceil_div(problem.queries, kQueryBlock) * (problem.heads / problem.groups);
}

// A group's blocks of queries go by time, and then by head.
POOLGRAD_INLINE Place place_of_block(const Problem& problem, int64_t unit, int64_t block) {
  const int64_t heads = problem.heads / problem.groups;
  return place_in_group(problem, unit, block % heads, block / heads * kQueryBlock);
}

// Rows in scratch.
class Matrix {
 public:
  Matrix(int64_t rows, int64_t pitch)
      : scratch_(rows * pitch * kSize<float>), bytes_(rows * pitch * kSize<float>), pitch_(pitch) {}

  // With a column for each of a block's queries.
  explicit Matrix(int64_t rows) : Matrix(rows, kBlockPitch) {}

  Rows from(int64_t row, int64_t column) const {
    return Rows{scratch_.as<float>(), pitch_}.from(row, column);
  }
  Rows all() const { return from(0, 0); }
  float* operator[](int64_t row) const { return all()[row]; }
  void clear() const {
    if (bytes_ > 0) std::memset(scratch_.as<float>(), 0, bytes_);
  }

 private:
  Scratch scratch_;
  int64_t bytes_, pitch_;
};

// One group's keys or values. Rows that lie apart are copied together, or they would crowd a few cache sets.
class GroupRows {
 public:
  GroupRows(const float* tensor, const Steps& steps, Place at, int64_t keys, int64_t width)
      : copy_(steps.time == width ? 0 : keys, width),
        rows_{tensor + steps.at(at.entry, at.group, 0), steps.time} {
    if (steps.time == width) return;
    for (int64_t key = 0; key < keys; ++key) copy_row(rows_[key], width, 1, copy_[key], width);
    rows_ = copy_.all();
  }

  ConstRows all() const { return rows_; }

 private:
  Matrix copy_;
  ConstRows rows_;
};

}  // namespace poolgrad::attention::POOLGRAD_ISA
