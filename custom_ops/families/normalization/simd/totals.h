// Sums down the columns of a matrix, which stay accurate over millions of lines at any thread count.
#pragma once

#include "simd/functions.h"

namespace poolgrad::normalization::POOLGRAD_ISA {

// So many lines are summed in float32, before their sums join the totals in float64.
constexpr int64_t kLinesInBlock = 64;

// Cuts lines into tasks that are few and long enough for their totals to cost little.
inline Split split_for_totals(int64_t lines, int64_t least_in_task, int64_t bytes, const Tuning& tuning) {
  constexpr int64_t kMostTasks = 64;
  return {lines, min(bytes, tuning.task_bytes * min(kMostTasks, lines / least_in_task)), tuning};
}

// Arrays in scratch that start as zeros. Each is padded to whole vectors.
template <class E>
class Arrays {
 public:
  Arrays(int64_t count, int64_t width, bool cleared = true)
      : pitch_(round_up(width, kLanes<float>)), scratch_(count * pitch_ * kSize<E>) {
    if (cleared) clear(0, count);
  }

  E* operator[](int64_t index) const { return scratch_.as<E>() + index * pitch_; }
  int64_t pitch() const { return pitch_; }
  void clear(int64_t first, int64_t count) const {
    std::memset((*this)[first], 0, count * pitch_ * sizeof(E));
  }

 private:
  int64_t pitch_;
  Scratch scratch_;
};

// Two totals for each column, kept apart for each task until `combine`.
class Totals {
 public:
  Totals(int64_t tasks, int64_t width) : tasks_(tasks), width_(width), arrays_(2 * tasks, width, false) {}

  // Each task must begin with this.
  void start(int64_t task) const { arrays_.clear(2 * task, 2); }

  double* first(int64_t task = 0) const { return arrays_[2 * task]; }
  double* second(int64_t task = 0) const { return arrays_[2 * task + 1]; }

  // Moves a block's two sums into the task's totals.
  void take(int64_t task, const Arrays<float>& sums) const {
    double* const totals = first(task);
    const float* const block = sums[0];
    for (int64_t i = 0, end = 2 * sums.pitch(); i < end; i += kLanes<double>) {
      store(totals + i, load(totals + i) + load_doubles(block + i));
    }
    sums.clear(0, 2);
  }

  // Leaves each channel's totals in task 0's arrays. The columns go through the channels again and again.
  void combine(int64_t channels) const {
    double* const totals = first();
    for (int64_t task = 1; task < tasks_; ++task) {
      const double* const more = first(task);
      for (int64_t i = 0, end = 2 * arrays_.pitch(); i < end; i += kLanes<double>) {
        store(totals + i, load(totals + i) + load(more + i));
      }
    }
    for (int64_t start = channels; start < width_; start += channels) {
      for (int64_t channel = 0; channel < channels; ++channel) {
        first()[channel] += first()[start + channel];
        second()[channel] += second()[start + channel];
      }
    }
  }

  void write(int64_t channels, float* firsts, float* seconds) const {
    combine(channels);
    for (int64_t channel = 0; channel < channels; ++channel) {
      firsts[channel] = static_cast<float>(first()[channel]);
      seconds[channel] = static_cast<float>(second()[channel]);
    }
  }

 private:
  int64_t tasks_, width_;
  Arrays<double> arrays_;
};

}  // namespace poolgrad::normalization::POOLGRAD_ISA
