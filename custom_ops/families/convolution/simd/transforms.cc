// Winograd's transforms along one axis, derived from their points while compiling.
//
// With V(n) the matrix that evaluates a polynomial of n coefficients at the points, and B the one whose rows
// are the points' Lagrange polynomials, a tile's results are V(outputs)' [(V(taps) w / scale) * (B x)].
#include "families/convolution/simd/loops.h"

namespace poolgrad::convolution::POOLGRAD_ISA {
namespace {

constexpr int kFewestPoints = 4, kMostPoints = 8;

// The points are these with both signs, then 0 if their number is even, and then infinity. Each set has about
// the least error growth for its size: half that of the usual 1 and 2 for six points.
constexpr double kMagnitudes[][3] = {
    {1}, {0.4375, 1.25}, {0.6875, 1.5}, {0.375, 0.875, 1.625}, {0.5625, 1, 1.75}};

constexpr int pairs_in(int points) { return (points - 1) / 2; }

constexpr double point(int points, int i) {
  return i / 2 < pairs_in(points) ? kMagnitudes[points - kFewestPoints][i / 2] * (i % 2 == 0 ? 1 : -1) : 0;
}

// A row for each point. The two rows of a pair differ only in the signs of their odd columns.
struct Matrix {
  double at[kMostPoints][kMostPoints];
};

constexpr Matrix lagrange(int points) {
  Matrix m{};
  for (int i = 0; i < points; ++i) {
    double (&row)[kMostPoints] = m.at[i];
    row[0] = i < 2 * pairs_in(points) && i % 2 == 1 && points % 2 == 1 ? -1 : 1;
    for (int j = 0; j < points - 1; ++j) {
      if (j == i) continue;
      for (int k = points - 1; k >= 0; --k) row[k] = (k > 0 ? row[k - 1] : 0) - point(points, j) * row[k];
    }
  }
  return m;
}

constexpr Matrix evaluation(int points, int length, bool scaled) {
  Matrix m{};
  const Matrix polynomials = lagrange(points);
  for (int i = 0; i < points - 1; ++i) {
    double scale = 0;
    for (int k = points - 1; k >= 0; --k) scale = scale * point(points, i) + polynomials.at[i][k];
    for (int k = 0; k < length; ++k)
      m.at[i][k] = k > 0 ? m.at[i][k - 1] * point(points, i) : scaled ? 1 / scale : 1;
  }
  m.at[points - 1][length - 1] = 1;
  return m;
}

// A sum whose factors are known while compiling, so that 0 and 1 cost nothing.
struct Sum {
  POOLGRAD_INLINED void add(double factor, Floats term) {
    if (factor == 0) return;
    const Floats weight = splat(static_cast<float>(factor));
    value = is_empty      ? (factor == 1 ? term : weight * term)
            : factor == 1 ? value + term
                          : multiply_add(weight, term, value);
    is_empty = false;
  }

  Floats value{};
  bool is_empty = true;
};

enum Kind { kLagrange, kPlain, kScaled };

template <int Points, int Length, Kind Which>
constexpr Matrix kMatrix =
    Which == kLagrange ? lagrange(Points) : evaluation(Points, Length, Which == kScaled);

template <int Points, int Length, Kind Which>
struct ToPoints {
  static constexpr int kInputs = Length, kOutputs = Points;
  static constexpr bool kAdds = false;

  POOLGRAD_INLINED static void apply(const Floats* in, Floats* out) {
    constexpr const Matrix& m = kMatrix<Points, Length, Which>;
    POOLGRAD_UNROLL
    for (int i = 0; i < Points; ++i) {
      const bool is_paired = i < 2 * pairs_in(Points);
      if (is_paired && i % 2 == 1) continue;
      Sum even, odd;
      POOLGRAD_UNROLL
      for (int k = Length - 1; k >= 0; --k) (is_paired && k % 2 == 1 ? odd : even).add(m.at[i][k], in[k]);
      out[i] = is_paired ? even.value + odd.value : even.value;
      if (is_paired) out[i + 1] = even.value - odd.value;
    }
  }
};

template <int Points, int Length, Kind Which>
struct FromPoints {
  static constexpr int kInputs = Points, kOutputs = Length;
  static constexpr bool kAdds = Which == kPlain;

