// Convolution, ConvolutionInputGrad and ConvolutionWeightGrad, channels last.
#include <algorithm>
#include <cstdlib>

#include "core/runner.h"
#include "core/window.h"
#include "families/convolution/kernels.h"

namespace poolgrad::convolution {
namespace {

// The number of the option that an environment variable names.
int setting(const char* name, const char* usual, std::initializer_list<const char*> options) {
  const char* value = std::getenv(name);
  return Attributes{{name, value && *value ? value : usual}}.choice(name, options);
}

class Convolution {
 public:
  Convolution(const Attributes& attributes, Pass pass, ElementType x_type = ElementType::Float32)
      : pass_(pass),
        x_type_(x_type),
        window_(attributes, false),
        groups_(attributes.integer("group", 1, kMaxAttribute)),
        with_bias_(pass == Pass::WeightGrad && attributes.flag("with_bias")),
        arithmetic_(attributes) {}

  Problem check(const Inputs& inputs) const {
    const Shape& x = checked_x(inputs);
    const Shape w = pass_ == Pass::WeightGrad ? output_shapes(inputs)[0] : inputs.shapes[1];
    check_rank("W", w);
    checked_count("W's shape", w);
    if (w[0] % groups_ != 0) {
      fail(pass_ == Pass::WeightGrad ? "dY" : "W", " has ", w[0],
           " output channels, expected a multiple of group=", groups_);
    }
    if (w != w_shape(w[0], x.back())) {
      fail("W has shape ", w, ", expected ", w_shape(w[0], x.back()), " for X of shape ", x,
           ", group and kernel_shape");
    }
    const Shape y = y_shape(x, w[0]);
    if (pass_ != Pass::Forward && inputs.shapes[0] != y) {
      fail("dY has shape ", inputs.shapes[0], ", expected ", y, " for X of shape ", x);
    }
    checked_count("Y's shape", y);

    Problem problem{};
    problem.pass = pass_;
    problem.batch = x[0];
    problem.groups = groups_;
    problem.in = w[1];
    problem.out = w[0] / groups_;
    std::fill_n(problem.axes, kMaxAxes, kUnitAxis);
    for (int i = 0; i < rank(); ++i) problem.axes[kMaxAxes - rank() + i] = window_.axis(i, x[1 + i]);
    problem.in_stride = checked_count("kernel_shape", window_.kernel());
    problem.out_stride = problem.in * problem.in_stride;
    if (pass_ != Pass::WeightGrad)
      problem.addend = checked_addend(inputs.shapes.back(), pass_ == Pass::Forward ? y : x);
    problem.with_bias = with_bias_;
    problem.x_type = x_type_;
    arithmetic_.allow_in(problem);
    return problem;
  }

  Shapes output_shapes(const Inputs& inputs) const {
    const Shape &first = inputs.shapes[0], &second = inputs.shapes[1];
    check_rank(pass_ == Pass::Forward ? "X" : "dY", first);
    check_rank(pass_ == Pass::WeightGrad ? "X" : "W", second);
    if (pass_ == Pass::Forward) return {y_shape(first, second[0])};
    if (pass_ == Pass::WeightGrad)
      return {w_shape(first.back(), second.back()), {with_bias_ ? first.back() : 0}};
    if (!inputs.sizes[2].empty()) return {inputs.sizes[2]};
    Shape dx(first.size(), kUnknown);
    dx[0] = first[0];
    if (second[1] >= 0 && second[1] <= kMaxAttribute) dx.back() = second[1] * groups_;
    return {dx};
  }

 private:
  int rank() const { return rank_of(window_.kernel()); }

  void check_rank(const char* name, const Shape& shape) const {
    if (rank_of(shape) == rank() + 2) return;
    fail(name, " has rank ", rank_of(shape), ", expected ", rank() + 2, " for kernel_shape ",
         window_.kernel());
  }

  const Shape& checked_x(const Inputs& inputs) const {
    const bool has_x = pass_ != Pass::InputGrad;
    const Shape& x = has_x ? inputs.shapes[pass_ == Pass::Forward ? 0 : 1] : inputs.sizes[2];
    if (!has_x && rank_of(x) != rank() + 2) {
      fail("x_shape has ", rank_of(x), " values, expected ", rank() + 2, " for kernel_shape ",
           window_.kernel());
    }
    check_rank("X", x);
    check_image_sizes(has_x ? "X's shape" : "x_shape", x, true);
    if (x.back() % groups_ != 0)
      fail("X has ", x.back(), " channels, expected a multiple of group=", groups_);
    return x;
  }

  Shape y_shape(Shape x, int64_t channels) const {
    for (int i = 0; i < rank(); ++i) x[1 + i] = x[1 + i] < 0 ? kUnknown : window_.axis(i, x[1 + i]).output;
    x.back() = channels;
    return x;
  }

  Shape w_shape(int64_t y_channels, int64_t x_channels) const {
    Shape w = window_.kernel();
    w.insert(w.begin(), {y_channels, x_channels < 0 ? kUnknown : x_channels / groups_});
    return w;
  }

  Pass pass_;
  ElementType x_type_;
  SlidingWindow window_;
  int64_t groups_;
  bool with_bias_;
  Arithmetic arithmetic_;
};

bool define_convolutions() {
  const std::vector<Kernel<Problem>> kernels = {POOLGRAD_BUILDS(depthwise),
                                                POOLGRAD_BUILDS(int16),
                                                POOLGRAD_BUILDS(winograd),
                                                POOLGRAD_BUILDS(direct),
                                                {"general", {general}}};
  const std::vector<ElementType> types = {ElementType::Float32};
  const Attributes window = SlidingWindow::attributes_and({{"group", 1}, precision()});
  const Attributes window_and_bias =
      SlidingWindow::attributes_and({{"group", 1}, precision(), {"with_bias", 0}});
  const Port x{"X"}, w{"W"}, dy{"dY"}, addend{"Addend"}, x_shape{"x_shape", ElementType::Int64, true};

  define<Convolution>({"Convolution", {x, w, addend}, {{"Y"}}, types, window, {{2, 0}}}, kernels,
                      Pass::Forward);
  define<Convolution>({"ConvolutionInputGrad", {dy, w, x_shape, addend}, {{"dX"}}, types, window, {{3, 0}}},
                      kernels, Pass::InputGrad);
  Signature weight_grad = {"ConvolutionWeightGrad", {dy, x}, {{"dW"}, {"dB"}}, types, window_and_bias};
  define<Convolution>(weight_grad, kernels, Pass::WeightGrad);
  weight_grad.inputs[1].type = ElementType::BFloat16;
  return define<Convolution>(weight_grad, plain_kernels(), Pass::WeightGrad, ElementType::BFloat16);
}

[[maybe_unused]] const bool kDefined = define_convolutions();

}  // namespace

Arithmetic::Arithmetic(const Attributes& attributes)
    : allows_winograd_(setting("ONNX_POOLGRAD_WINOGRAD", "1", {"0", "1"}) == 1),
      most_lanes_(4 << chosen_isa()) {
  if (attributes.choice("precision", {"float32", "mixed"}) == 0) return;
  int16_ = static_cast<Int16>(setting("ONNX_POOLGRAD_INT16", "auto", {"never", "auto", "always"}));
}

void Arithmetic::allow_in(Problem& problem) const {
  problem.allows_winograd = allows_winograd_;
  problem.int16 = int16_;
  problem.most_lanes = most_lanes_;
}

}  // namespace poolgrad::convolution
