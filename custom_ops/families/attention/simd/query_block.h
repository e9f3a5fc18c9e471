// The gradients that come from one block of queries.
#pragma once

#include "families/attention/simd/terms.h"

namespace poolgrad::attention::POOLGRAD_ISA {

// A row of sums holds a key's dK and then its dV, each padded to whole panels.
struct SumWidths {
  explicit SumWidths(const Problem& problem)
      : key(round_up(problem.key_width, kPanel)), value(round_up(problem.value_width, kPanel)) {}

  int64_t both() const { return key + value; }
  int64_t pitch() const { return both() + 16; }

  int64_t key, value;
};

// Rows of sums, of which only those in `used` hold numbers. A block extends that range as it needs.
struct Sums {
  Rows rows;
  Range used;
};

// Writes the block's dQ, and its scores' gradients unless `d_scores` has no data. Adds its dK and dV to the
// sums, in one addition for each.
void pass_back(const Shared& shared, Place place, ConstRows keys, ConstRows values, Sums& sums,
               Rows d_scores);

}  // namespace poolgrad::attention::POOLGRAD_ISA
