// Loops over float32 arrays of any length, whose body is written once for whole vectors and for the last.
#pragma once

#include "simd/vector.h"

namespace poolgrad::POOLGRAD_ISA {

// A place in arrays that run side by side.
struct WholeVector {
  template <class E>
  POOLGRAD_INLINED Floats load(const E* array) const {
    return unpack<E>(load_as<Packed<E>>(array + offset));
  }
  POOLGRAD_INLINED void store(float* array, Floats value) const { store_as(array + offset, value); }
  POOLGRAD_INLINED static Floats inside(Floats value, float /*beyond*/ = 0) { return value; }

  int64_t offset;
};

// The same where the arrays end within the vector. The lanes beyond load as zero.
struct PartVector {
#if POOLGRAD_VECTOR_BYTES == 16 || defined(POOLGRAD_EMULATE_AVX512)
#define POOLGRAD_MASKED POOLGRAD_NOINLINE  // lane by lane, which is much code
#else
#define POOLGRAD_MASKED POOLGRAD_INLINED
#endif
  template <class E>
  POOLGRAD_MASKED Floats load(const E* array) const {
    return load_first(array + offset, count);
  }
  POOLGRAD_MASKED void store(float* array, Floats value) const { store_first(array + offset, value, count); }
#undef POOLGRAD_MASKED

  POOLGRAD_INLINED Floats inside(Floats value, float beyond = 0) const {
    return lane_numbers<int32_t>() < count ? value : splat(beyond);
  }

  int64_t offset;
  int count;
};

// Calls body(at) with a WholeVector for each, and then with a PartVector if elements remain.
template <class Body>
POOLGRAD_INLINE void for_each_vector(Range range, const Body& body) {
  int64_t i = range.begin;
  for (; i + kLanes<float> <= range.end; i += kLanes<float>) body(WholeVector{i});
  if (i < range.end) body(PartVector{i, static_cast<int>(range.end - i)});
}

// Shares `count` elements of so many float32 `tensors` among tasks, in whole cache lines.
class Spans {
 public:
  Spans(int64_t count, int64_t tensors, const Tuning& tuning)
      : count_(count), lines_(ceil_div(count, kLine), count * tensors * kSize<float>, tuning) {}

  int64_t tasks() const { return lines_.tasks; }
  Range of(int64_t task) const {
    return {lines_.of(task).begin * kLine, min(count_, lines_.of(task).end * kLine)};
  }

 private:
  static constexpr int64_t kLine = kInLine<float>;

  int64_t count_;
  Split lines_;
};

}  // namespace poolgrad::POOLGRAD_ISA
