// Elementary functions for every float32, denormal and infinite ones too, within a few units of the last
// place.
#pragma once

#include "simd/tanh.h"

namespace poolgrad::elementwise::POOLGRAD_ISA {

constexpr float kInfinity = __builtin_inff();

POOLGRAD_INLINE Floats rounded_down(Floats x) {
  constexpr float kWhole = 0x1p23F;  // from here on there are no fractions
  const Floats nearest = with_sign_of(magnitude(x) + kWhole - kWhole, x);
  return magnitude(x) < kWhole ? (nearest > x ? nearest - 1.0F : nearest) : x;
}

// The power of two comes in two factors, since it may be beyond float32 where the result is not.
POOLGRAD_INLINE Floats exp(Floats x) {
  constexpr float kRounder = 0x1.8p23F, kLeast = -104;
  // An underflow to 0 is slow on some CPUs, and masked scores would give many.
  const Floats bounded = x < kLeast ? Floats{} : smaller(splat(89.0F), x);
  const Floats rounded = multiply_add(bounded, splat(1.44269504F), splat(kRounder)),
               doublings = rounded - kRounder;
  const Floats rest =
      multiply_add(doublings, splat(-1.42860677e-6F), multiply_add(doublings, splat(-0x1.62e4p-1F), bounded));
  const Floats series =
      polynomial(rest, 1.0F, 1.0F, 0.5F, 0.16666509F, 0.041666247F, 0.008369865F, 0.0013947593F);
  const auto all = (Ints<float>)((Words)rounded - (Words)splat(kRounder));
  const auto half = (Words)(all >> 1);
  const Floats result = series * (Floats)((half + 127) << 23) * (Floats)(((Words)all - half + 127) << 23);
  return x < kLeast ? Floats{} : result;
}

// log((1 + s) / (1 - s)) for |s| up to 1/3.
POOLGRAD_INLINE Floats log_of_ratio(Floats s) {
  return s * polynomial(s * s, 2.0F, 0.6666641F, 0.40021792F, 0.27998173F, 0.2802764F);
}

POOLGRAD_INLINE Floats log(Floats x) {
  const auto is_denormal = x < 0x1p-126F;
  const auto bits = (Words)(is_denormal ? x * 0x1p23F : x);
  const auto power = (Ints<float>)(bits - (Words)splat(0.70710678F)) >> 23;
  const auto mantissa = (Floats)(bits - ((Words)power << 23));
  const Floats doublings = __builtin_convertvector(is_denormal ? power - 23 : power, Floats);
  const Floats result =
      multiply_add(doublings, splat(0.693147181F), log_of_ratio((mantissa - 1.0F) / (mantissa + 1.0F)));
  const Floats beyond = x == 0.0F ? splat(-kInfinity) : (x > 0.0F ? x : splat(__builtin_nanf("")));
  return ((x > 0.0F) & (x < kInfinity)) ? result : beyond;
}

POOLGRAD_INLINE Floats sigmoid(Floats x) {
  const Floats odds = exp(-magnitude(x));
  return (x < 0.0F ? odds : splat(1.0F)) / (1.0F + odds);
}

POOLGRAD_INLINE Floats softplus(Floats x) {
  const Floats small = exp(-magnitude(x));
  return larger(Floats{}, x) + log_of_ratio(small / (small + 2.0F));
}

POOLGRAD_INLINE Floats erf(Floats x) {
  const Floats far = smaller(splat(4.0F), magnitude(x));
  const Floats series = far * polynomial(far * far, 1.1283791F, -0.37612626F, 0.11283597F, -0.026854329F,
                                         0.005189312F, -0.0008018855F, 7.8824974e-05F);
  const Floats tail =
      bounded_exponential(polynomial(far, -0.0012331266F, -1.1235051F, -0.64400876F, -0.09811829F,
                                     0.019515727F, -0.0023879611F, 0.00013195934F));
  return with_sign_of(far < 1.0F ? series : 1.0F - tail, x);
}

}  // namespace poolgrad::elementwise::POOLGRAD_ISA
