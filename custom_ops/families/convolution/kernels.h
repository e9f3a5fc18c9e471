// The kernels that the family's operators list, and what their definitions share.
#pragma once

#include "core/operator.h"
#include "families/convolution/problem.h"

namespace poolgrad::convolution {

POOLGRAD_DECLARE_BUILDS(depthwise, Problem)
POOLGRAD_DECLARE_BUILDS(int16, Problem)
POOLGRAD_DECLARE_BUILDS(winograd, Problem)
POOLGRAD_DECLARE_BUILDS(direct, Problem)

Plan* general(const Problem& problem, const Tuning& tuning);

// Those that form every product as it stands. Their dW also takes X in bfloat16.
inline std::vector<Kernel<Problem>> plain_kernels() {
  return {POOLGRAD_BUILDS(int16), POOLGRAD_BUILDS(direct), {"general", {general}}};
}

inline Attribute precision() { return {"precision", "float32"}; }

// The types that quantised weights and their zeros may have.
constexpr std::pair<ElementType, ElementType> kQuantizedTypes[] = {{ElementType::UInt8, ElementType::UInt8},
                                                                   {ElementType::UInt8, ElementType::Float32},
                                                                   {ElementType::Int8, ElementType::Float32}};

inline Attributes level_attributes_and(Attributes others) {
  others.insert(others.end(), {{"bits", 8}, {"columns", 1}, {"block_rows", 1}, {"block_columns", 1}});
  return others;
}

// The arithmetic that a node's attributes and the environment allow.
class Arithmetic {
 public:
  explicit Arithmetic(const Attributes& attributes);
  void allow_in(Problem& problem) const;

 private:
  bool allows_winograd_;
  Int16 int16_ = Int16::Never;
  int64_t most_lanes_;
};

inline Addend checked_addend(const Shape& addend, const Shape& result) {
  if (addend == absent()) return Addend::None;
  if (addend == Shape{result.back()}) return Addend::Bias;
  if (addend == result) return Addend::Full;
  fail("Addend has shape ", addend, ", expected [0], [", result.back(), "] or the result's ", result);
}

}  // namespace poolgrad::convolution
