#include "families/convolution/flow.h"

#include <algorithm>

namespace poolgrad::convolution {

Flow::Flow(const Problem& problem)
    : Problem(problem),
      reversed(pass == Pass::InputGrad),
      taps(axes[kDepth].kernel * axes[kHeight].kernel * axes[kWidth].kernel),
      result_cells(batch * result_size(kDepth) * result_size(kHeight) * result_size(kWidth)),
      depth(reversed ? out : in),
      columns(reversed ? in : out),
      depth_stride(reversed ? out_stride : in_stride),
      column_stride(reversed ? in_stride : out_stride) {}

Rows<const float> Flow::addend_of(const Call& call, int64_t channel, const int64_t* at) const {
  if (addend == Addend::None) return {};
  return {call.input<float>(reversed ? 3 : 2) + channel, addend == Addend::Full ? at : nullptr};
}

Range portion(int64_t total, int64_t index, int64_t count, int64_t granule) {
  const int64_t units = ceil_div(total, granule);
  const auto start = [&](int64_t i) {
    return min(total, (units / count * i + units % count * i / count) * granule);
  };
  return {start(index), start(index + 1)};
}

int64_t block_size(int64_t total, int64_t most, int64_t granule) {
  return round_up(ceil_div(total, ceil_div(total, max(most, 1))), granule);
}

int64_t tasks_for(double products, const Tuning& tuning) {
  constexpr double kProductsPerByte = 4;  // in the time that moving it takes
  constexpr int64_t kTasksPerCore = 4;
  const double worthwhile = products / (kProductsPerByte * static_cast<double>(tuning.task_bytes));
  return static_cast<int64_t>(std::clamp(worthwhile, 1.0, static_cast<double>(kTasksPerCore * tuning.cores)));
}

bool is_enough(int64_t tasks, int64_t wanted, const Tuning& tuning) {
  const bool is_even = wanted < tuning.cores || 16 * tasks >= 15 * round_up(tasks, tuning.cores);
  return tasks >= (is_even ? wanted : 2 * wanted);
}

int64_t spread_pitch(int64_t count) { return (ceil_div(count, kLineFloats) | 1) * kLineFloats; }

std::vector<int64_t> multiples(int64_t count, int64_t step) {
  std::vector<int64_t> values(count);
  for (int64_t i = 0; i < count; ++i) values[i] = i * step;
  return values;
}

}  // namespace poolgrad::convolution
