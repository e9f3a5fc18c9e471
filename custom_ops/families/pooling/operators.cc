// The eight pooling operators: their signatures, checks, shapes and kernels.
#include <algorithm>

#include "core/window.h"
#include "families/pooling/general/general.h"

namespace poolgrad::pooling {

POOLGRAD_DECLARE_BUILDS(tuned, Problem)

namespace {

Shape shape_of(const Problem& problem, int64_t Axis::* extent) {
  Shape shape{problem.batch};
  for (int i = kMaxAxes - problem.rank; i < kMaxAxes; ++i) shape.push_back(problem.axes[i].*extent);
  shape.insert(problem.channels_last ? shape.end() : shape.begin() + 1, problem.channels);
  return shape;
}

class Pool {
 public:
  Pool(const Attributes& attributes, Op op) {
    fixed_.op = op;
    fixed_.channels_last = attributes.flag("channels_last");
    if (op == Op::AveragePoolGrad) {
      fixed_.count_include_pad = attributes.flag("count_include_pad");
      fixed_.divisor_override = attributes.integer("divisor_override", 0);
    }
    if (op == Op::MaxPoolGradFromIndices) fixed_.column_major = attributes.flag("storage_order");
    if (has_window(op)) window_.emplace(attributes, attributes.flag("ceil_mode"));
    if (!has_window(op) && !is_gradient(op)) output_size_ = attributes.spatial_sizes("output_size");
    if (window_ && op != Op::AveragePoolGrad && op != Op::MaxPoolGrad) check_taps(window_->kernel());
  }

  Problem check(const Inputs& inputs) const {
    const Op op = fixed_.op;
    const Shape& x = checked_x(inputs);
    const Shape& dy = inputs.shapes.front();
    Problem problem = fixed_;
    problem.type = inputs.type;
    problem.batch = x[0];
    problem.channels = problem.channels_last ? x.back() : x[1];
    problem.rank = rank_of(x) - 2;
    std::fill_n(problem.axes, kMaxAxes, kUnitAxis);
    for (int i = 0; i < problem.rank; ++i) {
      const int64_t size = x[first_spatial() + i];
      const int64_t output = output_size_.empty() ? dy[first_spatial() + i] : output_size_[i];
      problem.axes[kMaxAxes - problem.rank + i] =
          window_ ? window_->axis(i, size) : Axis{size, output, 1, 1, 1, 0, 0};
    }

    const Shape y = shape_of(problem, &Axis::output);
    if (is_gradient(op) && dy != y) fail("dY has shape ", dy, ", expected ", y, " for X of shape ", x);
    check_image_sizes(is_gradient(op) ? "dY's shape" : "Y's shape", y, problem.channels_last);
    problem.x_plane = problem.y_plane = 1;
    for (const Axis& a : problem.axes) {
      if (!window_ && op != Op::MaxPoolGradFromIndices && a.size > (int64_t{1} << 62) / a.output) {
        fail("an axis has ", a.output, " windows over ", a.size,
             " cells, expected a product of at most 2^62");
      }
      problem.x_plane *= a.size;
      problem.y_plane *= a.output;
    }
    if (window_ && !is_gradient(op)) check_not_all_padding(problem, window_->pads(), x, y);
    return problem;
  }

  // The batch and the channels carry over from X or dY.
  Shapes output_shapes(const Inputs& inputs) const {
    const Op op = fixed_.op;
    if (op == Op::MaxPoolGrad) return {inputs.shapes[1]};
    Shape shape = inputs.shapes.front();
    check_image_rank("the input", shape);
    check_spatial_rank("the input", shape);
    for (int i = 0; i < rank_of(shape) - 2; ++i) {
      int64_t& size = shape[first_spatial() + i];
      if (is_gradient(op)) {
        size = inputs.sizes.back().empty() ? kUnknown : inputs.sizes.back()[first_spatial() + i];
      } else if (window_) {
        size = size < 0 ? kUnknown : window_->axis(i, size).output;
      } else {
        size = output_size_[i];
      }
    }
    return Shapes(op == Op::MaxPoolWithPositions || op == Op::AdaptiveMaxPool ? 2 : 1, shape);
  }

 private:
  int first_spatial() const { return fixed_.channels_last ? 1 : 2; }

  // X's shape, from whichever input gives it, once the inputs' ranks agree.
  const Shape& checked_x(const Inputs& inputs) const {
    const Shape& first = inputs.shapes.front();
    check_image_rank(is_gradient(fixed_.op) ? "dY" : "X", first);
    if (inputs.shapes.size() == 3 && inputs.shapes[1] != first) {
      const char* name = window_ ? "Positions" : "Indices";
      check_image_rank(name, inputs.shapes[1]);
      fail(name, " has shape ", inputs.shapes[1], ", expected dY's ", first);
    }
    const bool has_x = !is_gradient(fixed_.op) || fixed_.op == Op::MaxPoolGrad;
    const Shape& x = has_x ? inputs.shapes.back() : inputs.sizes.back();
    has_x ? check_image_rank("X", x) : check_x_shape_length(x);
    check_image_sizes(has_x ? "X's shape" : "x_shape", x, fixed_.channels_last);
    check_spatial_rank(has_x ? "X's shape" : "x_shape", x);
    if (first.size() != x.size()) {
      fail("dY has shape ", first, ", expected rank ", rank_of(x),
           has_x ? " for X of shape " : " for x_shape ", x);
    }
    return x;
  }

