// Keeps onnxruntime from holding a dead tensor's buffer until another of its shape comes, which its C API
// cannot turn off. A node with the attribute `last_reads` gives each output a shape that no other has, by a
// tag on its first size. An output that may take over an input which dies here gets that input's tags.
#pragma once

#include <charconv>
#include <string>
#include <vector>

#include "core/operator.h"

namespace poolgrad {

// One bit for each input that no later node reads.
inline constexpr char kLastReads[] = "last_reads";

// A size as shape inference sees it: a number, or if that is negative a symbol.
struct InferredSize {
  int64_t number;
  std::string symbol;
  bool operator==(const InferredSize& other) const {
    return number == other.number && symbol == other.symbol;
  }
};
using InferredShape = std::vector<InferredSize>;

inline InferredSize tagged(const InferredSize& size, const std::string& tag) {
  return {kUnknown, "\t" + tag + (size.number < 0 ? "\t" + size.symbol : "=" + std::to_string(size.number))};
}

inline InferredShape untagged(InferredShape shape) {
  for (auto& [number, symbol] : shape) {
    const size_t end = symbol.find_first_of("\t=", 1);
    if (end == std::string::npos || symbol[0] != '\t') continue;
    if (symbol[end] == '=') std::from_chars(symbol.data() + end + 1, symbol.data() + symbol.size(), number);
    symbol = number < 0 ? symbol.substr(end + 1) : "";
  }
  return shape;
}

inline InferredShape own_shape(const Operator& op, const std::vector<InferredShape>& inputs,
                               int64_t last_reads, size_t output, InferredShape shape,
                               const std::string& tag) {
  for (const InPlace& pair : op.in_place) {
    const auto input = static_cast<size_t>(pair.input);
    const bool dies = input < inputs.size() && input < 63 && (last_reads >> input & 1);
    if (static_cast<size_t>(pair.output) == output && dies && untagged(inputs[input]) == shape)
      return inputs[input];
  }
  shape[0] = tagged(shape[0], tag);
  return shape;
}

}  // namespace poolgrad
