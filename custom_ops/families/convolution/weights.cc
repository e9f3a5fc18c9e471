#include "families/convolution/weights.h"

#include <algorithm>

namespace poolgrad::convolution {
namespace {

// Adds `rows` rows of `count` floats, which lie `pitch` apart. Each sum in float32 is short.
void add_rows(const float* from, int64_t rows, int64_t pitch, int64_t count, float* to) {
  constexpr int64_t kFew = 16;
  if (rows > 4 * kFew) {
    const int64_t step = round_up(ceil_div(rows, kFew), kFew), parts = ceil_div(rows, step);
    const Scratch sums(parts * count * kFloatBytes);
    for (int64_t i = 0; i < parts; ++i) {
      add_rows(from + i * step * pitch, min(step, rows - i * step), pitch, count,
               sums.as<float>() + i * count);
    }
    return add_rows(sums.as<float>(), parts, count, count, to);
  }
  std::copy_n(from, count, to);
  for (int64_t row = 1; row < rows; ++row) {
    for (int64_t i = 0; i < count; ++i) to[i] += from[row * pitch + i];
  }
}

void sum_bias_grad(const Flow& flow, const Tuning& tuning, const Call& call) {
  constexpr int64_t kRows = 64;
  const int64_t channels = flow.groups * flow.out;
  const Split split(ceil_div(flow.result_cells, kRows), flow.result_cells * channels * kFloatBytes, tuning);
  const Scratch parts(split.tasks * channels * kFloatBytes);
  call.parallel(split.tasks, [&](int64_t task) {
    const int64_t first = split.of(task).begin * kRows,
                  end = min(flow.result_cells, split.of(task).end * kRows);
    add_rows(call.input<float>(0) + first * channels, end - first, channels, channels,
             parts.as<float>() + task * channels);
  });
  add_parts(tuning, call, parts.as<float>(), split.tasks, channels, call.output<float>(1));
}

}  // namespace

Panels::Panels(const Flow& flow, const Routines& routines)
    : widest(routines.widest_for(ceil_div(flow.columns, routines.lanes))),
      pitch(widest * routines.lanes),
      tile_rows(routines.tile_rows(widest)),
      per_group(ceil_div(flow.columns, pitch)),
      count(flow.groups * per_group),
      flow_(flow),
      routines_(routines) {}

Range Panels::columns_of(int64_t panel) const {
  return portion(flow_.columns, panel % per_group, per_group, routines_.lanes);
}

Range Panels::channels(Range panels) const {
  return {group_of(panels.begin) * flow_.columns + columns_of(panels.begin).begin,
          group_of(panels.end - 1) * flow_.columns + columns_of(panels.end - 1).end};
}

Range Panels::source_channels(Range panels) const {
  return {group_of(panels.begin) * flow_.depth, (group_of(panels.end - 1) + 1) * flow_.depth};
}

std::vector<Panel> Panels::list(Range panels, int64_t spacing) const {
  const int64_t first_group = group_of(panels.begin), first_channel = channels(panels).begin;
  std::vector<Panel> all(length(panels));
  for (int64_t i = 0; i < length(panels); ++i) {
    const int64_t group = group_of(panels.begin + i);
    const Range peers = {max(panels.begin, group * per_group), min(panels.end, (group + 1) * per_group)};
    const Range own = columns_of(panels.begin + i);
    all[i] = {(group - first_group) * flow_.depth,
              i * spacing,
              group * flow_.columns + own.begin - first_channel,
              length(own),
              panels.begin + i - peers.begin,
              length(peers)};
  }
  return all;
}

int64_t Panels::weight_offset(int64_t panel, int64_t depth) const {
  return group_of(panel) * flow_.out * flow_.out_stride + columns_of(panel).begin * flow_.column_stride +
         depth * flow_.depth_stride;
}

Strip Panels::strip(Range depths, std::vector<int64_t>& packed_at) const {
  const int64_t taps = flow_.taps, rows = length(depths);
  packed_at.resize(rows * taps);
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t tap = 0; tap < taps; ++tap) {
      packed_at[row * taps + tap] = ((flow_.reversed ? taps - 1 - tap : tap) * rows + row) * pitch;
    }
  }
  const int64_t runs = flow_.depth_stride == taps ? 1 : rows;
  return {0, flow_.column_stride, runs, flow_.depth_stride, rows * taps / runs, packed_at.data()};
}

