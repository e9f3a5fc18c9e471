// The matrix product: a tile of C stays in registers while elements of A are broadcast against vectors of B.
#pragma once

#include "gemm/operands.h"
#include "simd/vector.h"

namespace poolgrad::gemm::POOLGRAD_ISA {

// The sums must leave registers for a row of B and an element of A, and each row takes an address register.
// SSE2 needs one more for the product. Broadcasts cost more than loads, so wide tiles beat tall ones.
constexpr int kWidest = kRegisters == 32 ? 4 : kLanes<float> == 8 ? 3 : 2;
constexpr int64_t tile_rows(int64_t vectors) {
  // There a whole column of A takes registers too, and the engine keeps one for itself.
  if (kLoadsComeFirst) return (kRegisters - 2 - vectors) / (vectors + 1);
  return min(kMostTileRows, kRegisters * 3 / 4 / vectors);
}

// `Pinned` is for loops in which GCC would spill vectors. In any other it costs moves.
template <int Height, int Vectors, bool Pinned>
class Tile {
 public:
  POOLGRAD_INLINED Tile() : Tile([](int, int) POOLGRAD_INLINED { return Floats{}; }) {}

  // Vector j of row i starts as first(i, j).
  template <class First>
  POOLGRAD_INLINED explicit Tile(First first) {
    POOLGRAD_UNROLL
    for (int i = 0; i < Height; ++i) {
      POOLGRAD_UNROLL
      for (int j = 0; j < Vectors; ++j) sums_[i][j] = first(i, j);
    }
  }

  // Adds a column of A, whose element i is a(i), times the row of B at `b`.
  template <class Column, class B>
  POOLGRAD_INLINED void add(Column a, const B* b) {
    Floats columns[Vectors];
    POOLGRAD_UNROLL
    for (int j = 0; j < Vectors; ++j) {
      columns[j] = load(b + j * kL);
      if constexpr (Pinned) keep_in_register(columns[j]);
    }
    POOLGRAD_UNROLL
    for (int i = 0; i < Height; ++i) {
      const Floats factor = splat<float>(widen(a(i)));
      POOLGRAD_UNROLL
      for (int j = 0; j < Vectors; ++j) {
        sums_[i][j] = multiply_add(factor, columns[j], sums_[i][j]);
        if constexpr (Pinned) keep_in_register(sums_[i][j]);
      }
    }
  }

  // Stores row i at c(i), after adding the row at addend(i) if `adds`. If `Partial`, a row ends within its
  // last vector. Every addend is read first and the rows are stored last to first, so the addend may be C,
  // and where rows share an address the first of them wins.
  template <bool Partial, class Addend, class Result>
  POOLGRAD_INLINED void finish(bool adds, Addend addend, Result c, int64_t columns) {
    const int64_t tail = columns - (Vectors - 1) * kL;
    if (adds) {
      POOLGRAD_UNROLL
      for (int i = 0; i < Height; ++i) {
        const auto* from = addend(i);
        POOLGRAD_UNROLL
        for (int j = 0; j < Vectors - 1; ++j) sums_[i][j] += load(from + j * kL);
        sums_[i][Vectors - 1] += load_some<Partial>(from + (Vectors - 1) * kL, tail);
      }
    }
    POOLGRAD_UNROLL
    for (int i = Height - 1; i >= 0; --i) {
      auto* to = c(i);
      POOLGRAD_UNROLL
      for (int j = 0; j < Vectors - 1; ++j) store(to + j * kL, storable(to, sums_[i][j]));
      store_some<Partial>(to + (Vectors - 1) * kL, storable(to, sums_[i][Vectors - 1]), tail);
    }
  }

 private:
  static constexpr int64_t kL = kLanes<float>;

  // A NaN from a wider operand may have low bits set, which rounding to bfloat16 would carry into a zero.
  template <class C>
  POOLGRAD_INLINE static Floats storable(const C* /*to*/, Floats sum) {
    // NOLINTNEXTLINE(misc-redundant-expression): false for NaN
    if constexpr (std::is_same_v<C, BFloat16>) return sum == sum ? sum : splat(__builtin_nanf(""));
    return sum;
  }

  Floats sums_[Height][Vectors];
};

}  // namespace poolgrad::gemm::POOLGRAD_ISA
