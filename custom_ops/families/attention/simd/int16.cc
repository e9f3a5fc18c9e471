#include "families/attention/simd/int16.h"

#include "gemm/simd/quantise.h"

namespace poolgrad::attention::POOLGRAD_ISA {
namespace {

constexpr int64_t kPanelLines = max(kPanel, kInt16Columns);

// With few queries or keys, rounding costs more than it saves.
bool pays(const Problem& problem, int64_t width, const Tuning& tuning) {
  return problem.is_mixed && speedup_of_pairs() > 1.4 && width >= 32 && width <= gemm::kMostInRun &&
         min(problem.keys, problem.queries * (problem.heads / problem.groups)) >=
             tuning.tile_bytes / kCacheLine;
}

// A line has its words, and a root.
constexpr int64_t bytes_of(int64_t lines, int64_t pitch) { return lines * (pitch + 1) * kSize<float>; }

gemm::Quantised laid_out(uint32_t* memory, int64_t lines, int64_t pitch) {
  return {memory, reinterpret_cast<float*>(memory + lines * pitch), lines, pitch};
}

struct RowOffsets {
  constexpr RowOffsets() {
    for (int64_t row = 0; row < kKeyBlock; ++row) at[row] = row * kBlockPitch;
  }

  int64_t at[kKeyBlock] = {};
};

}  // namespace

// A tile may read some lines beyond the last key.
RoundedRows::RoundedRows(const Problem& problem, const float* tensor, const Steps& steps, int64_t width,
                         const Call& call, const Tuning& tuning)
    : groups_(problem.groups),
      in_group_(round_up(problem.keys + kInt16Rows, kL)),
      lines_(tensor && pays(problem, width, tuning) ? problem.batch * groups_ * in_group_ : 0),
      pitch_(round_up(gemm::steps_for(width), kL)),
      memory_(bytes_of(lines_, pitch_)) {
  if (is_empty()) return;
  const int64_t blocks = ceil_div(problem.keys, kKeyBlock);
  const Split split(problem.batch * groups_ * blocks, 4 * bytes_of(lines_, pitch_), tuning);
  call.parallel(split.tasks, [&](int64_t task) {
    for (int64_t block = split.of(task).begin; block < split.of(task).end; ++block) {
      const int64_t unit = block / blocks, key = block % blocks * kKeyBlock;
      quantise_as<float, true, gemm::Layout::Rows>(
          {tensor + steps.at(unit / groups_, unit % groups_, key), ElementType::Float32, steps.time, true},
          min(kKeyBlock, problem.keys - key), width, from(unit * in_group_ + key));
    }
  });
}

gemm::Quantised RoundedRows::from(int64_t line) const {
  return laid_out(memory_.as<uint32_t>(), lines_, pitch_).from(0, line);
}

gemm::Quantised RoundedRows::of(Place place) const {
  return is_empty() ? gemm::Quantised{} : from((place.entry * groups_ + place.group) * in_group_);
}

WidthProduct::WidthProduct(ConstRows rows, const RoundedRows& rounded, Place place, const Matrix& columns,
                           int64_t width)
    : rows_(rows),
      columns_(columns.all()),
      rounded_(rounded.of(place)),
      width_(width),
      memory_(rounded.is_empty() ? 0 : bytes_of(kPanels * kPanelLines, rounded_.pitch)) {}

void WidthProduct::prepare(int64_t panels) const {
  for (int64_t panel = 0; panel < panels && rounded_.words; ++panel)
    quantise_as<float, false, gemm::Layout::Panels>(
        {columns_[0] + panel * kPanel, ElementType::Float32, columns_.pitch, false}, kPanel, width_,
        rounded_panel(panel));
}

gemm::Quantised WidthProduct::rounded_panel(int64_t panel) const {
  return laid_out(memory_.as<uint32_t>(), kPanels * kPanelLines, rounded_.pitch).from(0, panel * kPanelLines);
}

void WidthProduct::multiply_panel(int64_t panel, Range keys, Rows to) const {
  if (!rounded_.words) {
    return multiply(row_major(rows_.from(keys.begin, 0)), columns_.from(0, panel * kPanel), length(keys),
                    width_, to, false);
  }
  static constexpr RowOffsets kOffsets;
  const int64_t steps = gemm::steps_for(width_);
  multiply_int16({length(keys),
                  kPanel,
                  1,
                  steps,
                  steps,
                  rounded_.from(0, keys.begin),
                  rounded_panel(panel),
                  {to.data, kOffsets.at},
                  {},
                  {}});
}

}  // namespace poolgrad::attention::POOLGRAD_ISA
