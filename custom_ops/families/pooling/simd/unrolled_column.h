// One column of a gradient, for a class of window that is known at compile time.
//
// A vector holds neighbouring windows of one row of dY. What they give to the cells under them is summed in
// registers: one vector for each row of the window and each remainder of a cell by the stride. Going down the
// column, each row of dY finishes as many rows of dX as the stride, which are then interleaved and stored
// once.
#pragma once

#include "simd/memory.h"

namespace poolgrad::pooling::POOLGRAD_ISA {

// Height, then width. `Phase` is the left padding's remainder by the stride.
template <int Rows, int RowStride, int Taps, int Stride, int Phase>
struct WindowClass {
  static constexpr int kRows = Rows, kRowStride = RowStride, kTaps = Taps, kStride = Stride, kPhase = Phase;
  static constexpr bool kOverlaps = Rows > RowStride || Taps > Stride;

  // Cell Stride * i + remainder(tap) of a column is under that tap of its window i + shift(tap).
  static constexpr int remainder(int tap) { return (tap - Phase + Stride) % Stride; }
  static constexpr int shift(int tap) { return (remainder(tap) + Phase - tap) / Stride; }
};

// A slice of dX along the depth, and the one slice of dY that feeds it.
struct Slice {
  int32_t dy_offset;  // -1: none
  int32_t position;   // of the slice's first tap
};

// Offsets are from the start of the tile.
struct Column {
  const Slice* slices;
  int64_t slice_count;
  int64_t dx_offset, dx_pitch, dx_rows;
  int64_t dy_offset, dy_pitch, dy_rows;
  int64_t first_row;     // of dX, under the first row of dY's first tap; never positive if there is one
  int64_t first_window;  // the column's number in its row, and the range of those that the tile holds
  Range windows;
};

// The next tile's memory.
struct NextTile {
  Prefetch dy, positions, dx;
};

// For each tap, which lanes have a window to take it from. The others would read a neighbouring row.
template <class Class, class Lane>
POOLGRAD_INLINE auto has_window(const Column& column, int tap) {
  const int64_t first = column.first_window + Class::shift(tap);
  const auto lanes = lane_numbers<Lane>();
  const auto bound = [&](int64_t window) {
    return static_cast<Lane>(min(max(window - first, 0), kLanes<Lane>));
  };
  return (lanes >= bound(column.windows.begin)) & (lanes < bound(column.windows.end));
}

// An average's dY, already scaled.
template <class Class, class T>
struct AverageSource {
  using Sum = Floats;
  using Dy = float;
  static constexpr bool kHasPositions = false;

  POOLGRAD_INLINE AverageSource(const Column& column, const float* dy, const uint8_t*) : dy_(dy) {
    for (int tap = 0; tap < Class::kTaps; ++tap) present_[tap] = has_window<Class, int32_t>(column, tap);
  }

  POOLGRAD_INLINE void start(const Slice&) {}

  POOLGRAD_INLINE Sum share(int64_t offset, int, int tap) const {
    return (Sum)(present_[tap] & (Ints<float>)load(dy_ + offset + Class::shift(tap)));
  }

  POOLGRAD_INLINE Sum add_share(Sum sum, int64_t offset, int row, int tap) const {
    return sum + share(offset, row, tap);
  }

 private:
  const float* dy_;
  Ints<float> present_[Class::kTaps];
};

// A maximum's dY and positions. Where windows do not overlap nothing is summed, so half types stay as they
// are.
template <class Class, class T>
struct MaxSource {
  static constexpr bool kCopiesBits = !Class::kOverlaps && sizeof(T) == 2;
  using Lane = std::conditional_t<kCopiesBits, int16_t, int32_t>;
  using Sum = std::conditional_t<kCopiesBits, Vec<int16_t>, Floats>;
  using Dy = T;
  static constexpr bool kHasPositions = true;

  POOLGRAD_INLINE MaxSource(const Column& column, const T* dy, const uint8_t* positions)
      : dy_(dy), positions_(positions) {
    for (int tap = 0; tap < Class::kTaps; ++tap) {
      bias_[tap] =
          has_window<Class, Lane>(column, tap) ? splat(static_cast<Lane>(-tap)) : splat<Lane>(kAbsent);
    }
  }

  POOLGRAD_INLINE void start(const Slice& slice) {
    if (slice.position == first_position_) return;
    for (Vec<Lane>& bias : bias_) bias += splat<Lane>(first_position_ - slice.position);
    first_position_ = slice.position;
  }

  POOLGRAD_INLINE Sum share(int64_t offset, int row, int tap) const {
    return keep(wins(offset, row, tap), values(offset, tap));
  }

  POOLGRAD_INLINE Sum add_share(Sum sum, int64_t offset, int row, int tap) const {
    return add_where(wins(offset, row, tap), sum, values(offset, tap));
  }

 private:
  // Added to a position, this makes it match no tap.
  static constexpr Lane kAbsent = 1024;

