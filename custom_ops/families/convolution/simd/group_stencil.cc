// Convolution in groups of 4 or 8 channels, several of which share a vector. A vector of the source times one
// of weights gives terms for lanes that differ from its own by r, bit by bit. Each r is summed apart, over
// all taps, so lanes change places only once for each result.
#include "families/convolution/simd/loops.h"

namespace poolgrad::convolution::POOLGRAD_ISA {
namespace {

constexpr int kTurns = 4;  // values of r at a time
constexpr int kMostRows = kRegisters * 3 / 4 / kTurns;

template <int Distance>
POOLGRAD_INLINE Floats exchanged(Floats value) {
  return shuffle<Neighbours<Distance % kL>>(value, value);
}

// Calls body(Constant<rows>, Constant<is partial>, row, channel).
template <class Body>
POOLGRAD_INLINE void for_each_tile(const Stencil& s, Body body) {
  const auto along_channels = [&](auto height, int64_t row) POOLGRAD_INLINED {
    int64_t c = 0;
    for (; c + kL <= s.channels; c += kL) body(height, Constant<0>{}, row, c);
    if (c < s.channels) body(height, Constant<1>{}, row, c);
  };
  int64_t row = 0;
  for (; row + kMostRows <= s.rows; row += kMostRows) along_channels(Constant<kMostRows>{}, row);
  for (; row < s.rows; ++row) along_channels(Constant<1>{}, row);
}

template <int Height, bool Partial>
POOLGRAD_INLINE void load_rows(Floats (&values)[Height], const float* const (&rows)[Height], int64_t shift,
                               int64_t tail) {
  POOLGRAD_UNROLL
  for (int i = 0; i < Height; ++i) {
    values[i] = load_some<Partial>(rows[i] + shift, tail);
    keep_in_register(values[i]);
  }
}

template <int Height, bool Partial>
POOLGRAD_NOINLINE void apply_to_tile(const Stencil& s, int64_t row, int64_t c, const float* weights,
                                     Rows<float> result, Rows<const float> addend) {
  if (c % kLineFloats == 0) prefetch_ahead<Height, 1>(s, row, c, {result.data, result.at});
  const int64_t tail = s.channels - c, step = s.weight_step, tap_step = s.width * step;
  const float* source[Height];
  Floats totals[Height];
  POOLGRAD_UNROLL
  for (int i = 0; i < Height; ++i) {
    source[i] = s.source.data + s.source.at[row + i] + c;
    totals[i] = addend.data ? load_some<Partial>(addend.data + (addend.at ? addend.at[row + i] : 0) + c, tail)
                            : Floats{};
  }
  for (int64_t first = 0; first < s.width; first += kTurns) {
    Floats sums[Height][kTurns] = {};
    for (const Segment& tap : s.taps) {
      Floats values[Height];
      load_rows<Height, Partial>(values, source, tap.a, tail);
      const float* own = weights + tap.b * tap_step + first * step + c;
      POOLGRAD_UNROLL
      for (int r = 0; r < kTurns; ++r) {
        Floats weight = load(own + r * step);
        keep_in_register(weight);
        POOLGRAD_UNROLL
        for (int i = 0; i < Height; ++i) sums[i][r] = multiply_add(values[i], weight, sums[i][r]);
      }
    }
    POOLGRAD_UNROLL
    for (int i = 0; i < Height; ++i) {
      const Floats sum =
          (sums[i][0] + exchanged<1>(sums[i][1])) + (exchanged<2>(sums[i][2]) + exchanged<3>(sums[i][3]));
      totals[i] += first == 0 ? sum : exchanged<kTurns>(sum);
    }
  }
  POOLGRAD_UNROLL
  for (int i = 0; i < Height; ++i) store_some<Partial>(result.data + result.at[row + i] + c, totals[i], tail);
}

template <int Height, bool Partial>
POOLGRAD_NOINLINE void correlate_tile(const Stencil& s, int64_t row, int64_t c, Rows<const float> dy,
                                      float* sums) {
  if (c % kLineFloats == 0) prefetch_ahead<Height, 1>(s, row, c, dy);
  const int64_t tail = s.channels - c, step = s.weight_step, tap_step = s.width * step;
  const float* source[Height];
  POOLGRAD_UNROLL
  for (int i = 0; i < Height; ++i) source[i] = s.source.data + s.source.at[row + i] + c;
  for (int64_t first = 0; first < s.width; first += kTurns) {
    Floats gradients[kTurns][Height];
    POOLGRAD_UNROLL
    for (int i = 0; i < Height; ++i) {
      const Floats own = load_some<Partial>(dy.data + dy.at[row + i] + c, tail);
      gradients[0][i] = first == 0 ? own : exchanged<kTurns>(own);
      gradients[1][i] = exchanged<1>(gradients[0][i]);
      gradients[2][i] = exchanged<2>(gradients[0][i]);
      gradients[3][i] = exchanged<3>(gradients[0][i]);
    }
    for (const Segment& tap : s.taps) {
      Floats values[Height];
      load_rows<Height, Partial>(values, source, tap.a, tail);
      float* const to = sums + tap.b * tap_step + first * step + c;
      POOLGRAD_UNROLL
      for (int r = 0; r < kTurns; ++r) {
        Floats sum = values[0] * gradients[r][0];
        POOLGRAD_UNROLL
        for (int i = 1; i < Height; ++i) sum = multiply_add(values[i], gradients[r][i], sum);
        store(to + r * step, load(to + r * step) + sum);
      }
    }
  }
}

}  // namespace

void apply_group_stencil(const Stencil& stencil, const float* weights, Rows<float> result,
                         Rows<const float> addend) {
  for_each_tile(stencil, [&](auto height, auto partial, int64_t row, int64_t c) POOLGRAD_INLINED {
    apply_to_tile<height.value, partial.value>(stencil, row, c, weights, result, addend);
  });
}

void correlate_groups(const Stencil& stencil, Rows<const float> dy, float* sums) {
  for_each_tile(stencil, [&](auto height, auto partial, int64_t row, int64_t c) POOLGRAD_INLINED {
    correlate_tile<height.value, partial.value>(stencil, row, c, dy, sums);
  });
}

}  // namespace poolgrad::convolution::POOLGRAD_ISA
