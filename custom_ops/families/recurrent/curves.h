// The activations, written once for single numbers and for vectors. `Math` has the type of either as Number,
// and the functions sigmoid, tanh, exp and softplus.
#pragma once

#include "families/recurrent/problem.h"

namespace poolgrad::recurrent {

template <class Math>
struct Point {
  typename Math::Number value, slope;
};

template <class Math, class Number>
Point<Math> unclipped_point(const Curve& curve, Number x) {
  const Number zero{}, one = zero + 1.0F, alpha = zero + curve.alpha;
  switch (curve.kind) {
    case Kind::Sigmoid: {
      const Number y = Math::sigmoid(x);
      return {y, y * (one - y)};
    }
    case Kind::Tanh: {
      const Number y = Math::tanh(x);
      return {y, one - y * y};
    }
    case Kind::Relu: return {x <= zero ? zero : x, x > zero ? one : zero};
    case Kind::Affine: return {alpha * x + curve.beta, alpha};
    case Kind::LeakyRelu: return {x > zero ? x : alpha * x, x > zero ? one : alpha};
    case Kind::ThresholdedRelu: return {x <= alpha ? zero : x, x > alpha ? one : zero};
    case Kind::ScaledTanh: {
      const Number y = Math::tanh(x * curve.beta);
      return {alpha * y, alpha * curve.beta * (one - y * y)};
    }
    case Kind::HardSigmoid: {
      const Number line = alpha * x + curve.beta, capped = line >= one ? one : line;
      return {line <= zero ? zero : capped, line > zero ? (line < one ? alpha : zero) : zero};
    }
    case Kind::Elu: {
      const Number grown = alpha * Math::exp(x > zero ? zero : x);
      return {x > zero ? x : grown - alpha, x > zero ? one : grown};
    }
    case Kind::Softsign: {
      const Number rest = one + (x < zero ? -x : x);
      return {x / rest, one / (rest * rest)};
    }
    case Kind::Softplus: break;
  }
  return {Math::softplus(x), Math::sigmoid(x)};
}

template <class Math, class Number>
Point<Math> clipped_point(const Curve& curve, Number x) {
  const Number zero{}, high = zero + curve.clip, low = -high;
  const Point<Math> point = unclipped_point<Math>(curve, x > high ? high : (x < low ? low : x));
  return {point.value, x > high ? zero : (x < low ? zero : point.slope)};
}

// The usual two need no call, and cost nothing for a slope that is not read.
template <class Math, class Number>
POOLGRAD_INLINE Point<Math> point_on(const Curve& curve, Number x) {
  if (curve.clip != 0) return clipped_point<Math>(curve, x);
  if (curve.kind == Kind::Sigmoid) {
    const Number y = Math::sigmoid(x);
    return {y, y * (1.0F - y)};
  }
  if (curve.kind != Kind::Tanh) return unclipped_point<Math>(curve, x);
  const Number y = Math::tanh(x);
  return {y, 1.0F - y * y};
}

}  // namespace poolgrad::recurrent