  POOLGRAD_INLINE auto wins(int64_t offset, int row, int tap) const {
    const Vec<Lane> positions = load_bytes<Lane>(positions_ + offset + Class::shift(tap));
    return positions + bias_[tap] == splat<Lane>(row * Class::kTaps);
  }

  POOLGRAD_INLINE Sum values(int64_t offset, int tap) const {
    if constexpr (kCopiesBits) {
      return load_as<Sum>(dy_ + offset + Class::shift(tap));
    } else {
      return load(dy_ + offset + Class::shift(tap));
    }
  }

  const T* dy_;
  const uint8_t* positions_;
  Vec<Lane> bias_[Class::kTaps];
  int32_t first_position_ = 0;
};

// Stores lane 0 of each of the `Count` vectors, then lane 1 of each, and so on.
template <int Count, class V>
POOLGRAD_INLINE void store_interleaved(void* to, const V* vectors) {
  if constexpr (Count == 1) {
    store_as(to, vectors[0]);
  } else {
    constexpr int lanes = sizeof(V) / sizeof(vectors[0][0]), half = Count / 2;
    V low[half], high[half];
    for (int i = 0; i < half; ++i) {
      low[i] = shuffle<Interleaved<lanes, 0>>(vectors[i], vectors[i + half]);
      high[i] = shuffle<Interleaved<lanes, 1>>(vectors[i], vectors[i + half]);
    }
    store_interleaved<half>(to, low);
    store_interleaved<half>(static_cast<char*>(to) + half * sizeof(V), high);
  }
}

template <int Stride, class T, class Sum>
POOLGRAD_INLINE void store_row(T* to, const Sum (&sums)[Stride]) {
  if constexpr (!std::is_same_v<Sum, Floats>) {
    store_interleaved<Stride>(to, sums);
  } else if constexpr (std::is_same_v<T, BFloat16> && Stride == 2) {
    store_as(to, round_to_bfloat16(sums[0]) >> 16 | (round_to_bfloat16(sums[1]) & 0xffff0000));
  } else {
    Packed<T> packed[Stride];
    for (int i = 0; i < Stride; ++i) packed[i] = pack<T>(sums[i]);
    store_interleaved<Stride>(to, packed);
  }
}

// Reads up to two vectors past either end of a row of dY, and writes the column's full width in each row of
// dX.
template <class Class, class Source, class T>
POOLGRAD_NOINLINE void gather_column(T* __restrict dx, const typename Source::Dy* dy,
                                     const uint8_t* positions, const Column& column, NextTile& next_tile) {
  using Sum = typename Source::Sum;
  constexpr int rows = Class::kRows, row_stride = Class::kRowStride, stride = Class::kStride;
  Source source(column, dy, positions);
  NextTile next = next_tile;
  const int64_t dx_pitch = column.dx_pitch, dx_rows = column.dx_rows, dy_pitch = column.dy_pitch;
  dx += column.dx_offset;

  for (int64_t index = 0; index < column.slice_count; ++index, dx += dx_rows * dx_pitch) {
    const Slice slice = column.slices[index];
    source.start(slice);
    int64_t row = slice.dy_offset < 0 ? 0 : column.first_row;
    int64_t place = row * dx_pitch;
    const auto finish = [&](const Sum(&sums)[stride]) POOLGRAD_INLINED {
      if (static_cast<uint64_t>(row) < static_cast<uint64_t>(dx_rows)) store_row(dx + place, sums);
      ++row;
      place += dx_pitch;
    };

    Sum open[rows][stride] = {};  // the rows that the next row of dY adds to
    int64_t offset = column.dy_offset + slice.dy_offset;
    for (int64_t left = slice.dy_offset < 0 ? 0 : column.dy_rows; left > 0; --left, offset += dy_pitch) {
      Sum sums[rows][stride];
#pragma GCC unroll 8
      for (int i = 0; i < rows; ++i) {
#pragma GCC unroll 8
        for (int tap = 0; tap < Class::kTaps; ++tap) {
          Sum& sum = sums[i][Class::remainder(tap)];
          sum = tap < stride ? source.share(offset, i, tap) : source.add_share(sum, offset, i, tap);
        }
        for (int r = 0; r < stride && i + row_stride < rows; ++r) sums[i][r] += open[i][r];
      }
      for (int i = 0; i < row_stride; ++i) finish(sums[i]);
      for (int i = row_stride; i < rows; ++i) {
        for (int r = 0; r < stride; ++r) open[i - row_stride][r] = sums[i][r];
      }
      next.dy.advance();
      if (Source::kHasPositions) next.positions.advance();
      next.dx.advance<ceil_div(row_stride * stride * kVectorBytes, kCacheLine)>();
    }
    for (int i = 0; i + row_stride < rows; ++i) finish(open[i]);
    const Sum zeros[stride] = {};
    while (row < dx_rows) finish(zeros);  // NOLINT(bugprone-infinite-loop): `finish` moves on a row
  }
  next_tile = next;
}

}  // namespace poolgrad::pooling::POOLGRAD_ISA
