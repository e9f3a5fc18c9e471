#include "families/pooling/simd/tiling.h"

namespace poolgrad::pooling::POOLGRAD_ISA {
namespace {

// Where bands overlap, work is done twice. A band is at least this many times as long as the overlap.
constexpr int64_t kBandPerOverlap = 6;

Band forward_band(const Windows& axis, Range windows) {
  if (axis.adaptive) {
    return {{adaptive_cells(axis, windows.begin).begin, adaptive_cells(axis, windows.end - 1).end}, windows};
  }
  const int64_t begin = windows.begin * axis.stride - axis.pad_begin;
  const int64_t end = (windows.end - 1) * axis.stride - axis.pad_begin + axis.extent();
  return {{max(0, begin), min(axis.size, end)}, windows};
}

Band backward_band(const Windows& axis, Range cells) {
  return {cells, {axis.around(cells.begin).begin, axis.around(cells.end - 1).end}};
}

}  // namespace

Tiling::Tiling(const Job& job, Direction direction)
    : axes{job.axes[0], job.axes[1], job.axes[2]}, outer(kMaxAxes - job.rank), planes(job.planes) {
  const Windows axis(job, outer);
  x_slice = job.x_plane / axis.size * job.cell;
  y_slice = job.y_plane / axis.output * job.cell;

  const int64_t plane = max(job.x_plane, job.y_plane) * job.cell;
  const int64_t overlap = axis.adaptive ? 0 : max(0, axis.extent() - axis.stride);
  const int64_t wanted = max(max(1, job.tile_cells * axis.size / plane), kBandPerOverlap * overlap);
  const int64_t count = max(1, (axis.size + wanted / 2) / wanted);

  if (direction == Forward) {
    const int64_t step = ceil_div(axis.output, count);
    for (int64_t begin = 0; begin < axis.output; begin += step) {
      bands.push(forward_band(axis, {begin, min(axis.output, begin + step)}));
    }
  } else {
    const int64_t step = round_up(ceil_div(axis.size, count), axis.stride);
    for (int64_t begin = 0; begin < axis.size; begin += step) {
      bands.push(backward_band(axis, {begin, min(axis.size, begin + step)}));
    }
  }

  group = bands.size() > 1 ? 1 : min(planes, max(1, job.tile_cells / plane));
  if (bands.size() == 1) bands[0] = {{0, axis.size}, {0, axis.output}};
  for (const Band& band : bands) {
    most_x = max(most_x, group * length(band.cells) * x_slice);
    most_y = max(most_y, group * length(band.windows) * y_slice);
  }
}

Tile Tiling::tile(int64_t index) const {
  const int64_t plane = index / bands.size() * group;
  const int64_t count = min(group, planes - plane);
  const Band& band = bands[index % bands.size()];
  return {(plane * axes[outer].size + band.cells.begin) * x_slice,
          count * length(band.cells) * x_slice,
          (plane * axes[outer].output + band.windows.begin) * y_slice,
          count * length(band.windows) * y_slice,
          count,
          index % bands.size()};
}

Band Tiling::along(int axis, const Band& band) const {
  return axis == outer ? band : Band{{0, axes[axis].size}, {0, axes[axis].output}};
}

}  // namespace poolgrad::pooling::POOLGRAD_ISA
