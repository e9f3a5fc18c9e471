// MatrixProduct and MatrixProductWeightGrad. The gradient for X is MatrixProduct with `transposed` turned
// over.
#include "families/convolution/kernels.h"

namespace poolgrad::convolution {
namespace {

class MatrixProduct {
 public:
  MatrixProduct(const Attributes& attributes, Pass pass, ElementType x_type = ElementType::Float32)
      : pass_(pass),
        x_type_(x_type),
        transposed_(attributes.flag("transposed")),
        with_bias_(pass == Pass::WeightGrad && attributes.flag("with_bias")),
        arithmetic_(attributes) {}

  Problem check(const Inputs& inputs) const {
    const bool forward = pass_ == Pass::Forward;
    const Shape result = output_shapes(inputs)[0];
    const Shape &x = inputs.shapes[forward ? 0 : 1], &y = forward ? result : inputs.shapes[0];
    const Shape rows(x.begin(), x.end() - 1);
    checked_count("X's shape", x);
    checked_count("Y's shape", y);
    if (forward && inputs.shapes[1] != w_shape(x.back(), y.back())) {
      fail("W has shape ", inputs.shapes[1], ", expected ", w_shape(x.back(), y.back()), " for X of shape ",
           x);
    }
    if (rows != Shape(y.begin(), y.end() - 1)) {
      fail("dY has shape ", y, ", expected X's ", x, " on all axes but the last");
    }

    const int64_t count = checked_count("X's shape", rows);
    Problem problem{};
    problem.pass = pass_;
    problem.batch = min(count, 1);
    problem.groups = 1;
    problem.in = x.back();
    problem.out = y.back();
    for (Axis& axis : problem.axes) axis = kUnitAxis;
    problem.axes[kWidth].size = problem.axes[kWidth].output = max(count, 1);
    problem.out_stride = transposed_ ? problem.in : 1;
    problem.in_stride = transposed_ ? 1 : problem.out;
    if (forward) problem.addend = checked_addend(inputs.shapes[2], y);
    problem.with_bias = with_bias_;
    problem.x_type = x_type_;
    arithmetic_.allow_in(problem);
    return problem;
  }

  Shapes output_shapes(const Inputs& inputs) const {
    const Shape &first = inputs.shapes[0], &second = inputs.shapes[1];
    if (first.empty()) fail(pass_ == Pass::Forward ? "X" : "dY", " has rank 0, expected at least 1");
    if (pass_ == Pass::WeightGrad) {
      if (second.empty()) fail("X has rank 0, expected at least 1");
      return {w_shape(second.back(), first.back()), {with_bias_ ? first.back() : 0}};
    }
    if (second.size() != 2) fail("W has rank ", rank_of(second), ", expected 2");
    Shape y = first;
    y.back() = second[transposed_ ? 0 : 1];
    return {y};
  }

 private:
  Shape w_shape(int64_t in, int64_t out) const { return transposed_ ? Shape{out, in} : Shape{in, out}; }

  Pass pass_;
  ElementType x_type_;
  bool transposed_, with_bias_;
  Arithmetic arithmetic_;
};

bool define_products() {
  const std::vector<Kernel<Problem>> kernels = plain_kernels();
  const std::vector<ElementType> types = {ElementType::Float32};
  const Attribute transposed{"transposed", 0}, with_bias{"with_bias", 0};
  const Port x{"X"}, w{"W"}, dy{"dY"}, addend{"Addend"};

  define<MatrixProduct>(
      {"MatrixProduct", {x, w, addend}, {{"Y"}}, types, {transposed, precision()}, {{2, 0}}}, kernels,
      Pass::Forward);
  Signature weight_grad = {
      "MatrixProductWeightGrad", {dy, x}, {{"dW"}, {"dB"}}, types, {transposed, with_bias, precision()}};
  define<MatrixProduct>(weight_grad, kernels, Pass::WeightGrad);
  weight_grad.inputs[1].type = ElementType::BFloat16;
  return define<MatrixProduct>(weight_grad, kernels, Pass::WeightGrad, ElementType::BFloat16);
}

[[maybe_unused]] const bool kDefined = define_products();

}  // namespace
}  // namespace poolgrad::convolution