  POOLGRAD_INLINED static void apply(const Floats* in, Floats* out) {
    constexpr const Matrix& m = kMatrix<Points, Length, Which>;
    constexpr int kPaired = 2 * pairs_in(Points);
    POOLGRAD_UNROLL
    for (int k = 0; k < Length; ++k) {
      Sum sum;
      POOLGRAD_UNROLL
      for (int i = kPaired; i < Points; ++i) sum.add(m.at[i][k], in[i]);
      POOLGRAD_UNROLL
      for (int i = 0; i < kPaired; i += 2)
        sum.add(m.at[i][k], k % 2 == 0 ? in[i] + in[i + 1] : in[i] - in[i + 1]);
      out[k] = sum.value;
    }
  }
};

alignas(64) constexpr float kZeros[kMostInLines] = {};

template <class Map>
void transform(const Lines& l) {
  alignas(64) float unwanted[kMostInLines];
  const int64_t count = l.count, lines = l.lines;
  const bool adds = Map::kAdds && l.addend.data;
  for (int64_t line = 0; line < lines; ++line) {
    const float *from[Map::kInputs], *addend[Map::kOutputs];
    float* to[Map::kOutputs];
    POOLGRAD_UNROLL
    for (int i = 0; i < Map::kInputs; ++i) {
      const int64_t at = l.from.at[line * Map::kInputs + i];
      from[i] = at == kOutside ? kZeros : l.from.data + at;
    }
    POOLGRAD_UNROLL
    for (int i = 0; i < Map::kOutputs; ++i) {
      const int64_t at = l.to.at[i * lines + line];
      to[i] = at == kOutside ? unwanted : l.to.data + at;
      addend[i] = !adds || at == kOutside ? kZeros : l.addend.data + (l.addend.at ? at : 0);
    }
    const auto step = [&](auto partial, int64_t c) POOLGRAD_INLINED {
      Floats in[Map::kInputs], out[Map::kOutputs];
      POOLGRAD_UNROLL
      for (int i = 0; i < Map::kInputs; ++i) in[i] = load_some<partial.value>(from[i] + c, count - c);
      Map::apply(in, out);
      POOLGRAD_UNROLL
      for (int i = 0; i < Map::kOutputs; ++i) {
        if (adds) out[i] += load_some<partial.value>(addend[i] + c, count - c);
        store_some<partial.value>(to[i] + c, out[i], count - c);
      }
    };
    int64_t c = 0;
    if (l.ahead != 0) {
      for (int64_t at = 0; at < count; at += kLineFloats) {
        POOLGRAD_UNROLL
        for (int i = 0; i < (Map::kAdds ? Map::kOutputs : Map::kInputs); ++i) {
          prefetch(Map::kAdds ? to[i] : from[i], at + l.ahead);
          if (adds) prefetch(addend[i], at + l.ahead);
        }
      }
    }
    for (; c + kL <= count; c += kL) step(Constant<0>{}, c);
    if (c < count) step(Constant<1>{}, c);
  }
}

template <int Outputs, int Taps, int Points = Outputs + Taps - 1>
constexpr Filter filter(double error_growth) {
  return {Outputs,
          Taps,
          error_growth,
          transform<ToPoints<Points, Points, kLagrange>>,
          transform<ToPoints<Points, Taps, kScaled>>,
          transform<FromPoints<Points, Outputs, kPlain>>,
          transform<ToPoints<Points, Outputs, kPlain>>,
          transform<FromPoints<Points, Taps, kScaled>>};
}

}  // namespace

// The growth is the root of the summed squares of the factors on a result's products, at its worst.
constexpr Filter kFilters[] = {filter<2, 3>(1.4), filter<3, 3>(1.8), filter<4, 3>(2.7),
                               filter<5, 3>(4.3), filter<6, 3>(6.7), filter<3, 5>(4.3),
                               filter<4, 5>(6.0), filter<2, 7>(7.8), {}};

}  // namespace poolgrad::convolution::POOLGRAD_ISA
