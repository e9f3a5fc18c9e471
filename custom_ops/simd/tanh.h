// The hyperbolic tangent of a vector.
#pragma once

#include "simd/functions.h"

namespace poolgrad::POOLGRAD_ISA {

// Near 0 the quotient would cancel, so the series takes over.
POOLGRAD_INLINE Floats hyperbolic_tangent(Floats x) {
  const Floats series = x * polynomial(x * x, 1.0F, -1.0F / 3, 2.0F / 15, -17.0F / 315);
  return magnitude(x) < 0.25F ? series : 1.0F - 2.0F / (1.0F + bounded_exponential(clamped(x + x, -80, 80)));
}

}  // namespace poolgrad::POOLGRAD_ISA
