// Trials of Rearrange and BandedProduct.
#include <algorithm>

#include "trial.h"

namespace poolgrad::test {
namespace {

void draw_rearrangement(Choices& choices, Trial& trial) {
  Shape& x = trial.inputs.shapes[0] = Shape(choices.between(1, 4));
  Integers order, pads(2 * x.size());
  for (int64_t& size : x) {
    size = choices.one_in(2) ? choices.between(1, 3) : choices.between(0, 40);
    order.insert(order.begin() + choices.between(0, rank_of(order)), rank_of(order));
  }
  if (choices.one_in(3)) std::sort(order.begin(), order.end());
  for (int64_t& pad : pads) pad = choices.one_in(5) ? choices.between(-3, 3) : 0;
  trial.set({"perm", order});
  if (choices.one_in(2)) trial.set({"pads", pads});
  sometimes_spoil(choices, trial, x);
  trial.tolerance = 0;
}

void draw_product(Choices& choices, Trial& trial) {
  const int64_t depth = choices.between(0, 12);
  trial.inputs.shapes = {{choices.between(1, 9), depth},
                         {choices.between(1, 3), depth, choices.between(1, 70)}};
  sometimes_spoil(choices, trial, trial.inputs.shapes[1]);
  trial.terms = {0, 1};
  trial.fill = [](const Trial&, Tensors& inputs, Random& random) {
    for (int64_t i = 0; i < inputs[0].size(); ++i) {
      if (random() % 2 == 0) inputs[0].set(i, 0);
    }
  };
}

[[maybe_unused]] const bool kRegistered =
    register_drawer({"Rearrange"}, draw_rearrangement) && register_drawer({"BandedProduct"}, draw_product);

}  // namespace
}  // namespace poolgrad::test
