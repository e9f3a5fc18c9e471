// Winograd's inner product trades half the multiplications for additions:
//
//   a0 b0 + a1 b1 = (a0 + b1) (a1 + b0) - a0 a1 - b0 b1
//
// The last two terms belong to one line each, and are summed beforehand. In integers all of that is exact.
// The first two thirds of a run go this way, and the rest plainly, which keeps adders and multipliers both
// busy.
#pragma once

#include "simd/pairs.h"

namespace poolgrad::gemm::POOLGRAD_ISA {

// The sum of a0 a1, for the row at `a`.
POOLGRAD_INLINE uint32_t own_term_of_row(const uint32_t* a, int64_t steps) {
  const int64_t third = steps / 3;
  const auto* const words = reinterpret_cast<const float*>(a);
  Words sum = {};
  for (int64_t k = 0; k < third; k += kLanes<float>) {
    const int count = static_cast<int>(min(kLanes<float>, third - k));
    sum += multiply_pairs((Words)load_first(words + k, count), (Words)load_first(words + third + k, count));
  }
  return across_lanes<kLanes<float>>(sum, [](Words x, Words y) { return x + y; })[0];
}

// The sums of b0 b1, for the panel at `b`.
template <int Vectors>
POOLGRAD_INLINE void write_own_terms_of_panel(const uint32_t* b, int64_t steps, void* to) {
  constexpr int64_t kL = kLanes<float>;
  const uint32_t* const later = b + steps / 3 * Vectors * kL;
  Words sums[Vectors] = {};
  for (int64_t at = 0; b + at < later; at += Vectors * kL) {
    POOLGRAD_UNROLL
    for (int j = 0; j < Vectors; ++j)
      sums[j] += multiply_pairs(load_as<Words>(b + at + j * kL), load_as<Words>(later + at + j * kL));
  }
  std::memcpy(to, sums, sizeof sums);
}

// Adds the products of `steps` words, and the own terms, to `sums`. Calls between() now and then.
template <int Height, int Vectors, class Between>
POOLGRAD_INLINE void sum_run_by_inner_products(Words (&sums)[Height][Vectors], const uint32_t* a,
                                               int64_t pitch, const uint32_t* b, int64_t steps,
                                               Between between) {
  constexpr int64_t kL = kLanes<float>, kColumns = Vectors * kL;
  const uint32_t* rows[Height];
  POOLGRAD_UNROLL
  for (int i = 0; i < Height; ++i) {
    rows[i] = a + i * pitch;
    asm("" : "+r"(rows[i]));
  }
  const auto plainly = [&](int64_t k, const uint32_t* from) POOLGRAD_INLINED {
    Words columns[Vectors];
    POOLGRAD_UNROLL
    for (int j = 0; j < Vectors; ++j) columns[j] = load_as<Words>(from + j * kL);
    POOLGRAD_UNROLL
    for (int i = 0; i < Height; ++i) add_products_of_pairs<kMayHaveVnni>(sums[i], splat(rows[i][k]), columns);
  };
  const int64_t third = steps / 3, apart = third * kColumns;
  for (int64_t k = 0; k < third; ++k, b += kColumns) {
    between();
    // There are registers for two vectors of B at a time.
    POOLGRAD_UNROLL
    for (int first = 0; first < Vectors; first += 2) {
      asm volatile("" ::: "memory");  // or GCC keeps A's words for the second half, and spills the sums
      Words b0[2], b1[2];
      POOLGRAD_UNROLL
      for (int j = 0; j < 2; ++j) {
        b0[j] = load_as<Words>(b + (first + j) * kL);
        b1[j] = load_as<Words>(b + apart + (first + j) * kL);
      }
      POOLGRAD_UNROLL
      for (int i = 0; i < Height; ++i) {
        const Words a0 = splat(rows[i][k]), a1 = splat(rows[i][k + third]);
        POOLGRAD_UNROLL
        for (int j = 0; j < 2; ++j) add_product_of_sums(sums[i][first + j], a0, a1, b0[j], b1[j]);
      }
    }
    plainly(k + 2 * third, b + 2 * apart);
  }
  for (int64_t k = 3 * third; k < steps; ++k, b += kColumns) plainly(k, b + 2 * apart);
}

}  // namespace poolgrad::gemm::POOLGRAD_ISA
