// The optimizers' operators, as the vector builds see them.
#pragma once

#include "core/plan.h"

namespace poolgrad::updates {

struct Problem {
  int64_t count;
  bool has_velocity;
};

// The scalars of each update, which follow its tensors among the inputs.
struct AdamW {
  POOLGRAD_INLINED explicit AdamW(const Call& call)
      : mean_rate(*call.input<float>(4)),
        square_rate(*call.input<float>(5)),
        retained(*call.input<float>(6)),
        step_size(*call.input<float>(7)),
        eps(*call.input<float>(8)) {}

  float mean_rate, square_rate, retained, step_size, eps;
};

struct Sgd {
  POOLGRAD_INLINED explicit Sgd(const Call& call)
      : learning_rate(*call.input<float>(3)),
        momentum(*call.input<float>(4)),
        weight_decay(*call.input<float>(5)) {}

  float learning_rate, momentum, weight_decay;
};

}  // namespace poolgrad::updates
