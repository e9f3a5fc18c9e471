// The sliding window that pools and convolutions share. Every check throws Error.
#pragma once

#include "core/operator.h"

namespace poolgrad {

// With window attributes up to this, no extent overflows 64 bits.
constexpr int64_t kMaxAttribute = (int64_t{1} << 31) - 1;

// Refuses a tensor, or what x_shape holds, unless it has a batch, channels and 1 to 3 spatial axes.
void check_image_rank(const char* name, const Shape& shape);
void check_x_shape_length(const Shape& x_shape);

// Refuses empty spatial axes, and whatever checked_count does.
void check_image_sizes(const char* name, const Shape& shape, bool channels_last);

class SlidingWindow {
 public:
  // The window's attributes, followed by `others`.
  static Attributes attributes_and(const Attributes& others);

  SlidingWindow(const Attributes& attributes, bool ceil_mode);

  const Integers& kernel() const { return kernel_; }
  const Integers& pads() const { return pads_; }

  // Lays spatial axis `index` over `size` cells.
  Axis axis(int index, int64_t size) const;

 private:
  enum AutoPad { kNotSet, kValid, kSameUpper, kSameLower };

  Integers kernel_, strides_, dilations_, pads_;
  int auto_pad_;
  bool ceil_mode_;
};

}  // namespace poolgrad
