// Scales dY by the reciprocals of its windows' divisors, channels first.
#pragma once

#include "families/pooling/simd/tiling.h"

namespace poolgrad::pooling::POOLGRAD_ISA {

template <class F>
class Divisors {
 public:
  POOLGRAD_NOINLINE Divisors(const Job& job, const Tiling& tiling) {
    const Windows depth(job, kDepth), height(job, kHeight), width(job, kWidth);
    const auto row_divisor = [&](int64_t row) {
      return static_cast<double>(depth.divisor(row / height.output)) * height.divisor(row % height.output);
    };
    if (is_uniform(depth) && is_uniform(height) && is_uniform(width)) {
      factors_.push(static_cast<F>(1 / (row_divisor(0) * width.divisor(0))));
      return;
    }
    // A tile of whole planes is one run, so that short rows cost nothing. Otherwise each row is a run.
    const int64_t rows = depth.output * height.output;
    const bool whole = tiling.bands.size() == 1;
    for (int64_t row = 0; row < (whole ? rows : 1); ++row) {
      const double divisor = whole ? row_divisor(row) : 1;
      for (int64_t w = 0; w < width.output; ++w) run_.push(static_cast<F>(1 / (divisor * width.divisor(w))));
    }
    for (int64_t i = 0; i < (tiling.group - 1) * job.y_plane; ++i) run_.push(F{run_[i]});
    for (int64_t row = 0; row < (whole ? 1 : rows); ++row) {
      factors_.push(whole ? 1 : static_cast<F>(1 / row_divisor(row)));
    }
  }

  // Writes exactly `count` elements. `first` is the offset of `dy` in its plane.
  template <class T>
  void scale(F* to, const T* dy, int64_t first, int64_t count) const {
    if (run_.size() == 0) return scale_run<false>(to, dy, nullptr, factors_[0], count);
    int64_t run = first < run_.size() ? 0 : first / run_.size();
    for (int64_t skip = first - run * run_.size(), done = 0; done < count; skip = 0) {
      const int64_t part = min(count - done, run_.size() - skip);
      scale_run<true>(to + done, dy + done, run_.data() + skip, factors_[run++], part);
      done += part;
    }
  }

 private:
  static bool is_uniform(const Windows& axis) {
    for (int64_t window = 1; window < axis.output; ++window) {
      if (axis.divisor(window) != axis.divisor(0)) return false;
    }
    return true;
  }

  template <bool Varies, class T>
  static void scale_run(F* to, const T* dy, const F* weights, F factor, int64_t count) {
    constexpr int lanes = kLanes<F>;
    if (count < lanes) {
      for (int64_t i = 0; i < count; ++i) to[i] = widen(dy[i]) * (Varies ? weights[i] * factor : factor);
      return;
    }
    const auto scale_at = [=](int64_t i) {
      store(to + i, load(dy + i) * (Varies ? load(weights + i) * factor : splat(factor)));
    };
#pragma GCC unroll 4
    for (int64_t i = 0; i < count - lanes; i += lanes) scale_at(i);
    scale_at(count - lanes);
  }

  // An element's weight is its entry of `run_`, if there is one, times its run's factor.
  Table<F> run_;
  Table<F> factors_;
};

}  // namespace poolgrad::pooling::POOLGRAD_ISA
