#include "core/window.h"

namespace poolgrad {
namespace {

constexpr char kImageAxes[] = ", expected 3 to 5: batch, channels and 1 to 3 spatial axes";

bool has_image_rank(const Shape& shape) { return shape.size() >= 3 && shape.size() <= kMaxAxes + 2; }

}  // namespace

void check_image_rank(const char* name, const Shape& shape) {
  if (!has_image_rank(shape)) fail(name, " has rank ", rank_of(shape), kImageAxes);
}

void check_x_shape_length(const Shape& x_shape) {
  if (!has_image_rank(x_shape)) fail("x_shape has ", rank_of(x_shape), " values", kImageAxes);
}

void check_image_sizes(const char* name, const Shape& shape, bool channels_last) {
  checked_count(name, shape);
  for (int i = 0; i < rank_of(shape) - 2; ++i) {
    if (shape[i + (channels_last ? 1 : 2)] == 0)
      fail(name, " is ", shape, ", expected spatial sizes of at least 1");
  }
}

Attributes SlidingWindow::attributes_and(const Attributes& others) {
  Attributes all = {{"kernel_shape", Integers{}},
                    {"strides", Integers{}},
                    {"pads", Integers{}},
                    {"dilations", Integers{}},
                    {"auto_pad", "NOTSET"}};
  all.insert(all.end(), others.begin(), others.end());
  return all;
}

SlidingWindow::SlidingWindow(const Attributes& attributes, bool ceil_mode)
    : kernel_(attributes.spatial_sizes("kernel_shape")),
      strides_(attributes.integers("strides", rank_of(kernel_), 1)),
      dilations_(attributes.integers("dilations", rank_of(kernel_), 1)),
      pads_(attributes.integers("pads", int64_t{2} * rank_of(kernel_), 0)),
      auto_pad_(attributes.choice("auto_pad", {"NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"})),
      ceil_mode_(ceil_mode && auto_pad_ == kNotSet) {
  if (auto_pad_ != kNotSet && pads_ != Integers(pads_.size(), 0)) {
    const auto& mode = std::get<std::string>(attributes.find("auto_pad")->value);
    fail("pads is ", pads_, ", expected none with auto_pad=", mode);
  }
}

Axis SlidingWindow::axis(int index, int64_t size) const {
  if (size < 1 || size > kMaxElements)
    fail("spatial axis ", index, " has size ", size, ", expected 1 to 2^56");
  Axis axis{size,
            0,
            kernel_[index],
            strides_[index],
            dilations_[index],
            pads_[index],
            pads_[kernel_.size() + index]};
  const int64_t extent = (axis.kernel - 1) * axis.dilation + 1;
  const int64_t padded = size + axis.pad_begin + axis.pad_end;
  if (auto_pad_ == kSameUpper || auto_pad_ == kSameLower) {
    axis.output = ceil_div(size, axis.stride);
    const int64_t total = max(0, (axis.output - 1) * axis.stride + extent - size);
    axis.pad_begin = auto_pad_ == kSameUpper ? total / 2 : total - total / 2;
    axis.pad_end = total - axis.pad_begin;
  } else if (ceil_mode_) {
    axis.output = 1 - floor_div(extent - padded, axis.stride);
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

}  // namespace poolgrad
