#include "families/convolution/patches.h"

#include <algorithm>

namespace poolgrad::convolution {

std::vector<Patches> Patches::all_of(const Flow& flow, const Routines& routines) {
  constexpr int64_t kMostPhases = 4;  // along an axis
  for (int i = 0; i < kMaxAxes; ++i) {
    if (phases_along(flow, i) > kMostPhases) return {};
  }
  std::vector<Patches> all;
  for (int64_t d = 0; d < phases_along(flow, kDepth); ++d) {
    for (int64_t h = 0; h < phases_along(flow, kHeight); ++h) {
      for (int64_t w = 0; w < phases_along(flow, kWidth); ++w) {
        all.push_back({flow,
                       {phase_of(flow, kDepth, d), phase_of(flow, kHeight, h), phase_of(flow, kWidth, w)},
                       routines});
      }
    }
  }
  return all;
}

Patches::Patches(const Flow& flow, const std::array<Phase, kMaxAxes>& phases, const Routines& routines)
    : cells(flow.batch), flow_(flow), phases_(phases), routines_(&routines) {
  for (const Phase& phase : phases) {
    cells *= phase.all.count;
    taps *= phase.all.taps;
  }
}

int64_t Patches::tap_in_weights(int64_t tap) const {
  int64_t number = 0, step = 1;
  for (int i = kWidth; i >= 0; --i) {
    const Phase& phase = phases_[i];
    number += (phase.all.tap + tap % phase.all.taps * phase.steps.tap) * step;
    step *= flow_.axes[i].kernel;
    tap /= phase.all.taps;
  }
  return flow_.reversed ? flow_.taps - 1 - number : number;
}

bool Patches::is_dense() const {
  return std::all_of(flow_.axes, flow_.axes + kMaxAxes, [](const Axis& axis) {
    return axis.kernel == 1 && axis.stride == 1 && axis.size == axis.output;
  });
}

int64_t Patches::place_of(int64_t cell, Place& along) const {
  for (int i = kWidth; i >= 0; --i) {
    along[i] = cell % phases_[i].all.count;
    cell /= phases_[i].all.count;
  }
  return cell;
}

// What one cell reads of the source. Taps that lie side by side there make one piece.
void Patches::list_pieces(int64_t image, const Place& along, Range columns,
                          std::vector<Piece>& pieces) const {
  const auto cell_under = [&](int axis, int64_t tap) {
    return phases_[axis].all.source + along[axis] * phases_[axis].steps.source +
           tap * phases_[axis].steps.source_of_tap;
  };
  const auto add = [&](int64_t from, int64_t column, int64_t count) {
    const int64_t begin = max(column, columns.begin), end = min(column + count, columns.end);
    if (begin < end) pieces.push_back({from + begin - column, begin - columns.begin, end - begin});
  };
  const int64_t channels = flow_.depth, wide = phases_[kWidth].all.taps, high = phases_[kHeight].all.taps;
  const Range inside = phases_[kWidth].taps_inside(along[kWidth], flow_.source_size(kWidth));
  const int64_t together = phases_[kWidth].steps.source_of_tap == 1 ? length(inside) : 1;
  pieces.clear();
  for (int64_t line = columns.begin / (wide * channels); line * wide * channels < columns.end; ++line) {
    const int64_t d = cell_under(kDepth, line / high), h = cell_under(kHeight, line % high);
    if (d < 0 || d >= flow_.source_size(kDepth) || h < 0 || h >= flow_.source_size(kHeight)) continue;
    const int64_t first = ((image * flow_.source_size(kDepth) + d) * flow_.source_size(kHeight) + h) *
                          flow_.source_size(kWidth);
    for (int64_t tap = inside.begin; tap < inside.end; tap += together) {
      add((first + cell_under(kWidth, tap)) * channels, (line * wide + tap) * channels, together * channels);
    }
  }
}

void Patches::gather(const AnyRows& source, Range rows, Range columns, gemm::View<float> to) const {
  if (length(columns) == 0) return;
  const Phase& width = phases_[kWidth];
  const int64_t size = flow_.source_size(kWidth);
  const std::vector<int64_t> at =
      multiples(min(length(rows), width.all.count), min(width.steps.source, size) * flow_.depth);
  std::vector<Piece> pieces;
  for (int64_t row = rows.begin; row < rows.end;) {
    Place along;
    const int64_t image = place_of(row, along);
    list_pieces(image, along, columns, pieces);
    const int64_t count = min(rows.end - row, width.cells_alike(along[kWidth], size));
    int64_t copied = 0;
    for (const Piece& piece : pieces) copied += piece.count;
    for (int64_t i = 0; copied < length(columns) && i < count; ++i) std::fill_n(to[i], length(columns), 0.0F);
    if (copied > 0)
      routines_->copy_rows(source.from(0, at.data()), count, to.data, to.pitch, list_of(pieces));
    to = to.from(count, 0);
    row += count;
  }
}

void Patches::locate(Range rows, int64_t* at) const {
  for (int64_t row = rows.begin; row < rows.end;) {
    Place along;
    int64_t cell = place_of(row, along);
    for (int i = 0; i < kMaxAxes; ++i) {
      cell = cell * flow_.result_size(i) + phases_[i].all.result + along[i] * phases_[i].steps.result;
    }
    const int64_t end = min(rows.end, row + phases_[kWidth].all.count - along[kWidth]);
    for (; row < end; ++row, cell += phases_[kWidth].steps.result) *at++ = cell * flow_.columns;
  }
}

}  // namespace poolgrad::convolution
