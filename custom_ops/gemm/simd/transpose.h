// Transposes in registers. A quad is a group of four floats, within which every CPU shuffles in one step.
#pragma once

#include "simd/vector.h"

namespace poolgrad::gemm::POOLGRAD_ISA {

using Quad = Vec<float, 4>;

// Quad i comes from address(i).
template <class Address>
POOLGRAD_INLINE Floats load_quads(Address address) {
  if constexpr (!std::is_same_v<decltype(address(0)), const float*>) {
    return from_lanes<float>([&](int lane) { return widen(address(lane / 4)[lane % 4]); });
  } else {
#if POOLGRAD_VECTOR_BYTES == 64 && !defined(POOLGRAD_EMULATE_AVX512)
    __m512 all =
        _mm512_insertf32x4(_mm512_castps128_ps512(_mm_loadu_ps(address(0))), _mm_loadu_ps(address(1)), 1);
    all = _mm512_insertf32x4(all, _mm_loadu_ps(address(2)), 2);
    return (Floats)_mm512_insertf32x4(all, _mm_loadu_ps(address(3)), 3);
#elif POOLGRAD_VECTOR_BYTES == 32
    return (Floats)_mm256_insertf128_ps(_mm256_castps128_ps256(_mm_loadu_ps(address(0))),
                                        _mm_loadu_ps(address(1)), 1);
#else
    Quad quads[kLanes<float> / 4];
    for (int i = 0; i < kLanes<float> / 4; ++i) quads[i] = load_as<Quad>(address(i));
    return load_as<Floats>(quads);
#endif
  }
}

template <class Address>
POOLGRAD_INLINE void store_quads(Floats value, Address address) {
#pragma GCC unroll 4
  for (int i = 0; i < kLanes<float> / 4; ++i) {
    store_as(address(i), load_as<Quad>(reinterpret_cast<const char*>(&value) + i * sizeof(Quad)));
  }
}

// Within each quad, takes turns between two vectors' lower or upper halves, `Run` lanes at a time.
template <int Run, int Half>
struct WithinQuads {
  static constexpr int source(int lane) {
    return lane / 4 * 4 + 2 * Half + (Run == 1 ? lane % 4 / 2 : lane % 2) + lane / Run % 2 * kLanes<float>;
  }
};

// Transposes each square that the quads of four vectors form.
POOLGRAD_INLINE void transpose_quads(Floats* rows) {
  const Floats a = shuffle<WithinQuads<1, 0>>(rows[0], rows[1]),
               b = shuffle<WithinQuads<1, 1>>(rows[0], rows[1]);
  const Floats c = shuffle<WithinQuads<1, 0>>(rows[2], rows[3]),
               d = shuffle<WithinQuads<1, 1>>(rows[2], rows[3]);
  rows[0] = shuffle<WithinQuads<2, 0>>(a, c);
  rows[1] = shuffle<WithinQuads<2, 1>>(a, c);
  rows[2] = shuffle<WithinQuads<2, 0>>(b, d);
  rows[3] = shuffle<WithinQuads<2, 1>>(b, d);
}

// Exchanges one vector's odd runs of lanes for another's even ones.
template <int Run, int Half>
struct Runs {
  static constexpr int source(int lane) {
    return (lane & ~Run) + Half * Run + ((lane & Run) != 0 ? kLanes<float> : 0);
  }
};

template <int Run = 4>
POOLGRAD_INLINE void exchange_runs(Floats (&rows)[kLanes<float>]) {
  if constexpr (Run < kLanes<float>) {
    POOLGRAD_UNROLL
    for (int i = 0; i < kLanes<float>; ++i) {
      if ((i & Run) != 0) continue;
      const Floats a = rows[i], b = rows[i + Run];
      rows[i] = shuffle<Runs<Run, 0>>(a, b);
      rows[i + Run] = shuffle<Runs<Run, 1>>(a, b);
    }
    exchange_runs<2 * Run>(rows);
  }
}

POOLGRAD_INLINE void transpose_vectors(Floats (&rows)[kLanes<float>]) {
  POOLGRAD_UNROLL
  for (int i = 0; i < kLanes<float>; i += 4) transpose_quads(rows + i);
  exchange_runs(rows);
}

}  // namespace poolgrad::gemm::POOLGRAD_ISA
