// Trials of the optimizers' updates, whose kernels must all give the same
// values, and of the norm.
#include <cmath>

#include "trial.h"

namespace poolgrad::test {
namespace {

Shape draw_shape(Choices& choices, Trial& trial) {
  Shape shape(choices.between(0, 3));
  for (int64_t& size : shape) size = choices.between(1, 24);
  sometimes_spoil(choices, trial, shape);
  return shape;
}

void draw_repeats(Choices& choices, Trial& trial) {
  const size_t count = trial.op->inputs.size() + choices.between(0, 3) * trial.op->repeats.inputs;
  trial.inputs.shapes.resize(count);
  trial.inputs.sizes.resize(count);
}

void draw_update(Choices& choices, Trial& trial) {
  draw_repeats(choices, trial);
  Shape w;
  for (size_t i = 0; i < trial.inputs.shapes.size(); ++i) {
    const std::string name = trial.op->input(i).name;
    if (name == "W") w = draw_shape(choices, trial);
    if (name == "W" || name == "dW" || name == "Mean" || name == "Square") trial.inputs.shapes[i] = w;
    if (name == "Velocity") trial.inputs.shapes[i] = choices.one_in(2) ? absent() : w;
  }
  trial.tolerance = 0;
  trial.fill = [](const Trial& drawn, Tensors& inputs, Random& random) {
    for (size_t input = 0; input < inputs.size(); ++input) {
      const std::string name = drawn.op->input(input).name;
      if (name == "is_taken") inputs[input].at<uint8_t>(0) = random() % 4 > 0 ? 1 : 0;
      if (!inputs[input].is_real() || name == "W" || name == "dW" || name == "Mean") continue;
      for (int64_t i = 0; i < inputs[input].size(); ++i) inputs[input].set(i, std::abs(inputs[input].get(i)));
    }
  };
}

void draw_table_update(Choices& choices, Trial& trial) {
  draw_update(choices, trial);
  Shape w = {choices.between(1, 40), choices.between(1, 40)};
  sometimes_spoil(choices, trial, w);
  const int64_t rows = choices.between(0, 12);
  Shapes& shapes = trial.inputs.shapes;
  for (size_t i = 3; i < 4 + trial.op->outputs.size(); ++i)
    shapes[i] = i == 5 && shapes[i] == absent() ? absent() : w;
  shapes[2] = {rows};
  shapes[4] = {rows, w[1]};
  trial.fill = [fill = trial.fill](const Trial& drawn, Tensors& inputs, Random& random) {
    fill(drawn, inputs, random);
    const int64_t count = drawn.inputs.shapes[3][0];
    for (int64_t i = 0, row = 0; i < inputs[2].size(); ++i) {
      row += static_cast<int64_t>(random() % 6);
      inputs[2].at<int64_t>(i) = drawn.stray ? row - 1 : min(row, count - 1);
    }
  };
}

void draw_norm(Choices& choices, Trial& trial) {
  draw_repeats(choices, trial);
  for (Shape& shape : trial.inputs.shapes) shape = choices.one_in(8) ? absent() : draw_shape(choices, trial);
}

[[maybe_unused]] const bool kRegistered =
    register_drawer({"AdamWUpdate", "AdamWUpdates", "SgdUpdate", "SgdUpdates"}, draw_update) &&
    register_drawer({"AdamWTableUpdate", "SgdTableUpdate"}, draw_table_update) &&
    register_drawer({"L2Norm"}, draw_norm);

}  // namespace
}  // namespace poolgrad::test
