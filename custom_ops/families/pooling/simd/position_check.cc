#include "families/pooling/simd/position_check.h"

namespace poolgrad::pooling::POOLGRAD_ISA {
namespace {

// Whether `excess(zero, i)`, a vector like `zero` for the bytes from i on, is zero for all `count` bytes.
template <int Lanes = kVectorBytes, class Excess>
POOLGRAD_INLINE bool all_zero(int64_t count, Excess excess) {
  if constexpr (Lanes == 1) {
    uint8_t any = 0;
    for (int64_t i = 0; i < count; ++i) any |= excess(uint8_t{}, i);
    return any == 0;
  } else {
    if (count < Lanes) return all_zero<Lanes == 16 ? 1 : 16>(count, excess);
    using Bytes = Vec<uint8_t, Lanes>;
    Bytes any = excess(Bytes{}, count - Lanes);
    for (int64_t i = 0; i < count - Lanes; i += Lanes) any |= excess(Bytes{}, i);
    return is_zero(any);
  }
}

}  // namespace

PositionCheck::PositionCheck(const Job& job, int64_t group)
    : taps_(job.axes[kDepth].kernel * job.axes[kHeight].kernel * job.axes[kWidth].kernel),
      cell_(job.cell),
      y_plane_(job.y_plane) {
  int64_t inner_taps = 1, inner_windows = 1;
  for (int index = kWidth; index >= 0; --index) {
    const Windows axis(job, index);
    if (axis.cells(0).count < axis.kernel || axis.cells(axis.output - 1).count < axis.kernel) {
      Limits& limits = limits_[padded_axes_++];
      limits.modulus = static_cast<int>(inner_taps * axis.kernel);
      limits.steps = 0;
      while (limits.modulus << limits.steps < taps_) ++limits.steps;
      for (int64_t window = 0; window < axis.output; ++window) {
        const Span span = axis.cells(window);
        for (int64_t i = 0; i < inner_windows; ++i) {
          limits.low.push(static_cast<uint8_t>(span.tap * inner_taps));
          limits.span.push(static_cast<uint8_t>(span.count * inner_taps - 1));
        }
      }
      for (int64_t i = 0; limits.low.size() < group * job.y_plane; ++i) {
        limits.low.push(uint8_t{limits.low[i]});
        limits.span.push(uint8_t{limits.span[i]});
      }
    }
    inner_taps *= axis.kernel;
    inner_windows *= axis.output;
  }
}

bool PositionCheck::passes(const uint8_t* positions, int64_t first, int64_t count) const {
  bool passed = true, bounded = false;
  for (int axis = 0; axis < padded_axes_; ++axis) {
    const Limits& limits = limits_[axis];
    passed &=
        cell_ == 1 ? within(limits, positions, first, count) : cells_within(limits, positions, first, count);
    bounded |= cell_ == 1 && limits.steps == 0;
  }
  const auto last_tap = static_cast<uint8_t>(taps_ - 1);
  return passed && (bounded || all_zero(count * cell_, [=](auto zero, int64_t i) {
                      using Bytes = decltype(zero);
                      return excess_over<Bytes>(load_as<Bytes>(positions + i), zero + last_tap);
                    }));
}

bool PositionCheck::within(const Limits& limits, const uint8_t* positions, int64_t first,
                           int64_t count) const {
  const uint8_t *low = limits.low.data() + first, *span = limits.span.data() + first;
  bool passed = false;
  specialise<1, 2, 3, 4>(limits.steps + 1, [&](auto known) {
    const int modulus = limits.modulus, steps = known.value ? known.value - 1 : limits.steps;
    passed = all_zero(count, [=](auto zero, int64_t i) {
      using Bytes = decltype(zero);
      const Bytes remainder = remainder_of(load_as<Bytes>(positions + i), modulus, steps);
      return excess_over<Bytes>(remainder - load_as<Bytes>(low + i), load_as<Bytes>(span + i));
    });
  });
  return passed;
}

bool PositionCheck::cells_within(const Limits& limits, const uint8_t* positions, int64_t first,
                                 int64_t count) const {
  bool passed = true;
  for (int64_t window = first; count > 0; --count, ++window, positions += cell_) {
    if (window == y_plane_) window = 0;
    const uint8_t low = limits.low[window], span = limits.span[window];
    if (span == limits.modulus - 1) continue;
    passed &= all_zero(cell_, [&](auto zero, int64_t i) {
      using Bytes = decltype(zero);
      const Bytes remainder = remainder_of(load_as<Bytes>(positions + i), limits.modulus, limits.steps);
      return excess_over<Bytes>(remainder - low, zero + span);
    });
  }
  return passed;
}

}  // namespace poolgrad::pooling::POOLGRAD_ISA