  void check_spatial_rank(const char* name, const Shape& x) const {
    const int expected = rank_of(window_ ? window_->kernel() : output_size_);
    if (expected == 0 || rank_of(x) - 2 == expected) return;
    fail(name, " is ", x, " with ", rank_of(x) - 2, " spatial axes, expected ", expected, " as ",
         window_ ? "kernel_shape" : "output_size");
  }

  static void check_taps(const Integers& kernel) {
    int64_t taps = 1;
    for (const int64_t size : kernel) taps = min(taps, kMaxAttribute) * size;
    if (taps <= kNoPosition) return;
    fail("kernel_shape is ", kernel, ": the window has ", taps > kMaxAttribute ? "too many" : text(taps),
         " taps, expected at most ", kNoPosition);
  }

  // A window that reaches X has at most 255 taps, so so many more windows than cells must be mostly padding.
  // Without this limit a few bytes of attribute could ask for gigabytes of -inf.
  static void check_not_all_padding(const Problem& problem, const Integers& pads, const Shape& x,
                                    const Shape& y) {
    constexpr int64_t kMostWindowsPerCell = 1024;
    constexpr int64_t kHarmlessElements = int64_t{1} << 24;
    if (problem.y_plane / kMostWindowsPerCell > problem.x_plane &&
        problem.batch * problem.channels * problem.y_plane > kHarmlessElements) {
      fail("pads is ", pads, ", which makes Y ", y, " from X ", x, ", expected at most ", kMostWindowsPerCell,
           " windows for each cell of X");
    }
  }

  Problem fixed_{};  // what the attributes decide
  std::optional<SlidingWindow> window_;
  Integers output_size_;
};

bool define_pools() {
  const Port x{"X"}, y{"Y"}, dy{"dY"}, dx{"dX"}, x_shape{"x_shape", ElementType::Int64, true};
  const Port positions{"Positions", ElementType::UInt8}, indices{"Indices", ElementType::Int64};
  const Attribute layout{"channels_last", 0}, ceil_mode{"ceil_mode", 0};
  const Attributes window = SlidingWindow::attributes_and({ceil_mode, layout});
  const Attributes average =
      SlidingWindow::attributes_and({ceil_mode, layout, {"count_include_pad", 0}, {"divisor_override", 0}});
  const Attributes adaptive = {{"output_size", Integers{}}, layout}, ordered = {layout, {"storage_order", 0}};

  const std::vector<Kernel<Problem>> sums = {POOLGRAD_BUILDS(tuned), {"general", {general::plan_average}}};
  const std::vector<Kernel<Problem>> maxima = {POOLGRAD_BUILDS(tuned), {"general", {general::plan_max}}};
  const std::vector<Kernel<Problem>> scatters = {POOLGRAD_BUILDS(tuned),
                                                 {"local_indices", {general::plan_local_indices}},
                                                 {"general", {general::plan_any_indices}}};

  const auto add = [](Op op, const char* name, const std::vector<Port>& inputs,
                      const std::vector<Port>& outputs, const Attributes& attributes,
                      const std::vector<Kernel<Problem>>& kernels) {
    return define<Pool>({name, inputs, outputs, real_types(), attributes}, kernels, op);
  };
  add(Op::AveragePoolGrad, "AveragePoolGrad", {dy, x_shape}, {dx}, average, sums);
  add(Op::MaxPoolGrad, "MaxPoolGrad", {dy, x}, {dx}, window, maxima);
  add(Op::MaxPoolWithPositions, "MaxPoolWithPositions", {x}, {y, positions}, window, maxima);
  add(Op::MaxPoolGradFromPositions, "MaxPoolGradFromPositions", {dy, positions, x_shape}, {dx}, window,
      maxima);
  add(Op::MaxPoolGradFromIndices, "MaxPoolGradFromIndices", {dy, indices, x_shape}, {dx}, ordered, scatters);
  add(Op::AdaptiveAveragePool, "AdaptiveAveragePool", {x}, {y}, adaptive, sums);
  add(Op::AdaptiveAveragePoolGrad, "AdaptiveAveragePoolGrad", {dy, x_shape}, {dx}, {layout}, sums);
  return add(Op::AdaptiveMaxPool, "AdaptiveMaxPool", {x}, {y, indices}, adaptive, maxima);
}

[[maybe_unused]] const bool kDefined = define_pools();

}  // namespace
}  // namespace poolgrad::pooling
