// An attention with its shapes checked, and where one head lies in its tensors.
//
// A score is made in this order: the scaled product, the soft cap, the bias, the mask, the window.
#pragma once

#include "families/dropout/mask.h"

namespace poolgrad::attention {

// Elements from one batch entry, head and time to the next.
struct Steps {
  POOLGRAD_INLINED int64_t at(int64_t entry, int64_t which, int64_t when) const {
    return entry * batch + which * head + when * time;
  }

  int64_t batch, head, time;
};

// Queries of one head, from `time` on.
struct Place {
  int64_t entry, head, group, time;
  int64_t row;  // flat in [batch, heads, queries]
};

// The bias or the mask. Its steps are 0 along an axis that is broadcast.
struct Term {
  POOLGRAD_INLINED int64_t at(Place place) const { return steps.at(place.entry, place.head, place.time); }

  Steps steps;
  int64_t key_step;
  int64_t count;  // of its elements; 0 if it is absent
};

struct Problem {
  // The keys that the window shows to any of these queries.
  POOLGRAD_INLINED Range seen_by(Range times) const {
    const int64_t end = min(keys, times.end + ahead);
    return {min(end, max(0, times.begin - behind)), end};
  }

  int64_t batch, heads, groups, queries, keys;
  int64_t key_width, value_width;
  Steps q, k, v, y;  // and of their gradients
  Term bias, mask;
  int64_t behind, ahead;  // how far a query sees
  float scale, ratio;
  float softcap;         // 0 for none
  bool overwrites;       // a mask other than 0 takes its score's place
  bool overwrites_bias;  // or the place of the bias alone
  bool plain_softmax;    // a query that sees no key gives NaN, and not zeros
  bool trains_bias, is_mixed;
  int first, results;  // the places of Q, and for the gradient of Y, among the inputs
};

// The inputs that both directions have.
struct Operands {
  Operands(const Problem& problem, const Call& call);

  const float *q, *k, *v;
  const float *bias, *mask;  // may be null
  dropout::Mask dropout;
};

// A group is a batch entry's keys and values for some of its heads. `unit` is flat in [batch, groups].
Place place_in_group(const Problem& problem, int64_t unit, int64_t head_in_group, int64_t time);

Plan* general_forward(const Problem& problem, const Tuning& tuning);
Plan* general_backward(const Problem& problem, const Tuning& tuning);

}  // namespace poolgrad::attention
