// The operators at a vocabulary's two ends, as the vector builds see them: the losses and EmbeddingGrad.
#pragma once

#include "core/plan.h"

namespace poolgrad::tokens {

struct Classes {
  int64_t rows, classes;
};

// A row's softmax is exp(logit - largest) / sum.
struct Softmax {
  double largest, sum;
};

// Writes each row's share times its softmax to `to`, which may be `logits`. It may skip a row without a
// share.
using WriteSoftmax = void (*)(Classes some, const float* logits, const float* shares, float* to,
                              Softmax* found);
void write_softmax(Classes some, const float* logits, const float* shares, float* to, Softmax* found);
Plan* plan_cross_entropy(const Classes& problem, const Tuning& tuning, WriteSoftmax write);

struct Head;
Plan* plan_head(const Head& head, const Tuning& tuning, WriteSoftmax write);

struct Lookups {
  int64_t count, rows, width;  // indices, and the table's sizes
  bool is_sparse = false;
};

// The lookups of the table's row r are order[starts[r]] up to order[starts[r + 1]], in their first order.
struct SortedLookups {
  const int64_t *starts, *order;
  int64_t width;
  bool leaves_cache;  // dX is that large
};

using SumRows = void (*)(const SortedLookups& lookups, Range rows, const float* dy, float* dx);
Plan* plan_embedding_grad(const Lookups& problem, const Tuning& tuning, SumRows sum);

}  // namespace poolgrad::tokens