void Panels::dequantise(Range panels, Range depths, const Call& call, float* packed) const {
  std::vector<int64_t> packed_at;
  Strip each = strip(depths, packed_at);
  each.column_stride = spread_pitch(length(depths));
  const Scratch rows(flow_.transposed ? pitch * each.column_stride * kFloatBytes : 0);
  for (int64_t i = panels.begin; i < panels.end; ++i, packed += length(depths) * pitch) {
    if (flow_.transposed) {
      routines_.dequantise(flow_.levels, call, columns_of(i), depths, {rows.as<float>(), each.column_stride});
      each.columns = length(columns_of(i));
      routines_.pack(each, rows.as<float>(), packed);
    } else {
      routines_.dequantise(flow_.levels, call, depths, columns_of(i), {packed, pitch});
    }
  }
}

void Panels::pack(Range panels, Range depths, const Call& call, float* packed) const {
  if (flow_.levels.bits > 0) return dequantise(panels, depths, call, packed);
  const auto* const weights = call.input<float>(1);
  const int64_t spacing = flow_.taps * length(depths) * pitch;
  if (flow_.taps == 1 && flow_.column_stride == 1) {
    std::vector<Piece> pieces;
    for (int64_t i = panels.begin; i < panels.end; ++i) {
      pieces.push_back({weight_offset(i, depths.begin), (i - panels.begin) * spacing, length(columns_of(i))});
    }
    const std::vector<int64_t> rows = multiples(length(depths), flow_.depth_stride);
    return routines_.copy_rows({weights, rows.data()}, length(depths), packed, pitch, list_of(pieces));
  }
  std::vector<int64_t> packed_at;
  Strip each = strip(depths, packed_at);
  for (int64_t i = panels.begin; i < panels.end; ++i, packed += spacing) {
    each.columns = length(columns_of(i));
    routines_.pack(each, weights + weight_offset(i, depths.begin), packed);
  }
}

void Panels::unpack(Range panels, Range depths, const float* packed, float* weights) const {
  std::vector<int64_t> packed_at;
  Strip each = strip(depths, packed_at);
  for (int64_t i = panels.begin; i < panels.end; ++i, packed += flow_.taps * length(depths) * pitch) {
    each.columns = length(columns_of(i));
    routines_.unpack(each, packed, weights + weight_offset(i, depths.begin));
  }
}

void add_parts(const Tuning& tuning, const Call& call, const float* parts, int64_t rows, int64_t count,
               float* to) {
  constexpr int64_t kBlock = 1024;
  const Split split(ceil_div(count, kBlock), rows * count * kFloatBytes, tuning);
  call.parallel(split.tasks, [&](int64_t task) {
    for (int64_t at = split.of(task).begin * kBlock; at < min(count, split.of(task).end * kBlock);
         at += kBlock) {
      add_rows(parts + at, rows, count, min(kBlock, count - at), to + at);
    }
  });
}

void sum_parts(const Flow& flow, const Tuning& tuning, const Call& call, int64_t parts, float* sum,
               const std::function<void(float*)>& body) {
  const Scratch partial(parts > 1 ? parts * flow.weights() * kFloatBytes : 0);
  body(parts > 1 ? partial.as<float>() : sum);
  if (parts > 1) add_parts(tuning, call, partial.as<float>(), parts, flow.weights(), sum);
}

void sum_weight_grads(const Problem& problem, const Tuning& tuning, const Call& call, int64_t parts,
                      int64_t blocks, const std::function<void(int64_t, int64_t, float*)>& body) {
  const Flow flow(problem);
  if (flow.with_bias) sum_bias_grad(flow, tuning, call);
  sum_parts(flow, tuning, call, parts, call.output<float>(0), [&](float* first) {
    call.parallel(parts * blocks, [&](int64_t task) {
      body(task / blocks, task % blocks, first + task / blocks * flow.weights());
    });
  });
}

// The parts take a few blocks of memory at most, unless a sum would be too long for float32.
int64_t parts_for(const Flow& flow, const Tuning& tuning, int64_t terms, int64_t least) {
  constexpr int64_t kMostParts = 128, kBlocksOfMemory = 16, kLongestSum = 1 << 17;
  const int64_t bytes = flow.weights() * kFloatBytes;
  const int64_t cheap = min(min(kMostParts, terms / least), kBlocksOfMemory * tuning.block_bytes / bytes);
  return max(ceil_div(terms, kLongestSum), cheap);
}

}  // namespace poolgrad::convolution
