// The optimizers' operators, as the vector builds see them.
#pragma once

#include "core/plan.h"

namespace poolgrad::updates {

struct Problem;  // in sharing.h

// One weight's inputs and outputs, in the order of the operator that updates a single weight. A null
// dW stands for zeros.
struct Weight {
  const float* const* inputs;
  float* const* outputs;
  float factor;  // on the gradient
  bool has_moments;
};

// The scalars of each update, which follow its tensors among the inputs.
struct AdamW {
  POOLGRAD_INLINED explicit AdamW(const Weight& weight)
      : mean_rate(*weight.inputs[4]),
        square_rate(*weight.inputs[5]),
        retained(*weight.inputs[6]),
        step_size(*weight.inputs[7]),
        eps(*weight.inputs[8]) {}

  float mean_rate, square_rate, retained, step_size, eps;
};

struct Sgd {
  POOLGRAD_INLINED explicit Sgd(const Weight& weight)
      : learning_rate(*weight.inputs[3]), momentum(*weight.inputs[4]), weight_decay(*weight.inputs[5]) {}

  float learning_rate, momentum, weight_decay;
};

using Step = void (*)(const Weight&, Range items);
using SumOfSquares = double (*)(const float*, Range items);

// These share all of a node's tensors among one set of tasks.
Plan* plan_update(const Problem& problem, const Tuning& tuning, Step step);
Plan* plan_norm(const Problem& problem, const Tuning& tuning, SumOfSquares sum_of_squares);

}  // namespace poolgrad::updates
