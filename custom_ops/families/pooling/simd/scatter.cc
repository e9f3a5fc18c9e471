// The gradient of max pooling as a scatter, in either layout.
//
// Each element of dY is added to its winner in a tile of zeros that stays in the cache, and the tile is then
// written out once. The cost does not depend on the window's size.
#include "families/pooling/simd/position_check.h"
#include "families/pooling/simd/tiling.h"

namespace poolgrad::pooling::POOLGRAD_ISA {
namespace {

// dY is widened this many elements at a time.
constexpr int64_t kChunk = 1024;

template <class T>
const Wide<T>* widened(const T* dy, int64_t count, Wide<T>* buffer) {
  if constexpr (std::is_same_v<T, Wide<T>>) {
    return dy;
  } else {
    convert(buffer, dy, count);
    return buffer;
  }
}

// Scatters `runs` runs of `count` windows. A run's first window has its first tap at sums[origin + corner],
// and each next one is `step` further.
template <int Step, class F>
POOLGRAD_NOINLINE void scatter_runs(F* sums, int64_t origin, const int32_t* corners, int64_t runs,
                                    int64_t count, int64_t step, const F* dy, const uint8_t* positions,
                                    const int32_t* tap_offsets) {
  constexpr int kUnroll = 8;
  if (Step) step = Step;
  for (int64_t run = 0; run < runs; ++run) {
    F* corner = sums + (origin + corners[run]);
    int64_t left = count;
    const auto scatter = [&](int windows) {
      // The offsets come first, so that no load has to wait for the address of an earlier store.
      int64_t offsets[kUnroll];
      for (int i = 0; i < windows; ++i) offsets[i] = tap_offsets[positions[i]];
      for (int i = 0; i < windows; ++i) corner[i * step + offsets[i]] += dy[i];
      corner += windows * step;
      positions += windows;
      dy += windows;
      left -= windows;
    };
    while (left >= kUnroll) {
      prefetch_address<3>(reinterpret_cast<uintptr_t>(dy) + 2048);
      scatter(kUnroll);
    }
    if (left & 4) scatter(4);
    if (left & 2) scatter(2);
    if (left & 1) scatter(1);
  }
}

template <class T>
class ScatterByPositions final : public Kernel {
  using F = Wide<T>;

 public:
  explicit ScatterByPositions(const Job& job)
      : Kernel(job), tiling_(job, Tiling::Backward), check_(job, tiling_) {
    units_ = tiling_.tiles();
    const Windows depth(job, kDepth), height(job, kHeight), width(job, kWidth);
    const auto offset = [&](int64_t d, int64_t h, int64_t w) {
      return static_cast<int32_t>(((d * height.size + h) * width.size + w) * job.cell);
    };
    for (int64_t d = 0; d < depth.kernel; ++d) {
      for (int64_t h = 0; h < height.kernel; ++h) {
        for (int64_t w = 0; w < width.kernel; ++w) {
          tap_offsets_.push(offset(d * depth.dilation, h * height.dilation, w * width.dilation));
        }
      }
    }

    // A run is a row of windows, or with channels last the channels of one.
    const int64_t runs_in_row = job.cell == 1 ? 1 : width.output;
    const auto start = [](const Windows& axis, int64_t window) {
      return window * axis.stride - axis.pad_begin;
    };
    for (int64_t plane = 0; plane < tiling_.group; ++plane) {
      for (int64_t d = 0; d < depth.output; ++d) {
        for (int64_t h = 0; h < height.output; ++h) {
          for (int64_t w = 0; w < runs_in_row; ++w) {
            corners_.push(offset(plane * depth.size + start(depth, d), start(height, h), start(width, w)));
          }
        }
      }
    }

    for (const Axis& axis : job.axes) rows_join_ &= axis.stride == 1 && axis.output == axis.size;

    // Windows that straddle a band's ends scatter into the margins, which are dropped.
    margin_ = tiling_.bands.size() > 1 ? (Windows(job, tiling_.outer).extent() - 1) * tiling_.x_slice : 0;
    const int64_t padding = -corners_[0];
    sums_ = reserve<F>(tiling_.most_x + margin_ + width.stride, margin_ + padding);
    dy_ = reserve<F>(std::is_same_v<T, F> ? 0 : tiling_.most_y);
  }

