// Scores, a block at a time.
#pragma once

#include "families/attention/simd/terms.h"
#include "families/dropout/simd/hashes.h"

namespace poolgrad::attention::POOLGRAD_ISA {

// One block of queries, against each block of keys in turn. Both directions get the same bits from it.
class Scores {
 public:
  Scores(const Shared& shared, Place place, ConstRows keys);

  int64_t queries() const { return queries_; }
  int64_t panels() const { return ceil_div(queries_, kPanel); }
  Range keys_seen() const { return problem_.seen_by({place_.time, place_.time + queries_}); }

  // The first of those that no term seems to hide from the first panel, or else the first of all.
  int64_t first_key_shown() const;

  // Moves to the keys from this one on, and returns whether any of them counts. `largest` holds, for each
  // query, a score that it is known to reach.
  bool begin(int64_t first_key, const float* largest);

  // The block's keys that may count for a panel. The panels for which one key counts are neighbours.
  Range live(int64_t panel) const { return live_[panel]; }

  // Works out a panel's live rows.
  void compute(int64_t panel) const;

  // Turns the gradients of a panel's scores into those of its products. Writes those of the bias to
  // `d_bias`, a row for each of the block's queries, unless that has no data.
  void pass_back(int64_t panel, Rows gradients, Rows d_bias) const;

  Rows all() const { return scores_.all(); }

  // The dropout mask of a vector of queries, key after key from the first live one.
  POOLGRAD_INLINED dropout::POOLGRAD_ISA::Hashes hashes(int64_t query) const {
    const int64_t key = first_key_ + live(query / kPanel).begin;
    return {operands_.dropout, (place_.row + query) * problem_.keys + key, problem_.keys, 1};
  }

 private:
  Floats highest(int64_t panel, int64_t key, float product) const;
  bool trim(int64_t panel, Range& keys, float least, float product) const;
  float largest_product(int64_t keys);
  void cap(Rows scores, Range keys) const;
  void add_terms(int64_t panel) const;
  void hide_beyond_window(int64_t panel) const;

  const Problem& problem_;
  const Operands& operands_;
  Place place_;
  ConstRows keys_;
  int64_t queries_, first_key_ = 0;
  float query_size_ = -1;  // bounds the sum of a scaled query's magnitudes, once it is needed
  Range live_[kPanels] = {};
  PanelTerm biases_[kPanels] = {}, masks_[kPanels] = {};
  Matrix scaled_queries_, scores_;
  WidthProduct product_;
  Matrix slopes_;  // of the soft cap, for the last panel
  Matrix spare_;   // a panel, for a mask that overwrites the bias
};

}  // namespace poolgrad::attention::POOLGRAD_ISA
