#include "families/convolution/regions.h"

#include <algorithm>
#include <numeric>

namespace poolgrad::convolution {
namespace {

constexpr int64_t kMostStretches = 1 << 12, kMostRegions = 1 << 20, kMostTaps = 1 << 16;

}  // namespace

int64_t phases_along(const Flow& flow, int axis) {
  return flow.reversed ? min(flow.axes[axis].stride, flow.axes[axis].size) : 1;
}

Phase phase_of(const Flow& flow, int along, int64_t x) {
  const Axis& axis = flow.axes[along];
  if (!flow.reversed)
    return {{axis.output, 0, -axis.pad_begin, 0, axis.kernel}, {1, axis.stride, 1, axis.dilation}};
  // Reversed, tap t of cell x lies on dY's cell (x - lead + t * dilation) / stride, if that is whole.
  const int64_t common = std::gcd(axis.stride, axis.dilation), period = axis.stride / common;
  const int64_t lead = (axis.kernel - 1) * axis.dilation - axis.pad_begin;
  int64_t tap = 0;
  while (tap < axis.kernel && (x - lead + tap * axis.dilation) % axis.stride != 0) ++tap;
  return {{ceil_div(axis.size - x, axis.stride), x, (x - lead + tap * axis.dilation) / axis.stride, tap,
           ceil_div(axis.kernel - tap, period)},
          {axis.stride, 1, period, axis.dilation / common}};
}

Range Phase::taps_inside(int64_t cell, int64_t size) const {
  const int64_t source = all.source + cell * steps.source;
  const auto taps_before = [&](int64_t limit) {
    return min(all.taps, ceil_div(max(0, limit - source), steps.source_of_tap));
  };
  return {taps_before(0), taps_before(size)};
}

int64_t Phase::cells_alike(int64_t cell, int64_t size) const {
  const auto [first, end] = taps_inside(cell, size);
  const int64_t source = all.source + cell * steps.source;
  int64_t count = all.count - cell;
  if (first > 0) count = min(count, ceil_div(-(source + (first - 1) * steps.source_of_tap), steps.source));
  if (end > 0) count = min(count, ceil_div(size - (source + (end - 1) * steps.source_of_tap), steps.source));
  return count;
}

Regions::Regions(const Flow& flow) : flow_(flow) {
  int64_t regions = 1;
  for (int i = 0; i < kMaxAxes; ++i) {
    for (int64_t x = 0; fit_ && x < phases_along(flow, i); ++x) add_phase(i, phase_of(flow, i, x));
    regions *= static_cast<int64_t>(lines_[i].stretches.size());
  }
  fit_ = fit_ && regions <= kMostRegions && flow.taps <= kMostTaps;
}

// Cuts a phase wherever one of its taps enters or leaves the source.
void Regions::add_phase(int axis, const Phase& phase) {
  Line& line = lines_[axis];
  const auto& [all, steps] = phase;
  line.steps = steps;
  for (int64_t cell = 0; fit_ && cell < all.count; cell += line.stretches.back().count) {
    const Range taps = phase.taps_inside(cell, flow_.source_size(axis));
    line.stretches.push_back({phase.cells_alike(cell, flow_.source_size(axis)),
                              all.result + cell * steps.result,
                              all.source + cell * steps.source + taps.begin * steps.source_of_tap,
                              all.tap + taps.begin * steps.tap, length(taps)});
    fit_ = line.stretches.size() <= kMostStretches;
  }
}

double Regions::tap_count() const {
  auto count = static_cast<double>(flow_.batch);
  for (const Line& line : lines_) {
    double along = 0;
    for (const Stretch& stretch : line.stretches)
      along += static_cast<double>(stretch.count) * static_cast<double>(stretch.taps);
    count *= along;
  }
  return count;
}

void Regions::visit(int64_t index, int64_t parts, int64_t granule, int64_t most,
                    const std::function<void(const Cells&)>& body) const {
  const Scratch offsets(2 * most * int64_t{sizeof(int64_t)});
  auto *const source_at = offsets.as<int64_t>(), *const result_at = source_at + most;
  std::vector<Segment> taps;
  std::vector<int64_t> fresh;
  for (const Stretch& depth : lines_[kDepth].stretches) {
    for (const Stretch& height : lines_[kHeight].stretches) {
      for (const Stretch& width : lines_[kWidth].stretches) {
        const Range part =
            portion(flow_.batch * depth.count * height.count * width.count, index, parts, granule);
        if (length(part) == 0) continue;
        const Region region = {&depth, &height, &width};
        list_taps(region, taps, fresh);
        const int64_t step = min(most, block_size(length(part), most, granule));
        for (int64_t begin = part.begin; begin < part.end; begin += step) {
          const Range cells = {begin, min(part.end, begin + step)};
          list_cells(region, cells, source_at, result_at);
          body({length(cells), source_at, result_at, taps, fresh});
        }
      }
    }
  }
}

void Regions::list_taps(const Region& region, std::vector<Segment>& taps, std::vector<int64_t>& fresh) const {
  taps.clear();
  fresh.clear();
  for (int64_t d = 0; d < region[kDepth]->taps; ++d) {
    for (int64_t h = 0; h < region[kHeight]->taps; ++h) {
      for (int64_t w = 0; w < region[kWidth]->taps; ++w) {
        const int64_t along[] = {d, h, w};
        int64_t cell = 0, number = 0;
        bool is_fresh = true;
        for (int i = 0; i < kMaxAxes; ++i) {
          cell = cell * flow_.source_size(i) + along[i] * lines_[i].steps.source_of_tap;
          number = number * flow_.axes[i].kernel + region[i]->tap + along[i] * lines_[i].steps.tap;
          is_fresh = is_fresh && along[i] >= region[i]->taps - lines_[i].steps.source;
        }
        taps.push_back({cell * flow_.groups * flow_.depth, number, 1});
        if (is_fresh) fresh.push_back(taps.back().a);
      }
    }
  }
}

void Regions::list_cells(const Region& region, Range cells, int64_t* source_at, int64_t* result_at) const {
  const int64_t source_channels = flow_.groups * flow_.depth, result_channels = flow_.groups * flow_.columns;
  const bool has_taps = region[kDepth]->taps > 0 && region[kHeight]->taps > 0 && region[kWidth]->taps > 0;
  int64_t along[kMaxAxes], image = cells.begin;
  for (int i = kWidth; i >= 0; --i) {
    along[i] = image % region[i]->count;
    image /= region[i]->count;
  }
  for (int64_t left = length(cells); left > 0;) {
    int64_t source = image, result = image;
    for (int i = 0; i < kMaxAxes; ++i) {
      source = has_taps
                   ? source * flow_.source_size(i) + region[i]->source + along[i] * lines_[i].steps.source
                   : 0;
      result = result * flow_.result_size(i) + region[i]->result + along[i] * lines_[i].steps.result;
    }
    const int64_t run = min(left, region[kWidth]->count - along[kWidth]);
    const int64_t source_step = has_taps && run > 1 ? lines_[kWidth].steps.source * source_channels : 0;
    const int64_t result_step = run > 1 ? lines_[kWidth].steps.result * result_channels : 0;
    source *= source_channels;
    result *= result_channels;
    for (int64_t i = 0; i < run; ++i, source += source_step, result += result_step) {
      *source_at++ = source;
      *result_at++ = result;
    }
    left -= run;
    along[kWidth] = 0;
    if (++along[kHeight] < region[kHeight]->count) continue;
    along[kHeight] = 0;
    if (++along[kDepth] < region[kDepth]->count) continue;
    along[kDepth] = 0;
    ++image;
  }
}

void list_segments(const std::vector<Segment>& taps, int64_t channels, int64_t rows_per_tap,
                   std::vector<Segment>& segments) {
  segments.clear();
  for (const Segment& tap : taps) {
    Segment* last = segments.empty() ? nullptr : &segments.back();
    if (last && last->a + last->depth == tap.a && last->b + last->depth == tap.b * rows_per_tap) {
      last->depth += channels;
    } else {
      segments.push_back({tap.a, tap.b * rows_per_tap, channels});
    }
  }
}

}  // namespace poolgrad::convolution
