// Tells onnxruntime which outputs may take over an input's buffer.
#pragma once

#include <array>
#include <utility>

#include "core/operator.h"
#include "host/ort_abi.h"

namespace poolgrad {

// onnxruntime reads the pairs only from an op of this version, and refuses an op newer than itself.
constexpr uint32_t kInPlaceVersion = 18;

constexpr size_t kMostOperators = 96;

inline size_t list_pairs(const Operator& op, int** inputs, int** outputs) {
  const size_t count = op.in_place.size();
  *inputs = new (std::nothrow) int[2 * count];
  if (!*inputs) return 0;
  *outputs = *inputs + count;
  for (size_t i = 0; i < count; ++i) {
    (*inputs)[i] = op.in_place[i].input;
    (*outputs)[i] = op.in_place[i].output;
  }
  return count;
}

// The callback is not told which op is meant, so each operator needs a function of its own.
template <size_t... Index>
constexpr auto pair_listers(std::index_sequence<Index...> /*indices*/) {
  return std::array<decltype(OrtCustomOp::GetMayInplace), sizeof...(Index)>{
      [](int** inputs, int** outputs) { return list_pairs(operators()[Index], inputs, outputs); }...};
}

// The alias map is never offered: it shares a buffer even while other nodes still read it.
inline void offer_in_place(OrtCustomOp& description, const Operator& op) {
  if (op.in_place.empty()) return;
  static constexpr auto kListers = pair_listers(std::make_index_sequence<kMostOperators>{});
  description.GetMayInplace = kListers.at(&op - operators().data());
  description.ReleaseMayInplace = [](int* inputs, int* /*outputs*/) { delete[] inputs; };
}

}  // namespace poolgrad
