// An attention with its shapes checked, and where one head lies in its tensors.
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

struct Problem {
  int64_t batch, heads, groups, queries, keys;
  int64_t key_width, value_width;
  Steps q, k, v, y;  // and of their gradients
  Steps bias;        // 0 along an axis that is broadcast
  int64_t bias_key_step;
  float scale, ratio;
  bool causal, has_bias;
  bool overwrites;  // a bias other than 0 takes its score's place
};

// The inputs that both directions have. Q is the call's input `first`.
struct Operands {
  Operands(const Problem& problem, const Call& call, int first);

  const float *q, *k, *v, *bias;  // bias may be null
  dropout::Mask mask;
};

// Queries of one head, from `time` on.
struct Place {
  int64_t entry, head, group, time;
  int64_t row;  // flat in [batch, heads, queries]
};

// A group is a batch entry's keys and values for some of its heads. `unit` is flat in [batch, groups].
Place place_in_group(const Problem& problem, int64_t unit, int64_t head_in_group, int64_t time);

Plan* general_forward(const Problem& problem, const Tuning& tuning);
Plan* general_backward(const Problem& problem, const Tuning& tuning);

}  // namespace poolgrad::attention
