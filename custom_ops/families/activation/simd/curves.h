// The activation functions on vectors. Each has value(x), and gradient(x, dy), which is dy times the slope.
#pragma once

#include "families/activation/problem.h"
#include "simd/functions.h"

namespace poolgrad::activation::POOLGRAD_ISA {

struct Identity {
  POOLGRAD_INLINED static Floats value(Floats x) { return x; }
  POOLGRAD_INLINED static Floats gradient(Floats /*x*/, Floats dy) { return dy; }
};

struct Rectifier {
  explicit Rectifier(Kind kind) : ceiling(kind == Kind::Relu6 ? 6 : __builtin_nanf("")) {}

  POOLGRAD_INLINED Floats value(Floats x) const { return clamped(x, 0, ceiling); }
  POOLGRAD_INLINED Floats gradient(Floats x, Floats dy) const {
    return ((x <= 0.0F) | (x >= ceiling)) ? Floats{} : dy;
  }

  float ceiling;  // NaN for none, since not even inf reaches that
};

struct Leaky {
  POOLGRAD_INLINED Floats value(Floats x) const { return gradient(x, x); }
  POOLGRAD_INLINED Floats gradient(Floats x, Floats dy) const { return x > 0.0F ? dy : dy * slope; }

  float slope;
};

struct HardSwish {
  POOLGRAD_INLINED static Floats value(Floats x) {
    return larger(splat(-3.0F), x) * clamped((x + 3.0F) * (1.0F / 6), 0, 1);
  }
  POOLGRAD_INLINED static Floats gradient(Floats x, Floats dy) {
    const Floats passed = x >= 3.0F ? dy : dy * ((x + 1.5F) * (1.0F / 3));
    return x <= -3.0F ? Floats{} : passed;
  }
};

// x * sigmoid(t), where t is alpha * x, or gelu_tanh's cubic.
template <bool Cubic>
struct Sigmoidal {
  static constexpr float kLinear = kGeluLinear, kCubic = kGeluCubic;

  POOLGRAD_INLINED Floats value(Floats x) const {
    const Floats minus_t = exponent(negated(x));
    return minus_t > -kLeastExponent ? Floats{} : x * (1.0F / (1.0F + bounded_exponential(minus_t)));
  }

  POOLGRAD_INLINED Floats gradient(Floats x, Floats dy) const {
    const Floats u = negated(x), minus_t = exponent(u);
    const Floats odds = bounded_exponential(minus_t), level = 1.0F / (1.0F + odds);
    const Floats growth = Cubic ? u * polynomial(u * u, kLinear, 3 * kCubic) : u;
    const Floats slope = multiply_add(-growth * level, odds * level, level);
    return dy * (minus_t > -kLeastExponent ? Floats{} : slope);
  }

  // The clamp keeps t within 77, where the sigmoid is long flat.
  POOLGRAD_INLINED Floats negated(Floats x) const {
    return Cubic ? clamped(-x, -9.5F, 9.5F) : clamped(x * -alpha, -77, 77);
  }
  POOLGRAD_INLINED static Floats exponent(Floats u) {
    return Cubic ? u * polynomial(u * u, kLinear, kCubic) : u;
  }

  float alpha;
};

struct Gelu {
  POOLGRAD_INLINED static Floats value(Floats x) {
    const Floats far = distance(x);
    return multiply_add(-far * tail_over_bell(far), bell(far), larger(Floats{}, x));
  }
  POOLGRAD_INLINED static Floats gradient(Floats x, Floats dy) {
    const Floats far = distance(x);
    const Floats left = bell(far) * multiply_add(far, splat<float>(-kPeakDensity), tail_over_bell(far));
    return dy * (x > 0.0F ? 1.0F - left : left);
  }

  // From 12 on, the bell is exactly 0.
  POOLGRAD_INLINED static Floats distance(Floats x) { return smaller(splat(12.0F), magnitude(x)); }
  POOLGRAD_INLINED static Floats bell(Floats x) { return exponential(x * x * -0.5F); }

  // The normal distribution's mass beyond x, over exp(-x^2 / 2). A fit, within 6e-7 of the value.
  POOLGRAD_INLINED static Floats tail_over_bell(Floats x) {
    const Floats t = 1.0F / polynomial(x, 1.0F, 0.26F);
    return t * polynomial(t, 0.103460905F, 0.107816041F, 0.0704387347F, 0.173018078F, -0.114574629F,
                          0.2341043F, -0.0742631745F);
  }
};

// With e = exp(x), the gate tanh(log(1 + e)) is e (e + 2) / (e (e + 2) + 2).
struct Mish {
  POOLGRAD_INLINED static Floats value(Floats x) {
    const Floats e = bounded_exponential(bounded(x)), odds = e * (e + 2.0F);
    return x < kLeastExponent ? Floats{} : x * (odds / (odds + 2.0F));
  }
  POOLGRAD_INLINED static Floats gradient(Floats x, Floats dy) {
    const Floats u = bounded(x), e = bounded_exponential(u), odds = e * (e + 2.0F),
                 share = 1.0F / (odds + 2.0F);
    const Floats above = multiply_add(4.0F * u * share, e * (e + 1.0F), odds);
    return dy * (x < kLeastExponent ? Floats{} : x > 20.0F ? splat(1.0F) : above * share);
  }

  // From 20 on, the gate is exactly 1.
  POOLGRAD_INLINED static Floats bounded(Floats x) { return clamped(x, kLeastExponent, 20); }
};

// Calls body(curve).
template <class Body>
POOLGRAD_INLINE void with_curve(Function function, const Body& body) {
  switch (function.kind) {
    case Kind::None: return body(Identity{});
    case Kind::Relu:
    case Kind::Relu6: return body(Rectifier(function.kind));
    case Kind::LeakyRelu: return body(Leaky{function.alpha});
    case Kind::Silu: return body(Sigmoidal<false>{function.alpha});
    case Kind::HardSwish: return body(HardSwish{});
    case Kind::Gelu: return body(Gelu{});
    case Kind::GeluTanh: return body(Sigmoidal<true>{1});
    case Kind::Mish: return body(Mish{});
  }
}

// Over a range of arrays, of which any may be the same. `gate` and `d_gate` may be null.
void apply(Function function, Range range, const float* x, const float* gate, float* y);
void apply_gradient(Function function, Range range, const float* dy, const float* x, const float* gate,
                    float* dx, float* d_gate);

}  // namespace poolgrad::activation::POOLGRAD_ISA
