// Stand-ins for the little that the kernels need of the standard library.
//
// The linker keeps one copy of each inline function or template, whichever build it came from, so an AVX copy
// of std::vector or std::min could end up under a baseline caller. These live in the build's own namespace.
#pragma once

#include <cstring>
#include <new>
#include <type_traits>

#include "core/plan.h"

#define POOLGRAD_NOINLINE __attribute__((noinline))
#define POOLGRAD_UNROLL _Pragma("GCC unroll 16")

namespace poolgrad::POOLGRAD_ISA {

template <class E>
constexpr int64_t kSize = sizeof(E);

// A growing array of plain data, aligned for vectors.
template <class E>
class Table {
  static_assert(std::is_trivially_copyable_v<E>);

 public:
  Table() = default;
  Table(const Table&) = delete;
  Table& operator=(const Table&) = delete;
  ~Table() { ::operator delete(items_, kAlignment); }

  void push(const E& item) {
    if (size_ == capacity_) grow();
    items_[size_++] = item;
  }

  void shorten(int64_t size) { size_ = size; }

  int64_t size() const { return size_; }
  const E* data() const { return items_; }
  const E* begin() const { return items_; }
  const E* end() const { return items_ + size_; }
  const E& operator[](int64_t index) const { return items_[index]; }
  E& operator[](int64_t index) { return items_[index]; }

 private:
  static constexpr std::align_val_t kAlignment{kScratchAlignment};

  POOLGRAD_NOINLINE void grow() {
    const int64_t capacity = 2 * capacity_ + 16;
    auto* items = static_cast<E*>(::operator new(capacity * sizeof(E), kAlignment));
    if (items_) std::memcpy(items, items_, size_ * sizeof(E));
    ::operator delete(items_, kAlignment);
    items_ = items;
    capacity_ = capacity;
  }

  E* items_ = nullptr;
  int64_t size_ = 0;
  int64_t capacity_ = 0;
};

template <int N>
struct Constant {
  static constexpr int value = N;
};

// Calls `body` with Constant<number> if `number` is one of `Known`, and else with Constant<0>. So one loop
// is unrolled for the common counts and still serves every other.
template <int... Known, class Body>
POOLGRAD_INLINE void specialise(int64_t number, Body body) {
  if (!((number == Known && (body(Constant<Known>{}), true)) || ...)) body(Constant<0>{});
}

}  // namespace poolgrad::POOLGRAD_ISA

namespace poolgrad {
using namespace POOLGRAD_ISA;
}
