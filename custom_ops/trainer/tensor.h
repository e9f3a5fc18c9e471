// Tensors on the host, and the values that they may hold.
#pragma once

#include <cmath>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "host/ort.h"

namespace poolgrad::trainer {

using Dims = std::vector<int64_t>;

struct TypeTraits {
  size_t bytes;
  const char* name;
  const char* in_safetensors;
};

// Both throw an Error: for a type that is no plain number, and for sizes that no memory could hold.
const TypeTraits& traits_of(int64_t onnx_type);
size_t bytes_of(int onnx_type, const Dims& dims);

struct Tensor {
  int type = 0;
  Dims dims;
  size_t bytes = 0;
  char* data = nullptr;  // null until it has contents
  std::vector<char> storage;
  Owned<OrtValue> value{nullptr, nullptr};  // onnxruntime's view of the data, or its owner

  // Gives it room of its own, filled with zeros, for its `bytes`.
  void allocate();
  void become_view_of(const Tensor& other);
  size_t count() const { return bytes / traits_of(type).bytes; }
  std::string_view view() const { return {data, bytes}; }
  double get(size_t index = 0) const;
  void set(double number, size_t index = 0);
  void copy_from(const Tensor& source);  // of as many items, in any type
};

struct Range {
  double low = -HUGE_VAL, high = HUGE_VAL;
  std::vector<double> also;  // allowed, though they lie outside
  bool takes_nan = false, takes_minus_infinity = false;
  std::string expected;

  // Throws an Error that names the first item out of range. Returns the largest magnitude.
  double check(const std::string& name, const Tensor& tensor) const;
};

inline std::string quoted_name(const std::string& name) { return "'" + printable(name) + "'"; }

}  // namespace poolgrad::trainer
