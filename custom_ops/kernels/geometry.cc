#include "kernels/geometry.h"

#include <algorithm>
#include <utility>

#include "kernels/error.h"

namespace poolgrad {
namespace {

using Ints = std::vector<int64_t>;

constexpr Axis without_window(int64_t size, int64_t output) { return {size, output, 1, 1, 1, 0, 0}; }

int64_t floor_div(int64_t a, int64_t b) { return a / b - (a % b < 0 ? 1 : 0); }
int64_t ceil_div(int64_t a, int64_t b) { return -floor_div(-a, b); }

void check_flag(const char* name, int64_t value) {
  if (value != 0 && value != 1) fail(name, " is ", value, ", expected 0 or 1");
}

void check_values(const char* name, const Ints& values, int64_t least) {
  for (const int64_t value : values) {
    if (value < least) fail(name, " is ", values, ", expected values of at least ", least);
    if (value > kMaxAttribute) fail(name, " is ", values, ", expected values of at most ", kMaxAttribute);
  }
}

void check_required(const char* name, const Ints& values) {
  if (values.empty()) fail(name, " is required");
  if (values.size() > kMaxAxes) fail(name, " is ", values, ", expected 1 to 3 values");
  check_values(name, values, 1);
}

void check_or_fill(const char* name, Ints& values, size_t length, int64_t least) {
  if (values.empty()) values.assign(length, least);
  if (values.size() != length)
    fail(name, " is ", values, ", expected ", static_cast<int64_t>(length), " values");
  check_values(name, values, least);
}

// An empty batch counts as one image here, so that the sizes of its planes are safe to multiply too.
void check_dims(const char* name, const Shape& shape, int first_spatial) {
  int64_t elements = 1;
  for (int i = 0; i < shape.rank; ++i) {
    const bool spatial = first_spatial <= i && i < first_spatial + shape.rank - 2;
    if (shape.dims[i] < 0) fail(name, " is ", shape, ", expected no negative size");
    if (spatial && shape.dims[i] == 0) fail(name, " is ", shape, ", expected spatial sizes of at least 1");
    const int64_t size = std::max<int64_t>(shape.dims[i], 1);
    if (size > kMaxElements / elements) fail(name, " is ", shape, ", expected at most 2^56 elements");
    elements *= size;
  }
}

// A window that reaches X has at most 255 taps, so so many more windows than cells must be mostly padding.
// Without this limit a few bytes of attribute could ask for gigabytes of -inf.
void check_not_all_padding(const Problem& problem, const Ints& pads) {
  constexpr int64_t kMostWindowsPerCell = 1024;
  constexpr int64_t kHarmlessElements = int64_t{1} << 24;
  if (problem.y_plane / kMostWindowsPerCell > problem.x_plane &&
      problem.batch * problem.channels * problem.y_plane > kHarmlessElements) {
    fail("pads is ", pads, ", which makes Y ", y_shape_of(problem), " from X ", x_shape_of(problem),
         ", expected at most ", kMostWindowsPerCell, " windows for each cell of X");
  }
}

Shape shape_of(const Problem& problem, int64_t Axis::* extent) {
  Shape shape;
  shape.dims[shape.rank++] = problem.batch;
  if (!problem.channels_last) shape.dims[shape.rank++] = problem.channels;
  for (int i = kMaxAxes - problem.rank; i < kMaxAxes; ++i) shape.dims[shape.rank++] = problem.axes[i].*extent;
  if (problem.channels_last) shape.dims[shape.rank++] = problem.channels;
  return shape;
}

}  // namespace

bool operator==(const Shape& a, const Shape& b) {
  return a.rank == b.rank && std::equal(a.dims, a.dims + a.rank, b.dims);
}

std::string text(const Shape& shape) { return text(Ints(shape.dims, shape.dims + shape.rank)); }

void check_rank(const char* name, int64_t rank) {
  if (rank < kMinRank || rank > kMaxRank) {
    fail(name, " has rank ", rank, ", expected 3 to 5: batch, channels and 1 to 3 spatial axes");
  }
}

bool has_window(Op op) {
  return op == Op::AveragePoolGrad || op == Op::MaxPoolGrad || op == Op::MaxPoolWithPositions ||
         op == Op::MaxPoolGradFromPositions;
}

bool is_gradient(Op op) {
  return op != Op::MaxPoolWithPositions && op != Op::AdaptiveAveragePool && op != Op::AdaptiveMaxPool;
}

Shape x_shape_of(const Problem& problem) { return shape_of(problem, &Axis::size); }
Shape y_shape_of(const Problem& problem) { return shape_of(problem, &Axis::output); }

Geometry::Geometry(Op op, Attributes attributes) : op_(op), attributes_(std::move(attributes)) {
  check_flag("channels_last", attributes_.channels_last);
  check_flag("count_include_pad", attributes_.count_include_pad);
  check_flag("storage_order", attributes_.storage_order);
  check_flag("ceil_mode", attributes_.ceil_mode);
  if (attributes_.divisor_override < 0) {
    fail("divisor_override is ", attributes_.divisor_override, ", expected an integer of at least 0");
  }
  if (has_window(op)) {
    check_window();
  } else if (!is_gradient(op)) {
    check_required("output_size", attributes_.output_size);
  }
}

void Geometry::check_window() {
  Attributes& a = attributes_;
  check_required("kernel_shape", a.kernel_shape);
  check_or_fill("strides", a.strides, a.kernel_shape.size(), 1);
  check_or_fill("dilations", a.dilations, a.kernel_shape.size(), 1);
  check_or_fill("pads", a.pads, 2 * a.kernel_shape.size(), 0);

  if (a.auto_pad.empty()) a.auto_pad = "NOTSET";
  if (a.auto_pad != "NOTSET") {
    if (a.auto_pad != "VALID" && a.auto_pad != "SAME_UPPER" && a.auto_pad != "SAME_LOWER") {
      fail("auto_pad is '", printable(a.auto_pad),
           "', expected one of NOTSET, VALID, SAME_UPPER, SAME_LOWER");
    }
    if (*std::max_element(a.pads.begin(), a.pads.end()) > 0) {
      fail("pads is ", a.pads, ", expected none with auto_pad=", a.auto_pad);
    }
    a.ceil_mode = 0;
  }

  if (op_ == Op::MaxPoolWithPositions || op_ == Op::MaxPoolGradFromPositions) {
    int64_t taps = 1;
    for (const int64_t kernel : a.kernel_shape) taps = std::min(taps, kMaxAttribute) * kernel;
    if (taps > kNoPosition) {
      fail("kernel_shape is ", a.kernel_shape, ": the window has ",
           taps > kMaxAttribute ? "too many" : text(taps), " taps, expected at most ", kNoPosition);
    }
  }
}

int Geometry::spatial_rank() const {
  if (has_window(op_)) return static_cast<int>(attributes_.kernel_shape.size());
  return is_gradient(op_) ? 0 : static_cast<int>(attributes_.output_size.size());
}

Axis Geometry::axis(int index, int64_t size) const {
  const Attributes& a = attributes_;
  if (size < 1 || size > kMaxElements)
    fail("spatial axis ", index, " has size ", size, ", expected 1 to 2^56");
  if (!has_window(op_)) return without_window(size, a.output_size[index]);

  Axis axis{size,
            0,
            a.kernel_shape[index],
            a.strides[index],
            a.dilations[index],
            a.pads[index],
            a.pads[spatial_rank() + index]};
  const int64_t extent = (axis.kernel - 1) * axis.dilation + 1;
  const int64_t padded = size + axis.pad_begin + axis.pad_end;
  if (a.auto_pad == "SAME_UPPER" || a.auto_pad == "SAME_LOWER") {
    axis.output = ceil_div(size, axis.stride);
    const int64_t total = std::max<int64_t>(0, (axis.output - 1) * axis.stride + extent - size);
    axis.pad_begin = a.auto_pad == "SAME_UPPER" ? total / 2 : total - total / 2;
    axis.pad_end = total - axis.pad_begin;
  } else if (a.ceil_mode) {
    axis.output = ceil_div(padded - extent, axis.stride) + 1;
    if ((axis.output - 1) * axis.stride >= size + axis.pad_begin) --axis.output;
  } else {
    axis.output = floor_div(padded - extent, axis.stride) + 1;
  }
  if (axis.output < 1) {
    fail("the window spans ", extent, " cells on spatial axis ", index,
         ", expected at most the padded input's ", padded);
  }
  return axis;
}

Problem Geometry::problem(ElementType type, const Shape& x, const std::optional<Shape>& dy) const {
  const bool given_x = !dy || op_ == Op::MaxPoolGrad;
  const char* x_name = given_x ? "X's shape" : "x_shape";
  const int first_spatial = channels_last() ? 1 : 2;
  check_dims(x_name, x, first_spatial);
  if (spatial_rank() != 0 && x.rank - 2 != spatial_rank()) {
    fail(x_name, " is ", x, " with ", x.rank - 2, " spatial axes, expected ", spatial_rank(), " as ",
         has_window(op_) ? "kernel_shape" : "output_size");
  }
  if (spatial_rank() == 0 && dy->rank != x.rank) {
    fail("dY has shape ", *dy, ", expected rank ", x.rank, " for x_shape ", x);
  }

  Problem problem{};
  problem.op = op_;
  problem.type = type;
  problem.channels_last = channels_last();
  problem.batch = x.dims[0];
  problem.channels = x.dims[channels_last() ? x.rank - 1 : 1];
  problem.rank = x.rank - 2;
  problem.count_include_pad = attributes_.count_include_pad != 0;
  problem.divisor_override = attributes_.divisor_override;
  problem.column_major = attributes_.storage_order != 0;
  std::fill_n(problem.axes, kMaxAxes, without_window(1, 1));
  for (int i = 0; i < problem.rank; ++i) {
    const int64_t size = x.dims[first_spatial + i];
    problem.axes[kMaxAxes - problem.rank + i] =
        spatial_rank() != 0 ? axis(i, size) : without_window(size, dy->dims[first_spatial + i]);
  }

  const Shape y = y_shape_of(problem);
  if (dy && !(*dy == y)) fail("dY has shape ", *dy, ", expected ", y, " for X of shape ", x);
  check_dims(dy ? "dY's shape" : "Y's shape", y, first_spatial);

  problem.x_plane = problem.y_plane = 1;
  for (const Axis& a : problem.axes) {
    const bool adaptive = !has_window(op_) && op_ != Op::MaxPoolGradFromIndices;
    if (adaptive && a.size > (int64_t{1} << 62) / a.output) {
      fail("an axis has ", a.output, " windows over ", a.size, " cells, expected a product of at most 2^62");
    }
    problem.x_plane *= a.size;
    problem.y_plane *= a.output;
  }
  if (op_ == Op::MaxPoolWithPositions) check_not_all_padding(problem, attributes_.pads);
  return problem;
}

}  // namespace poolgrad
