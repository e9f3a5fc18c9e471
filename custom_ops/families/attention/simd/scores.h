// Scores, a block at a time. A block has a row for each key and a column for each query, so that a softmax
// never looks across lanes, and K and V need no transposing.
#pragma once

#include "families/attention/problem.h"
#include "families/dropout/simd/hashes.h"
#include "gemm/simd/packing.h"
#include "gemm/simd/strided.h"
#include "simd/functions.h"

namespace poolgrad::attention::POOLGRAD_ISA {

using namespace gemm::POOLGRAD_ISA;
using Rows = gemm::View<float>;
using ConstRows = gemm::View<const float>;

constexpr int64_t kQueryBlock = 64, kKeyBlock = 96;
constexpr int64_t kPanels = kQueryBlock / kPanel;
constexpr float kNoScore = -__builtin_inff();

// Rows in scratch.
class Matrix {
 public:
  Matrix(int64_t rows, int64_t pitch)
      : scratch_(rows * pitch * kSize<float>), bytes_(rows * pitch * kSize<float>), pitch_(pitch) {}

  // With a column for each of a block's queries. The spare ones spread a panel over the cache's sets.
  explicit Matrix(int64_t rows) : Matrix(rows, kQueryBlock + 16) {}

  Rows from(int64_t row, int64_t column) const {
    return Rows{scratch_.as<float>(), pitch_}.from(row, column);
  }
  Rows all() const { return from(0, 0); }
  float* operator[](int64_t row) const { return all()[row]; }
  void clear() const { std::memset(scratch_.as<float>(), 0, bytes_); }

 private:
  Scratch scratch_;
  int64_t bytes_, pitch_;
};

// One group's keys or values. Rows that lie apart are copied together, or they would crowd a few cache sets.
class GroupRows {
 public:
  GroupRows(const float* tensor, const Steps& steps, Place at, int64_t keys, int64_t width);

  ConstRows from(int64_t key) const { return rows_.from(key, 0); }

 private:
  Matrix copy_;
  ConstRows rows_;
};

// A group's blocks of queries are dealt in turn to its parts, which evens out a causal mask.
struct Parts {
  // Makes about `wanted` parts in all, if there are fewer groups and enough work.
  Parts(const Problem& problem, int64_t wanted, const Tuning& tuning);

  // Calls visit(place) for the first query of each block of a part, which is flat in [batch, groups, parts].
  template <class Visit>
  void for_each_block(const Problem& problem, int64_t part, const Visit& visit) const {
    for (int64_t block = part % in_group; block < blocks_in_group; block += in_group) {
      visit(place_in_group(problem, part / in_group, block / blocks_in_head,
                           block % blocks_in_head * kQueryBlock));
    }
  }

  int64_t blocks_in_head, blocks_in_group, in_group;
  Split split;
};

// One block of queries, against each block of keys in turn. Both directions get the same bits from it.
class Scores {
 public:
  Scores(const Problem& problem, const Operands& operands, Place place);

  int64_t queries() const { return queries_; }
  int64_t panels() const { return ceil_div(queries_, kPanel); }
  int64_t keys_seen() const {
    return problem_.causal ? min(problem_.keys, place_.time + queries_) : problem_.keys;
  }

  // Moves to a block of keys. `largest` holds, for each query, a score that it is known to reach.
  void begin(int64_t first_key, const float* largest);

  // How many of the block's keys may count for a panel. It never falls from one panel to the next.
  int64_t live(int64_t panel) const { return live_[panel]; }

  // Works out a panel's live rows, given the block's keys.
  Rows compute(int64_t panel, ConstRows keys) const;

  // Zeroes a panel's gradients where the bias took the score's place.
  void clear_overwritten(int64_t panel, Rows gradients) const;

  Rows all() const { return scores_.all(); }

  // The dropout mask of a vector of queries, key after key.
  POOLGRAD_INLINED dropout::POOLGRAD_ISA::Hashes hashes(int64_t query) const {
    return {operands_.mask, (place_.row + query) * problem_.keys + first_key_, problem_.keys, 1};
  }

 private:
  Rows biases() const { return problem_.overwrites ? fills_.all() : scores_.all(); }
  void load_bias(int64_t keys) const;
  bool is_ruled_out(int64_t key, int64_t panel, const float* largest) const;

  const Problem& problem_;
  const Operands& operands_;
  Place place_;
  int64_t queries_, first_key_ = 0, live_[kPanels] = {};
  Matrix scaled_queries_, scores_;
  Matrix fills_;  // a bias that overwrites; one that is added starts out in `scores_`
};

}  // namespace poolgrad::attention::POOLGRAD_ISA
