// Turns an op's attributes and shapes into a checked Problem. Every check throws Error.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "kernels/problem.h"

namespace poolgrad {

// With window attributes and element counts below these, no offset or extent overflows 64 bits.
constexpr int64_t kMaxAttribute = (int64_t{1} << 31) - 1;
constexpr int64_t kMaxElements = int64_t{1} << 56;

// As a node gives them: an empty list was not given.
struct Attributes {
  std::vector<int64_t> kernel_shape;
  std::vector<int64_t> strides;
  std::vector<int64_t> pads;
  std::vector<int64_t> dilations;
  std::string auto_pad;
  int64_t ceil_mode = 0;
  std::vector<int64_t> output_size;
  int64_t channels_last = 0;
  int64_t count_include_pad = 0;
  int64_t divisor_override = 0;
  int64_t storage_order = 0;
};

constexpr int kMinRank = 3;
constexpr int kMaxRank = kMaxAxes + 2;

struct Shape {
  int rank = 0;
  int64_t dims[kMaxRank] = {};
};

bool operator==(const Shape& a, const Shape& b);
std::string text(const Shape& shape);

// Refuses a tensor with too few or too many axes for a Shape.
void check_rank(const char* name, int64_t rank);

bool has_window(Op op);
bool is_gradient(Op op);

Shape x_shape_of(const Problem& problem);
Shape y_shape_of(const Problem& problem);

// An op with checked attributes.
class Geometry {
 public:
  Geometry(Op op, Attributes attributes);

  Op op() const { return op_; }
  bool channels_last() const { return attributes_.channels_last != 0; }

  // The number of spatial axes, or 0 for an op whose attributes leave it open.
  int spatial_rank() const;

  // Lays spatial axis `index` over `size` cells. Only for an op that has a spatial_rank.
  Axis axis(int index, int64_t size) const;

  // `dy` is given for the gradient ops alone.
  Problem problem(ElementType type, const Shape& x, const std::optional<Shape>& dy) const;

 private:
  void check_window();

  Op op_;
  Attributes attributes_;
};

}  // namespace poolgrad
