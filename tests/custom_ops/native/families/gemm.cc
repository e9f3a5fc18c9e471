// Trials of TypedProduct, which ../gemm/ defines.
#include <algorithm>

#include "trial.h"

namespace poolgrad::test {
namespace {

void fill(const Trial& trial, Tensors& inputs, Random& random) {
  Tensor &a = inputs[0], &b = inputs[1];
  for (int64_t i = 0; i < b.size() && !b.is_real(); ++i) b.set(i, static_cast<int>(random() % 255) - 127);
  // The NaN with every bit set, which a careless rounding turns into zero.
  if (trial.values == Values::NonFinite && a.size() > 0)
    std::fill_n(&a.at<uint8_t>(0), element_size(a.type()), 0xff);
}

void draw_product(Choices& choices, Trial& trial) {
  const int64_t rows = choices.between(1, 30), depth = choices.between(0, 70),
                columns = choices.between(1, 150);
  const bool a_transposed = choices.one_in(2), b_transposed = choices.one_in(2);
  trial.set({"a_transposed", a_transposed ? 1 : 0});
  trial.set({"b_transposed", b_transposed ? 1 : 0});
  trial.inputs.shapes = {a_transposed ? Shape{depth, rows} : Shape{rows, depth},
                         b_transposed ? Shape{columns, depth} : Shape{depth, columns},
                         choices.one_in(2) ? Shape{rows, columns} : absent()};
  trial.cost = static_cast<double>(rows * depth * columns);
  trial.terms = {0, 1, 2};
  trial.fill = fill;
}

[[maybe_unused]] const bool kRegistered = register_drawer({"TypedProduct"}, draw_product);

}  // namespace
}  // namespace poolgrad::test
