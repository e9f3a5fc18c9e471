// What the gradients of the box pools share: their checks, and the sum over the boxes of one image.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>

#include "core/half.h"
#include "core/window.h"
#include "families/roi/sizes.h"

namespace poolgrad::roi {

// The inputs begin with dY, X and rois.
inline Sizes checked_sizes(const Inputs& inputs, int64_t values_in_box, float spatial_scale) {
  const Shape &dy = inputs.shapes[0], &x = inputs.shapes[1];
  if (x.size() != 4) fail("X has rank ", rank_of(x), ", expected 4: batch, channels, height and width");
  if (dy.size() != 4) fail("dY has rank ", rank_of(dy), ", expected 4: boxes, channels, height and width");
  check_image_sizes("X's shape", x, false);
  check_image_sizes("dY's shape", dy, false);
  if (dy[1] != x[1]) fail("dY has shape ", dy, ", expected ", x[1], " channels for X of shape ", x);
  if (x[0] == 0 && dy[0] > 0) fail("X has shape ", x, ", expected an image for box 0");
  check_shape("rois", inputs.shapes[2], {dy[0], values_in_box});
  return {inputs.type, x[0], x[1], x[2], x[3], dy[0], dy[2], dy[3], spatial_scale};
}

// A box's left, top, right and bottom in cells of X. The limit bounds the samples along a side.
template <class F, class T>
std::array<F, 4> scaled_box(const Sizes& sizes, int64_t box, const T* corners) {
  constexpr F kFarthest = 1 << 20;
  std::array<F, 4> scaled{};
  for (int i = 0; i < 4; ++i) {
    scaled[i] = static_cast<F>(widen(corners[i])) * sizes.spatial_scale;
    if (std::abs(scaled[i]) <= kFarthest) continue;
    fail("rois holds ", decimal(widen(corners[i])), " in box ", box,
         ", expected finite coordinates within 2^20 cells of the origin after spatial_scale");
  }
  return scaled;
}

[[noreturn]] inline void refuse_image(const Sizes& sizes, const char* name, const std::string& index,
                                      int64_t box) {
  fail(name, " holds batch index ", index, " for box ", box, ", which is out of range: expected 0 to ",
       sizes.batch - 1);
}

// One cell's values in neighbouring channels. They share a box's geometry, so loops over them are vectorised.
template <class F, int Lanes>
using Cell = std::array<F, Lanes>;

// Wide cells would be mostly idle on few channels, and would take much scratch on a huge plane. Within
// these limits 32 bits can number a plane's cells, or a bin's samples.
inline bool suits_wide_cells(const Sizes& sizes) {
  return sizes.channels >= kWideLanes / 2 && max(sizes.height, sizes.width) <= 4096 &&
         sizes.height * sizes.width <= (1 << 21);
}

// The planes, and the boxes' parts of dY, lie too far apart for the CPU to look ahead by itself.
inline void prefetch([[maybe_unused]] const void* from, [[maybe_unused]] int64_t bytes) {
#ifdef __GNUC__
  for (int64_t at = 0; at < bytes; at += 64) __builtin_prefetch(static_cast<const char*>(from) + at, 0, 2);
#endif
}

// Lanes beyond `planes` repeat the last plane.
template <class T, class F, size_t Lanes>
void interleave(std::array<F, Lanes>* to, const T* from, int64_t planes, int64_t cells) {
  const T* sources[Lanes];
  for (size_t lane = 0; lane < Lanes; ++lane)
    sources[lane] = from + min(static_cast<int64_t>(lane), planes - 1) * cells;
  for (int64_t cell = 0; cell < cells; ++cell) {
    for (size_t lane = 0; lane < Lanes; ++lane) to[cell][lane] = widen(sources[lane][cell]);
  }
}

template <class T, class F, size_t Lanes>
void separate(T* to, const std::array<F, Lanes>* from, int64_t planes, int64_t cells) {
  constexpr int64_t kCachedCells = 128;
  for (int64_t first = 0; first < cells; first += kCachedCells) {
    const int64_t end = min(cells, first + kCachedCells);
    for (int64_t lane = 0; lane < planes; ++lane) {
      T* plane = to + lane * cells;
      prefetch(plane + end, min(kCachedCells, cells - end) * static_cast<int64_t>(sizeof(T)));
      for (int64_t cell = first; cell < end; ++cell) plane[cell] = narrow<T>(from[cell][lane]);
    }
  }
}

// Where a box lies. Its image's boxes are taken from the top down, so that neighbours meet in the cache.
struct Place {
  int64_t image, top, box;
};

// Computes dX. A task owns a few planes of one image, so no sum depends on the threads. It calls
// add_row(box, row, dy, x, sums) on their cells for each row of bins. `x` is filled only if `reads_x`, and
// sums[-1] takes what belongs to no cell.
template <class T, int Lanes, class AddRow>
void sum_over_boxes(const Sizes& sizes, const Tuning& tuning, const Call& call, std::vector<Place> places,
                    bool reads_x, const AddRow& add_row) {
  using Values = Cell<Wide<T>, Lanes>;
  std::sort(places.begin(), places.end(),
            [](Place a, Place b) { return a.top != b.top ? a.top < b.top : a.box < b.box; });
  std::vector<Integers> boxes_of_image(sizes.batch);
  for (const Place place : places) boxes_of_image[place.image].push_back(place.box);

  const int64_t cells = sizes.height * sizes.width;
  const int64_t bins = sizes.boxes > 0 ? sizes.bin_rows * sizes.bin_columns : 0;
  const int64_t groups = ceil_div(sizes.channels, Lanes);
  const int64_t elements = (sizes.batch * cells + sizes.boxes * bins) * sizes.channels;
  const Split split(sizes.batch * groups, elements * element_size(sizes.type), tuning);
  const auto sum_unit = [&](int64_t unit, Values* dy, Values* x, Values* sums) {
    const int64_t image = unit / groups, channel = unit % groups * Lanes;
    const int64_t planes = min(Lanes, sizes.channels - channel),
                  offset = (image * sizes.channels + channel) * cells;
    const Integers& boxes = boxes_of_image[image];
    const auto dy_of = [&](int64_t box) {
      return call.input<T>(0) + (box * sizes.channels + channel) * bins;
    };
    std::fill_n(sums - 1, cells + 1, Values{});
    if (reads_x && !boxes.empty()) interleave(x, call.input<T>(1) + offset, planes, cells);
    for (size_t i = 0; i < boxes.size(); ++i) {
      interleave(dy, dy_of(boxes[i]), planes, bins);
      const T* next = dy_of(boxes[std::min(i + 1, boxes.size() - 1)]);
      for (int64_t row = 0; row < sizes.bin_rows; ++row) {
        prefetch(next + row * planes * sizes.bin_columns,
                 planes * sizes.bin_columns * element_size(sizes.type));
        add_row(boxes[i], row, dy + row * sizes.bin_columns, x, sums);
      }
    }
    separate(call.output<T>(0) + offset, sums, planes, cells);
  };
  call.parallel(split.tasks, [&](int64_t task) {
    const Scratch scratch((bins + 1 + (reads_x ? 2 : 1) * cells) * static_cast<int64_t>(sizeof(Values)));
    Values *const dy = scratch.as<Values>(), *const sums = dy + bins + 1;
    for (int64_t unit = split.of(task).begin; unit < split.of(task).end; ++unit)
      sum_unit(unit, dy, sums + cells, sums);
  });
}

}  // namespace poolgrad::roi
