// A tensor of any type for the trials.
#pragma once

#include "core/operator.h"

namespace poolgrad::test {

// Its allocation ends with its last element, so that AddressSanitizer sees any access beyond it.
class Tensor {
 public:
  // A misaligned one starts one element past its allocation.
  Tensor(ElementType type, const Shape& shape, bool misaligned = false, int fill = 0);
  Tensor(ElementType type, const Shape& shape, const std::vector<double>& values);

  ElementType type() const { return type_; }
  bool is_real() const { return type_ != ElementType::Int64 && element_size(type_) > 1; }
  const Shape& shape() const { return shape_; }
  int64_t size() const { return size_; }
  void* data() const { return data_; }

  template <class E>
  E& at(int64_t index) const {
    return static_cast<E*>(data())[index];
  }

  double get(int64_t index) const;
  void set(int64_t index, double value);
  std::vector<double> values() const;

  // Any two NaNs count as the same: which operand's sign survives depends on the compiler's choice of
  // registers.
  bool has_bits_of(const Tensor& other) const;

 private:
  ElementType type_;
  Shape shape_;
  int64_t size_;
  std::unique_ptr<char[]> storage_;
  char* data_;
};

using Tensors = std::vector<Tensor>;

}  // namespace poolgrad::test
