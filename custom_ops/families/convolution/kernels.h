// The kernels that the family's operators list, and what their definitions share.
#pragma once

#include "core/operator.h"
#include "families/convolution/problem.h"

namespace poolgrad::convolution {

POOLGRAD_DECLARE_BUILDS(depthwise, Problem)
POOLGRAD_DECLARE_BUILDS(winograd, Problem)
POOLGRAD_DECLARE_BUILDS(direct, Problem)

Plan* general(const Problem& problem, const Tuning& tuning);

inline Attribute precision() { return {"precision", "float32"}; }
inline bool is_mixed(const Attributes& attributes) {
  return attributes.choice("precision", {"float32", "mixed"}) == 1;
}

inline Addend checked_addend(const Shape& addend, const Shape& result) {
  if (addend == absent()) return Addend::None;
  if (addend == Shape{result.back()}) return Addend::Bias;
  if (addend == result) return Addend::Full;
  fail("Addend has shape ", addend, ", expected [0], [", result.back(), "] or the result's ", result);
}

}  // namespace poolgrad::convolution
