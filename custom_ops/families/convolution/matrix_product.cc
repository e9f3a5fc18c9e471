// MatrixProduct, MatrixProductWeightGrad and QuantizedProduct. The gradient for X is the same product with
// `transposed` turned over.
#include "core/window.h"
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
    problem.transposed = transposed_;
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

// W, scales and zeros may have any shape that holds their rows in turn.
class QuantizedProduct {
 public:
  QuantizedProduct(const Attributes& attributes, bool is_signed, Zeros zeros)
      : plain_(attributes, Pass::Forward) {
    format_.bits = attributes.integer("bits", is_signed ? 8 : 2, 8);
    if (8 % format_.bits != 0) fail("bits is ", format_.bits, ", expected 2, 4 or 8");
    format_.is_signed = is_signed;
    format_.zeros = zeros;
    format_.columns = attributes.integer("columns", 1, kMaxAttribute);
    format_.block_rows = attributes.integer("block_rows", 1, kMaxAttribute);
    format_.block_columns = attributes.integer("block_columns", 1, kMaxAttribute);
    format_.scales_in_row = ceil_div(format_.columns, format_.block_columns);
  }

  Problem check(const Inputs& inputs) const {
    Problem problem = plain_.check(as_plain(inputs));
    Levels& format = problem.levels = format_;
    const Shape &w = inputs.shapes[1], &scales = inputs.shapes[3], &zeros = inputs.shapes[4];
    checked_count("W's shape", w);
    format.rows = w[0];
    format.row_bytes = checked_count("W's shape", Shape(w.begin() + 1, w.end()));
    if (format.row_bytes * 8 < format.columns * format.bits)
      fail("W has shape ", w, ", expected rows of ", format.columns, " levels of ", format.bits, " bits");
    const int64_t scale_rows = ceil_div(w[0], format.block_rows);
    const auto check_rows = [&](const char* name, const Shape& shape, int64_t in_row) {
      if (checked_count(name, shape) != scale_rows * in_row)
        fail(name, " has shape ", shape, ", expected ", scale_rows, " rows of ", in_row);
    };
    check_rows("scales", scales, format.scales_in_row);
    if (zeros == absent()) {
      format.zeros = Zeros::Middle;
    } else if (format.zeros == Zeros::Real) {
      check_rows("zeros", zeros, format.scales_in_row);
      format.zero_row_bytes = format.scales_in_row * int64_t{sizeof(float)};
    } else {
      format.zero_row_bytes = ceil_div(format.scales_in_row * format.bits, 8);
      check_rows("zeros", zeros, format.zero_row_bytes);
    }
    format.has_codes = check_optional("codes", inputs.shapes[5], {16});
    if (format.has_codes && (format.bits != 4 || zeros != absent()))
      fail("codes is given, expected bits=4 and no zeros");
    return problem;
  }

  Shapes output_shapes(const Inputs& inputs) const { return plain_.output_shapes(as_plain(inputs)); }

 private:
  Inputs as_plain(Inputs inputs) const {
    Shape& w = inputs.shapes[1];
    if (w.size() < 2) fail("W has rank ", rank_of(w), ", expected at least 2");
    w = {w[0], format_.columns};
    return inputs;
  }

  MatrixProduct plain_;
  Levels format_{};
};

bool define_products() {
  const std::vector<Kernel<Problem>> kernels = plain_kernels();
  const std::vector<ElementType> types = {ElementType::Float32};
  const Attribute transposed{"transposed", 0}, with_bias{"with_bias", 0};
  const Port x{"X"}, w{"W"}, dy{"dY"}, addend{"Addend"};

  define<MatrixProduct>(
      {"MatrixProduct", {x, w, addend}, {{"Y"}}, types, {transposed, precision()}, {{2, 0}}}, kernels,
      Pass::Forward);
  for (const auto& [levels, zeros] : kQuantizedTypes) {
    define<QuantizedProduct>({"QuantizedProduct",
                              {x, {"W", levels}, addend, {"scales"}, {"zeros", zeros}, {"codes"}},
                              {{"Y"}},
                              types,
                              level_attributes_and({transposed, precision()}),
                              {{2, 0}}},
                             kernels, levels == ElementType::Int8,
                             zeros == ElementType::Float32 ? Zeros::Real : Zeros::Packed);
  }
  Signature weight_grad = {
      "MatrixProductWeightGrad", {dy, x}, {{"dW"}, {"dB"}}, types, {transposed, with_bias, precision()}};
  define<MatrixProduct>(weight_grad, kernels, Pass::WeightGrad);
  weight_grad.inputs[1].type = ElementType::BFloat16;
  return define<MatrixProduct>(weight_grad, kernels, Pass::WeightGrad, ElementType::BFloat16);
}

[[maybe_unused]] const bool kDefined = define_products();

}  // namespace
}  // namespace poolgrad::convolution
