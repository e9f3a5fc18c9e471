// The checks that every operator with dropout makes.
#pragma once

#include "core/operator.h"

namespace poolgrad::dropout {

inline float read_ratio(const Attributes& attributes) {
  const float ratio = attributes.real("ratio");
  if (ratio < 0 || ratio >= 1) fail("ratio is ", decimal(ratio), ", expected at least 0 and less than 1");
  return ratio;
}

inline void check_key(const Shape& key, float ratio) {
  if (ratio > 0 || key != absent()) check_shape("key", key, {4});
}

}  // namespace poolgrad::dropout
