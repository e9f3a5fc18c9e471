// Trials of Rotation, GatheredProduct and its gradient.
#include "trial.h"

namespace poolgrad::test {
namespace {

void draw_rotation(Choices& choices, Trial& trial) {
  Shape x = {choices.between(0, 3), choices.between(1, 5), choices.between(1, 5), 2 * choices.between(1, 36)};
  sometimes_spoil(choices, trial, x);
  Shape table = x;
  for (int axis = 0; axis < 3; ++axis) table[axis] = choices.one_in(2) ? 1 : x[axis];
  trial.inputs.shapes = {x, table, table};
  trial.tolerance = 0;
}

// The indices lie along a band, or anywhere.
void fill_indices(const Trial& trial, Tensors& inputs, Random& random) {
  Tensor& indices = inputs[2];
  const int64_t rows = inputs[1].shape()[1], columns = indices.shape()[1];
  const bool is_band = random() % 2 == 0;
  for (int64_t i = 0; i < indices.size(); ++i) {
    indices.at<int64_t>(i) = is_band ? max(0, min(rows - 1, rows / 2 + i % columns - i / columns))
                                     : static_cast<int64_t>(random()) % max(1, 2 * rows) - rows;
  }
  const int64_t strays[] = {-rows - 1, rows, INT64_MIN, INT64_MAX};
  if (trial.stray && indices.size() > 0)
    indices.at<int64_t>(static_cast<int64_t>(random()) % indices.size()) = strays[random() % 4];
}

void draw_gathered_product(Choices& choices, Trial& trial) {
  trial.set({"transposed", choices.one_in(2) ? 1 : 0});
  Shape sizes = {choices.between(1, 3), choices.between(0, 80), choices.between(0, 40),
                 choices.between(1, 120), choices.between(1, 36)};
  sometimes_spoil(choices, trial, sizes);
  trial.set({"scale", choices.one_in(2) ? 1.0F : 0.3F});
  const int64_t count = sizes[0], rows = sizes[1], columns = sizes[2], width = sizes[4];
  trial.inputs.shapes = {{count, rows, width}, {count, sizes[3], width}, {rows, columns}};
  trial.terms = {0, 1};
  if (trial.is("GatheredProductGrad")) {
    const bool transposed = trial.attributes.flag("transposed");
    trial.inputs.shapes.push_back({count, transposed ? columns : rows, transposed ? rows : columns});
    trial.terms.push_back(3);
  }
  trial.cost = static_cast<double>(checked_count("the products", {count, rows, columns, width}));
  // Whether a NaN in a row that is not picked reaches a gradient depends on the band.
  if (trial.values == Values::NonFinite) trial.values = Values::Spread;
  trial.fill = fill_indices;
}

[[maybe_unused]] const bool kRegistered =
    register_drawer({"Rotation"}, draw_rotation) &&
    register_drawer({"GatheredProduct", "GatheredProductGrad"}, draw_gathered_product);

}  // namespace
}  // namespace poolgrad::test
