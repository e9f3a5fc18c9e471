// Depthwise convolution on a tile of rows by vectors of channels. Each product takes one load, which is what
// a CPU can do at full speed, so no kernel size or stride needs a loop of its own.
#include "families/convolution/simd/loops.h"

namespace poolgrad::convolution::POOLGRAD_ISA {
namespace {

constexpr int kMostVectors = kLoadsComeFirst ? 1 : kRegisters / 8;

template <int RowCount, int VectorCount, bool IsPartial = false>
struct Tile {
  static constexpr int kRows = RowCount, kVectors = VectorCount;
  static constexpr bool kPartial = IsPartial;
};

template <int Height, class Body>
POOLGRAD_INLINE void along_channels(const Stencil& s, int64_t row, Body body) {
  int64_t c = 0;
  for (; c + kMostVectors * kL <= s.channels; c += kMostVectors * kL)
    body(Tile<Height, kMostVectors>{}, row, c);
  if constexpr (kMostVectors > 2) {
    for (; c + 2 * kL <= s.channels; c += 2 * kL) body(Tile<Height, 2>{}, row, c);
  }
  for (; c + kL <= s.channels; c += kL) body(Tile<Height, 1>{}, row, c);
  if (c < s.channels) body(Tile<Height, 1, true>{}, row, c);
}

template <class Body>
POOLGRAD_INLINE void for_each_tile(const Stencil& s, Body body) {
  int64_t row = 0;
  for (; row + kStencilRows <= s.rows; row += kStencilRows) along_channels<kStencilRows>(s, row, body);
  for (; row + 2 <= s.rows; row += 2) along_channels<2>(s, row, body);
  if (row < s.rows) along_channels<1>(s, row, body);
}

template <class T>
POOLGRAD_NOINLINE void apply_to_tile(const Stencil& s, int64_t row, int64_t c, const float* weights,
                                     Rows<float> result, Rows<const float> addend) {
  prefetch_ahead<T::kRows, T::kVectors>(s, row, c, {result.data, result.at});
  const int64_t tail = s.channels - c;
  const float* source[T::kRows];
  Floats sums[T::kRows][T::kVectors];
  POOLGRAD_UNROLL
  for (int i = 0; i < T::kRows; ++i) {
    source[i] = s.source.data + s.source.at[row + i] + c;
    POOLGRAD_UNROLL
    for (int j = 0; j < T::kVectors; ++j) sums[i][j] = Floats{};
  }
  for (const Segment& tap : s.taps) {
    POOLGRAD_UNROLL
    for (int j = 0; j < T::kVectors; ++j) {
      const Floats weight = load(weights + tap.b * s.weight_step + c + j * kL);
      POOLGRAD_UNROLL
      for (int i = 0; i < T::kRows; ++i) {
        sums[i][j] =
            multiply_add(load_some<T::kPartial>(source[i] + tap.a + j * kL, tail), weight, sums[i][j]);
      }
    }
  }
  POOLGRAD_UNROLL
  for (int i = 0; i < T::kRows; ++i) {
    float* to = result.data + result.at[row + i] + c;
    const float* from = addend.data ? addend.data + (addend.at ? addend.at[row + i] : 0) + c : nullptr;
    POOLGRAD_UNROLL
    for (int j = 0; j < T::kVectors; ++j) {
      if (from) sums[i][j] += load_some<T::kPartial>(from + j * kL, tail);
      store_some<T::kPartial>(to + j * kL, sums[i][j], tail);
    }
  }
}

template <class T>
POOLGRAD_NOINLINE void correlate_tile(const Stencil& s, int64_t row, int64_t c, Rows<const float> dy,
                                      float* sums) {
  prefetch_ahead<T::kRows, T::kVectors>(s, row, c, dy);
  const int64_t tail = s.channels - c, step = s.weight_step;
  const float* source[T::kRows];
  Floats gradients[T::kRows][T::kVectors];
  POOLGRAD_UNROLL
  for (int i = 0; i < T::kRows; ++i) {
    source[i] = s.source.data + s.source.at[row + i] + c;
    POOLGRAD_UNROLL
    for (int j = 0; j < T::kVectors; ++j)
      gradients[i][j] = load_some<T::kPartial>(dy.data + dy.at[row + i] + c + j * kL, tail);
  }
  for (const Segment& tap : s.taps) {
    const int64_t shift = tap.a;
    float* const to = sums + tap.b * step + c;
    POOLGRAD_UNROLL
    for (int j = 0; j < T::kVectors; ++j) {
      Floats sum = load_some<T::kPartial>(source[0] + shift + j * kL, tail) * gradients[0][j];
      POOLGRAD_UNROLL
      for (int i = 1; i < T::kRows; ++i)
        sum = multiply_add(load_some<T::kPartial>(source[i] + shift + j * kL, tail), gradients[i][j], sum);
      store(to + j * kL, load(to + j * kL) + sum);
    }
  }
}

}  // namespace

void apply_stencil(const Stencil& stencil, const float* weights, Rows<float> result,
                   Rows<const float> addend) {
  if (stencil.width > 1) return apply_group_stencil(stencil, weights, result, addend);
  for_each_tile(stencil, [&](auto tile, int64_t row, int64_t c) POOLGRAD_INLINED {
    apply_to_tile<decltype(tile)>(stencil, row, c, weights, result, addend);
  });
}

void correlate(const Stencil& stencil, Rows<const float> dy, float* sums) {
  if (stencil.width > 1) return correlate_groups(stencil, dy, sums);
  for_each_tile(stencil, [&](auto tile, int64_t row, int64_t c)
                             POOLGRAD_INLINED { correlate_tile<decltype(tile)>(stencil, row, c, dy, sums); });
}

}  // namespace poolgrad::convolution::POOLGRAD_ISA
