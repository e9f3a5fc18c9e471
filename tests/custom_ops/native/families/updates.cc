// Trials of the optimizers' updates, whose kernels must all give the same values.
#include <cmath>

#include "trial.h"

namespace poolgrad::test {
namespace {

void draw_update(Choices& choices, Trial& trial) {
  Shape w(choices.between(0, 3));
  for (int64_t& size : w) size = choices.between(1, 24);
  sometimes_spoil(choices, trial, w);
  const bool is_adamw = trial.is("AdamWUpdate");
  for (int i = 0; i < (is_adamw ? 4 : 3); ++i) trial.inputs.shapes[i] = w;
  if (!is_adamw && choices.one_in(2)) trial.inputs.shapes[2] = absent();
  trial.tolerance = 0;
  trial.fill = [](const Trial&, Tensors& inputs, Random&) {
    for (size_t input = 3; input < inputs.size(); ++input) {
      for (int64_t i = 0; i < inputs[input].size(); ++i) inputs[input].set(i, std::abs(inputs[input].get(i)));
    }
  };
}

[[maybe_unused]] const bool kRegistered = register_drawer({"AdamWUpdate", "SgdUpdate"}, draw_update);

}  // namespace
}  // namespace poolgrad::test
