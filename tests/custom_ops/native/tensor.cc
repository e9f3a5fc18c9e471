#include "tensor.h"

#include <cmath>

#include "core/half.h"

namespace poolgrad::test {

Tensor::Tensor(ElementType type, const Shape& shape, bool misaligned, int fill)
    : type_(type),
      shape_(shape),
      size_(checked_count("a tensor", shape)),
      storage_(new char[(size_ + (misaligned ? 1 : 0)) * element_size(type)]),
      data_(storage_.get() + (misaligned ? element_size(type) : 0)) {
  std::memset(data_, fill, size_ * element_size(type));
}

Tensor::Tensor(ElementType type, const Shape& shape, const std::vector<double>& values)
    : Tensor(type, shape) {
  for (int64_t i = 0; i < size_; ++i) set(i, values.at(i));
}

double Tensor::get(int64_t index) const {
  if (type_ == ElementType::Int64) return static_cast<double>(at<int64_t>(index));
  if (type_ == ElementType::Int8) return at<int8_t>(index);
  if (!is_real()) return at<uint8_t>(index);
  return with_real_type(type_, [&](auto zero) -> double { return widen(at<decltype(zero)>(index)); });
}

void Tensor::set(int64_t index, double value) {
  if (type_ == ElementType::Int64) {
    at<int64_t>(index) = static_cast<int64_t>(value);
  } else if (type_ == ElementType::Int8) {
    at<int8_t>(index) = static_cast<int8_t>(value);
  } else if (!is_real()) {
    at<uint8_t>(index) = static_cast<uint8_t>(value);
  } else {
    with_real_type(type_, [&](auto zero) {
      using T = decltype(zero);
      at<T>(index) = narrow<T>(static_cast<Wide<T>>(value));
    });
  }
}

std::vector<double> Tensor::values() const {
  std::vector<double> all(size_);
  for (int64_t i = 0; i < size_; ++i) all[i] = get(i);
  return all;
}

bool Tensor::has_bits_of(const Tensor& other) const {
  const int64_t bytes = element_size(type_);
  for (int64_t i = 0; i < size_; ++i) {
    if (std::memcmp(data_ + i * bytes, other.data_ + i * bytes, bytes) == 0) continue;
    if (!std::isnan(get(i)) || !std::isnan(other.get(i))) return false;
  }
  return true;
}

}  // namespace poolgrad::test
