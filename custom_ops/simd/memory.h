// Moves tiles between the tensors and scratch memory. The kernels work in whole vectors, which may run over
// a tile's ends; this file keeps those overruns inside the tensors, and inside a task's own output.
#pragma once

#include "simd/vector.h"

namespace poolgrad::POOLGRAD_ISA {

// Prefetches the next tile a little at a time, so that it arrives while this one is worked on.
class Prefetch {
 public:
  // Covers `count` elements in `calls` calls.
  template <class E>
  Prefetch(const E* from, int64_t count, int64_t calls)
      : next_(reinterpret_cast<uintptr_t>(from)), step_(ceil_div(count * kSize<E>, max(calls, 1))) {}

  // `Lines` is the most cache lines that one call should cover.
  template <int Lines = 1>
  POOLGRAD_INLINE void advance() {
    for (int line = 0; line < Lines; ++line) {
      prefetch_address<2>(next_ + line * kCacheLine);
    }
    next_ += step_;
  }

 private:
  uintptr_t next_;
  uintptr_t step_;
};

// Elements [offset, offset + count) of a tensor of `total`, with `margin` readable elements on either side:
// in place if the tensor has them, and else copied into `buffer`.
template <class T>
const T* with_margins(const T* tensor, int64_t total, int64_t offset, int64_t count, int64_t margin,
                      T* buffer) {
  if (offset >= margin && offset + count + margin <= total) return tensor + offset;
  std::memset(buffer, 0, margin * sizeof(T));
  std::memcpy(buffer + margin, tensor + offset, count * sizeof(T));
  std::memset(buffer + margin + count, 0, margin * sizeof(T));
  return buffer + margin;
}

// Converts exactly `count` elements between a stored type and its wide type, in either direction.
template <class To, class From>
void convert(To* to, const From* from, int64_t count) {
  constexpr int lanes = kLanes<Wide<To>>;
  if constexpr (std::is_same_v<To, From>) {
    std::memcpy(to, from, count * sizeof(To));
  } else if (count < lanes) {
    From some[lanes] = {};
    std::memcpy(some, from, count * sizeof(From));
    const Packed<To> packed = pack<To>(load(some));
    std::memcpy(to, &packed, count * sizeof(To));
  } else {
#pragma GCC unroll 4
    for (int64_t i = 0; i < count - lanes; i += lanes) store(to + i, load(from + i));
    store(to + count - lanes, load(from + count - lanes));
  }
}

// The part of `count` elements at `to` that is whole cache lines.
template <class T>
Range whole_lines(const T* to, int64_t count) {
  const auto gap = static_cast<int64_t>(-reinterpret_cast<uintptr_t>(to) % kCacheLine);
  if (gap % kSize<T> != 0 || gap >= count * kSize<T>) return {0, 0};
  const int64_t begin = gap / kSize<T>;
  return {begin, count - (count - begin) % kInLine<T>};
}

// Like convert, but whole cache lines go straight to memory, which saves reading them first.
template <class To, class From>
POOLGRAD_NOINLINE void stream_out(To* to, const From* from, int64_t count) {
  const Range lines = whole_lines(to, count);
  if (lines.begin > 0) convert(to, from, lines.begin);
#pragma GCC unroll 4
  for (int64_t i = lines.begin; i < lines.end; i += kLanes<From>) {
    if constexpr (std::is_same_v<To, From>) {
      stream(to + i, load_as<Words>(from + i));
    } else {
      stream(to + i, pack<To>(load(from + i)));
    }
  }
  if (lines.end < count) convert(to + lines.end, from + lines.end, count - lines.end);
}

// Like stream_out, from rows of `width` elements, at least a vector's worth, that lie `pitch` apart.
template <class T>
POOLGRAD_NOINLINE void stream_rows(T* to, const T* row, int64_t count, int64_t width, int64_t pitch) {
  using Lane = Bits<T>;
  constexpr int lanes = kLanes<Lane>;
  int64_t column = 0;
  const auto copy = [&](int64_t left) {
    while (left > 0) {
      if (column == width) row += pitch, column = 0;
      const int64_t part = min(left, width - column);
      std::memcpy(to, row + column, part * sizeof(T));
      to += part, column += part, left -= part;
    }
  };
  const Range lines = whole_lines(to, count);
  copy(lines.begin);
  for (T* const end = to + length(lines); to != end; to += lanes, column += lanes) {
    Vec<Lane> vector = load_as<Vec<Lane>>(row + column);
    if (column > width - lanes) {
      row += pitch, column -= width;
      vector = lane_numbers<Lane>() < splat<Lane>(-column) ? vector : load_as<Vec<Lane>>(row + column);
    }
    stream(to, vector);
  }
  copy(count - lines.end);
}

// How far apart a kernel with columns of `column` elements should lay its rows. Streaming goes on behind
// aligned stores, but unaligned ones hold it up, so such rows are padded and only packed on their way out.
template <class T>
int64_t row_pitch(int64_t width, int64_t column, bool streams) {
  return streams && width >= kLanes<T> && width % kLanes<Wide<T>> != 0 ? round_up(width, column) : width;
}

// One task's part of an output tensor, written tile by tile in ascending order.
template <class T>
class Output {
 public:
  // `limit` is the last offset at which a tile may end and still be written in place: the task's end, less
  // whatever the kernel overruns.
  Output(T* tensor, int64_t limit, T* buffer, bool streams)
      : tensor_(tensor), limit_(limit), buffer_(buffer), streams_(streams) {}
  Output(const Output&) = delete;
  Output& operator=(const Output&) = delete;
  ~Output() {
    if (streams_) finish_streaming();
  }

  // Where the kernel is to write elements [offset, offset + count).
  T* open(int64_t offset, int64_t count) {
    offset_ = offset;
    count_ = count;
    // The line shared with the next tile is not streamed, and a miss on it would hold up all that is.
    if (streams_) __builtin_prefetch(tensor_ + offset + count - 1, 1);
    return in_place() ? tensor_ + offset : buffer_;
  }

  // Prefetches the tile after the open one, if that will be written in place.
  Prefetch next_tile(int64_t calls) const {
    return streams_ ? Prefetch(buffer_, 0, 1) : Prefetch(tensor_ + offset_ + count_, count_, calls);
  }

  void close() {
    if (!in_place()) close_from(buffer_);
  }

  // For a kernel that laid its rows as row_pitch told it to.
  void close_rows(int64_t width, int64_t pitch) {
    pitch == width ? close() : stream_rows(tensor_ + offset_, buffer_, count_, width, pitch);
  }

  // For a kernel that built the open tile elsewhere.
  template <class From>
  void close_from(const From* tile) {
    streams_ ? stream_out(tensor_ + offset_, tile, count_) : convert(tensor_ + offset_, tile, count_);
  }

 private:
  bool in_place() const { return !streams_ && offset_ + count_ <= limit_; }

  T* tensor_;
  int64_t limit_;
  T* buffer_;
  bool streams_;
  int64_t offset_ = 0;
  int64_t count_ = 0;
};

}  // namespace poolgrad::POOLGRAD_ISA
