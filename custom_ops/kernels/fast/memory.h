// Moves tiles between the tensors and scratch memory. The kernels work in whole vectors, which may run over
// a tile's ends; this file keeps those overruns inside the tensors, and inside a task's own output.
#pragma once

#include "kernels/fast/vector.h"

namespace poolgrad::fast::POOLGRAD_ISA {

constexpr int64_t kCacheLine = 64;

// Asks for the next tile a little at a time, so that it arrives while this one is worked on. A prefetch is
// only a hint, and so may name any address.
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
      __builtin_prefetch(reinterpret_cast<const void*>(next_ + line * kCacheLine), 0, 2);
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
const T* with_margins(const T* tensor, int64_t total, int64_t offset, int64_t count, int64_t margin, T* buffer) {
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

// Like convert, but whole cache lines go straight to memory, which saves reading them first.
template <class To, class From>
POOLGRAD_NOINLINE void stream_out(To* to, const From* from, int64_t count) {
  constexpr int64_t line = kCacheLine / kSize<To>;
  const auto gap = static_cast<int64_t>(-reinterpret_cast<uintptr_t>(to) % kCacheLine);
  if (gap % kSize<To> != 0) return convert(to, from, count);
  int64_t done = min(count, gap / kSize<To>);
  if (done > 0) convert(to, from, done);
#pragma GCC unroll 2
  for (; done + line <= count; done += line) {
    if constexpr (std::is_same_v<To, From>) {
      for (int i = 0; i < line; i += kLanes<To>) stream(to + done + i, load_as<Words>(from + done + i));
    } else {
      for (int i = 0; i < line; i += kLanes<From>) stream(to + done + i, pack<To>(load(from + done + i)));
    }
  }
  if (done < count) convert(to + done, from + done, count - done);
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

}  // namespace poolgrad::fast::POOLGRAD_ISA
