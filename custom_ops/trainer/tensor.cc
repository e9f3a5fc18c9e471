#include "trainer/tensor.h"

#include <algorithm>
#include <cstring>
#include <limits>

#include "core/half.h"

namespace poolgrad::trainer {
namespace {

constexpr size_t kCacheLine = 64;

// By the numbers of ONNX's types.
constexpr TypeTraits kTypes[] = {{},
                                 {4, "float32", "F32"},
                                 {1, "uint8", "U8"},
                                 {1, "int8", "I8"},
                                 {2, "uint16", "U16"},
                                 {2, "int16", "I16"},
                                 {4, "int32", "I32"},
                                 {8, "int64", "I64"},
                                 {},
                                 {1, "bool", "BOOL"},
                                 {2, "float16", "F16"},
                                 {8, "float64", "F64"},
                                 {4, "uint32", "U32"},
                                 {8, "uint64", "U64"},
                                 {},
                                 {},
                                 {2, "bfloat16", "BF16"}};

template <class Visit>
auto with_items(const Tensor& tensor, Visit visit) {
  void* data = tensor.data;
  switch (tensor.type) {
    case 1: return visit(static_cast<float*>(data));
    case 3: return visit(static_cast<int8_t*>(data));
    case 4: return visit(static_cast<uint16_t*>(data));
    case 5: return visit(static_cast<int16_t*>(data));
    case 6: return visit(static_cast<int32_t*>(data));
    case 7: return visit(static_cast<int64_t*>(data));
    case 10: return visit(static_cast<Float16*>(data));
    case 11: return visit(static_cast<double*>(data));
    case 12: return visit(static_cast<uint32_t*>(data));
    case 13: return visit(static_cast<uint64_t*>(data));
    case 16: return visit(static_cast<BFloat16*>(data));
    default: return visit(static_cast<uint8_t*>(data));
  }
}

template <class T>
double as_double(T item) {
  if constexpr (std::is_arithmetic_v<T>) {
    return static_cast<double>(item);
  } else {
    return widen(item);
  }
}

template <class T>
void store(T& item, double number) {
  if constexpr (std::is_integral_v<T>) {
    using Limits = std::numeric_limits<T>;
    if (!(number >= as_double(Limits::min()) && number < as_double(Limits::max()) + 1) ||
        number != std::floor(number)) {
      fail(decimal(number), " does not fit a count");
    }
    item = static_cast<T>(number);
  } else {
    item = narrow<T>(static_cast<Wide<T>>(number));
  }
}

// Magnitudes order as their bits do, with NaN above infinity. Compilers vectorise only this form.
float largest_magnitude(const float* items, size_t count) {
  int32_t largest = 0;
  for (size_t i = 0; i < count; ++i) largest = std::max(largest, same_bits<int32_t>(items[i]) & 0x7fffffff);
  return same_bits<float>(largest);
}

void check_index(const Tensor& tensor, size_t index) {
  if (!tensor.data || index >= tensor.count()) fail("the bundle's graphs do not fit its manifest");
}

}  // namespace

const TypeTraits& traits_of(int64_t onnx_type) {
  if (static_cast<uint64_t>(onnx_type) >= std::size(kTypes) || !kTypes[onnx_type].name) {
    fail("ONNX's type ", onnx_type, " is none that the trainer takes");
  }
  return kTypes[onnx_type];
}

size_t bytes_of(int onnx_type, const Dims& dims) {
  constexpr uint64_t kMost = std::min<uint64_t>(uint64_t{1} << 40, SIZE_MAX / 2);
  uint64_t bytes = traits_of(onnx_type).bytes;
  for (const int64_t size : dims) {
    if (static_cast<uint64_t>(size) > kMost / std::max<uint64_t>(bytes, 1)) {
      fail("the shape ", dims, size < 0 ? " has a negative size" : " is too large");
    }
    bytes *= size;
  }
  return bytes;
}

void Tensor::allocate() {
  value.reset();
  data = nullptr;
  storage.assign(bytes + kCacheLine, 0);
  data = storage.data() + -reinterpret_cast<uintptr_t>(storage.data()) % kCacheLine;
}

void Tensor::become_view_of(const Tensor& other) {
  if (data != other.data) value.reset();
  type = other.type;
  dims = other.dims;
  bytes = other.bytes;
  data = other.data;
}

double Tensor::get(size_t index) const {
  check_index(*this, index);
  return with_items(*this, [&](auto* items) { return as_double(items[index]); });
}

void Tensor::set(double number, size_t index) {
  check_index(*this, index);
  with_items(*this, [&](auto* items) { store(items[index], number); });
}

void Tensor::copy_from(const Tensor& source) {
  if (data && source.data && type == source.type && bytes == source.bytes) {
    std::memmove(data, source.data, bytes);
  } else {
    for (size_t i = 0; i < count(); ++i) set(source.get(i), i);
  }
}

double Range::check(const std::string& name, const Tensor& tensor) const {
  const size_t count = tensor.count();
  if (tensor.type == ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT) {
    const double largest = largest_magnitude(reinterpret_cast<const float*>(tensor.data), count);
    if (low < -largest && largest < high) return largest;
  }
  return with_items(tensor, [&](auto* items) {
    double largest = 0;
    for (size_t i = 0; i < count; ++i) {
      const double item = as_double(items[i]);
      if (!std::isfinite(item)) {
        if (std::isnan(item) ? takes_nan : item < 0 && takes_minus_infinity) continue;
        fail(quoted_name(name), " holds ", std::isnan(item) ? "NaN" : "infinity", ", which is not finite");
      }
      if ((item < low || item > high) && std::find(also.begin(), also.end(), item) == also.end()) {
        fail(quoted_name(name), " holds ", decimal(item), ", expected ", printable(expected));
      }
      largest = std::max(largest, std::abs(item));
    }
    return largest;
  });
}

}  // namespace poolgrad::trainer