  bool run_units(const Tensors& tensors, Range units, void* scratch) const override {
    Output<T> output(static_cast<T*>(tensors.dx), 0, nullptr, job_.streams);
    F* const buffer = sums_.in(scratch);
    std::memset(buffer - margin_, 0, margin_ * sizeof(F));

    for (int64_t unit = units.begin; unit < units.end; ++unit) {
      const Tile tile = tiling_.tile(unit);
      const Band& band = tiling_.bands[tile.band];
      const int64_t first = band.windows.begin * tiling_.y_slice;
      const uint8_t* positions = tensors.positions + tile.y_offset;
      if (!check_.passes(positions, first / job_.cell, tile.y_count / job_.cell)) return false;

      output.open(tile.x_offset, tile.x_count);
      std::memset(buffer, 0, (tile.x_count + margin_) * sizeof(F));
      const F* dy = widened(static_cast<const T*>(tensors.dy) + tile.y_offset, tile.y_count, dy_.in(scratch));
      scatter(buffer, band, tile, dy, positions);
      output.close_from(buffer);
    }
    return true;
  }

 private:
  void scatter(F* sums, const Band& band, const Tile& tile, const F* dy, const uint8_t* positions) const {
    if (tile.y_count == 0) return;
    const int64_t step = job_.cell == 1 ? job_.axes[kWidth].stride : 1;
    const int64_t count = job_.cell == 1 ? length(tiling_.along(kWidth, band).windows) : job_.cell;
    int64_t origin = -band.cells.begin * tiling_.x_slice;
    const int32_t* corners = corners_.data();
    if (job_.cell == 1 && job_.rank == 1) {
      origin += band.windows.begin * step;
    } else {
      corners += band.windows.begin * tiling_.y_slice / count;
    }
    const int64_t run = rows_join_ ? tile.y_count : count;
    specialise<1, 2>(step, [&](auto known) {
      scatter_runs<known.value>(sums, origin, corners, tile.y_count / run, run, step, dy, positions,
                                tap_offsets_.data());
    });
  }

  Tiling tiling_;
  PositionCheck check_;
  Table<int32_t> tap_offsets_;
  Table<int32_t> corners_;
  bool rows_join_ = true;  // each run starts where the last one ended, so that a tile is a single run
  int64_t margin_;
  Slot<F> sums_, dy_;
};

// Returns false for an index outside [origin, origin + cells).
template <class F>
POOLGRAD_NOINLINE bool scatter_indices(F* sums, uint64_t origin, uint64_t cells, const F* dy,
                                       const int64_t* indices, int64_t count) {
#pragma GCC unroll 4
  for (int64_t i = 0; i < count; ++i) {
    const uint64_t cell = static_cast<uint64_t>(indices[i]) - origin;
    if (cell >= cells) return false;
    sums[cell] += dy[i];
  }
  return true;
}

// For half types with few indices, where converting the whole tile would cost the most: only the cells of
// `sums` that an index names are cleared, summed and converted.
template <class T>
bool scatter_sparsely(T* tile, float* sums, uint64_t origin, uint64_t cells, const T* dy,
                      const int64_t* indices, int64_t count, float* wide, T* narrow) {
  for (int64_t i = 0; i < count; ++i) {
    const uint64_t cell = static_cast<uint64_t>(indices[i]) - origin;
    if (cell >= cells) return false;
    sums[cell] = 0;
  }
  convert(wide, dy, count);
  for (int64_t i = 0; i < count; ++i) wide[i] = sums[indices[i] - origin] += wide[i];
  convert(narrow, wide, count);
  std::memset(tile, 0, cells * sizeof(T));
  for (int64_t i = 0; i < count; ++i) tile[indices[i] - origin] = narrow[i];  // the last has the whole sum
  return true;
}

// Indices carry no geometry, so a tile is never less than a plane.
template <class T>
class ScatterByIndices final : public Kernel {
  using F = Wide<T>;

