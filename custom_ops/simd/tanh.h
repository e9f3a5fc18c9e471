// The hyperbolic tangent of a vector.
#pragma once

#include "simd/functions.h"

namespace poolgrad::POOLGRAD_ISA {

POOLGRAD_INLINE Floats with_sign_of(Floats size, Floats x) {
  return (Floats)((Words)size | ((Words)x & 1U << 31));
}

// Near 0 the quotient would cancel, so a series takes over.
POOLGRAD_INLINE Floats hyperbolic_tangent(Floats x) {
  const Floats far = smaller(splat(10.0F), magnitude(x));
  const Floats series = far * polynomial(far * far, 1.0F, -0.3333328F, 0.13331431F, -0.053739157F,
                                         0.020637862F, -0.0057040425F);
  return with_sign_of(far < 0.625F ? series : 1.0F - 2.0F / (1.0F + bounded_exponential(far + far)), x);
}

}  // namespace poolgrad::POOLGRAD_ISA
