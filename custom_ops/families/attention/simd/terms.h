// The bias and the mask. Each is summed up once for all the heads that share it, so that a block need not
// read it where it is zero, or to learn that it hides the keys.
#pragma once

#include "families/attention/simd/int16.h"

namespace poolgrad::attention::POOLGRAD_ISA {

// A term as one panel of queries sees it. All pointers are at the first key, or null for an absent term.
struct PanelTerm {
  PanelTerm from(int64_t key) const {
    return tops ? PanelTerm{cells.from(0, key * key_step), queries, key_step, tops + key, sizes + key}
                : *this;
  }

  bool is_zero(Range keys) const;  // false if in doubt

  // For a vector of keys.
  POOLGRAD_INLINED Floats top(int64_t key) const { return tops ? load(tops + key) : Floats{}; }

  // These change some rows of the panel.
  void add_to(Rows panel, Range keys) const;
  void overwrite(Rows panel, Range keys) const;  // where the term is not 0
  void clear(Rows panel, Range keys) const;      // likewise

  ConstRows cells;
  int64_t queries, key_step;
  // The largest value and magnitude that the panel has for each key, with inf for NaN. A vector may be read
  // from any key on.
  const float *tops, *sizes;
};

class Outline {
 public:
  Outline(const Problem& problem, const Term& term, const float* cells, const Call& call,
          const Tuning& tuning);

  // For the panel that begins at this place.
  PanelTerm at(Place place) const;

 private:
  void sum_up(int64_t row) const;

  const Term& term_;
  const float* cells_;
  int64_t queries_, keys_, heads_, panels_, count_;
  Matrix rows_;  // each has a panel's tops, and then its sizes
};

// What all tasks of a run read.
struct Shared {
  Shared(const Problem& problem, const Call& call, const Tuning& tuning)
      : problem(problem),
        call(call),
        operands(problem, call),
        bias(problem, problem.bias, operands.bias, call, tuning),
        mask(problem, problem.mask, operands.mask, call, tuning),
        keys(problem, operands.k, problem.k, problem.key_width, call, tuning),
        values(problem, problem.first == 0 ? nullptr : operands.v, problem.v, problem.value_width, call,
               tuning) {}

  const Problem& problem;
  const Call& call;
  Operands operands;
  Outline bias, mask;
  RoundedRows keys, values;  // only the gradient multiplies V over its width
};

}  // namespace poolgrad::attention::POOLGRAD_ISA