  // A larger tile would not stay in the cache, and is summed in dX itself if the type allows.
  static constexpr int64_t kLargestBuffered = 32;
  static constexpr int64_t kCellsForSparse = 24;

 public:
  explicit ScatterByIndices(const Job& job)
      : Kernel(job),
        x_plane_(job.x_plane * job.cell),
        y_plane_(job.y_plane * job.cell),
        sparse_(job.x_plane >= kCellsForSparse * job.y_plane),
        in_place_(std::is_same_v<T, F> &&
                  (sparse_ || !job.streams || x_plane_ > kLargestBuffered * job.tile_cells)) {
    // Then it is nearly all clearing, which the C library does faster in long stretches.
    const int64_t tiles = sparse_ && in_place_ ? kLargestBuffered / 2 : 1;
    group_ = min(job.planes, max(1, tiles * job.tile_cells / x_plane_));
    units_ = ceil_div(job.planes, group_);
    const int64_t sparse_planes = sparse_ && !in_place_ ? group_ : 0;
    sums_ = reserve<F>(in_place_ ? 0 : group_ * x_plane_);
    dy_ = reserve<F>(max(kChunk, sparse_planes * y_plane_));
    narrow_ = reserve<T>(sparse_planes * y_plane_);
    buffer_ = reserve<T>(sparse_planes * x_plane_);
  }

  bool run_units(const Tensors& tensors, Range units, void* scratch) const override {
    Output<T> output(static_cast<T*>(tensors.dx), INT64_MAX, buffer_.in(scratch), job_.streams);
    for (int64_t unit = units.begin; unit < units.end; ++unit) {
      const int64_t plane = unit * group_, planes = min(group_, job_.planes - plane);
      const int64_t origin = plane * x_plane_, cells = planes * x_plane_, count = planes * y_plane_;
      const T* dy = static_cast<const T*>(tensors.dy) + plane * y_plane_;
      const int64_t* indices = tensors.indices + plane * y_plane_;
      F* sums = in_place_ ? static_cast<F*>(tensors.dx) + origin : sums_.in(scratch);
      T* tile = output.open(origin, cells);

      if constexpr (!std::is_same_v<T, F>) {
        if (sparse_) {
          if (!scatter_sparsely(tile, sums, origin, cells, dy, indices, count, dy_.in(scratch),
                                narrow_.in(scratch))) {
            return false;
          }
          output.close();
          continue;
        }
      }
      std::memset(sums, 0, cells * sizeof(F));
      for (int64_t done = 0; done < count; done += kChunk) {
        const int64_t part = min(kChunk, count - done);
        const F* values = widened(dy + done, part, dy_.in(scratch));
        if (!scatter_indices(sums, origin, cells, values, indices + done, part)) return false;
      }
      if (!in_place_) output.close_from(sums);
    }
    return true;
  }

 private:
  int64_t x_plane_, y_plane_, group_ = 1;
  bool sparse_, in_place_;
  Slot<F> sums_, dy_;
  Slot<T> narrow_, buffer_;
};

}  // namespace

PoolPlan* any_scatter_by_positions(const Job& job) { return make_kernel<ScatterByPositions>(job); }

PoolPlan* scatter_by_positions(const Job& job) {
  const bool too_narrow = job.cell == 1 ? suits_narrower_build(job, job.axes[kWidth].output)
                                        : !fills_a_vector(job) && kVectorBytes > 16;
  return too_narrow ? nullptr : any_scatter_by_positions(job);
}

PoolPlan* scatter_by_indices(const Job& job) { return make_kernel<ScatterByIndices>(job); }

}  // namespace poolgrad::pooling::POOLGRAD_ISA
