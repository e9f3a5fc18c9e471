// AdaptiveAveragePool and AdaptiveMaxPool, channels first.
//
// The rows under one row of windows are first combined into a single row, in whole vectors. Each window is
// then a short stretch of that row.
#include "families/pooling/simd/tiling.h"

namespace poolgrad::pooling::POOLGRAD_ISA {
namespace {

// Narrower windows are cheaper cell by cell than through a reduction across lanes.
constexpr int64_t kNarrowestForVectors = 4;

constexpr int kVectorsInBlock = 64;

// The rows of X under one row of windows, as offsets from the start of the tile's part of a plane.
struct Rows {
  const int32_t* offsets;
  int64_t count;
};

template <class T, class F>
POOLGRAD_INLINE void sum_rows(F* __restrict sums, const T* x, int64_t width, Rows rows, Prefetch& prefetch) {
  for (int64_t cell = 0; cell < width; cell += kLanes<F>) {
    Vec<F> sum = {};
    for (int64_t row = 0; row < rows.count; ++row) {
      sum += load(x + rows.offsets[row] + cell);
      prefetch.advance();
    }
    store(sums + cell, sum);
  }
}

template <class F>
POOLGRAD_INLINE F sum_cells(const F* sums, int64_t count) {
  if (count < kNarrowestForVectors) {
    F sum = sums[0];
    for (int64_t i = 1; i < count; ++i) sum += sums[i];
    return sum;
  }
  Vec<F> sum = {};
  while (count > kLanes<F>) {
    // Blocks keep the rounding error of a long row small.
    Vec<F> block = {};
    for (int i = 0; i < kVectorsInBlock && count > kLanes<F>; ++i, count -= kLanes<F>, sums += kLanes<F>) {
      block += load(sums);
    }
    sum += block;
  }
  sum += keep(lane_numbers<Int<F>>() < static_cast<Int<F>>(count), load(sums));
  return across_lanes<kLanes<F>>(sum, [](Vec<F> a, Vec<F> b) { return a + b; })[0];
}

template <class F>
constexpr Int<F> kLargest = sizeof(F) == 8 ? INT64_MAX : INT32_MAX;

// Integers in the order of the values: both zeros are equal, and so are all NaNs, above the rest.
template <class F>
POOLGRAD_INLINE Ints<F> rank_of(Vec<F> value) {
  const Ints<F> magnitude = (Ints<F>)value & kLargest<F>;
  // NOLINTNEXTLINE(misc-redundant-expression): true for NaN
  return value != value ? splat(kLargest<F>) : (Ints<F>)value < 0 ? -magnitude : magnitude;
}

// For each cell of the row, the rank of its first winner among `rows`, and that winner's offset.
template <class T, class I>
POOLGRAD_INLINE void search_rows(I* __restrict ranks, I* __restrict offsets, const T* x, int64_t width,
                                 Rows rows, Prefetch& prefetch) {
  using F = Wide<T>;
  for (int64_t cell = 0; cell < width; cell += kLanes<F>) {
    Vec<F> best = load(x + rows.offsets[0] + cell);
    Ints<F> offset = splat<I>(rows.offsets[0]);
    prefetch.advance();
    for (int64_t row = 1; row < rows.count; ++row) {
      const Vec<F> rival = load(x + rows.offsets[row] + cell);
      const auto wins = beats(rival, best);
      best = wins ? rival : best;
      offset = wins ? splat<I>(rows.offsets[row]) : offset;
      prefetch.advance();
    }
    store_as(ranks + cell, rank_of<F>(best));
    store_as(offsets + cell, offset + lane_numbers<Int<F>>() + static_cast<I>(cell));
  }
}

// The lowest offset among the cells of the highest rank.
template <class F, class I>
POOLGRAD_INLINE I search_cells(const I* ranks, const I* offsets, int64_t count) {
  if (count < kNarrowestForVectors) {
    I rank = ranks[0], offset = offsets[0];
    for (int64_t i = 1; i < count; ++i) {
      const I wins = -static_cast<I>((ranks[i] > rank) | ((ranks[i] == rank) & (offsets[i] < offset)));
      offset ^= (offset ^ offsets[i]) & wins;  // a branch here would be a coin toss
      rank = ranks[i] > rank ? ranks[i] : rank;
    }
    return offset;
  }
  using V = Ints<F>;
  const auto larger = [](V a, V b) { return a > b ? a : b; };
  const auto smaller = [](V a, V b) { return a < b ? a : b; };
  const auto ranks_at = [&](int64_t i) {
    return lane_numbers<Int<F>>() < static_cast<I>(count - i) ? load_as<V>(ranks + i)
                                                              : splat<I>(~kLargest<F>);
  };
  V highest = ranks_at(0);
  for (int64_t i = kLanes<F>; i < count; i += kLanes<F>) highest = larger(highest, ranks_at(i));
  highest = across_lanes<kLanes<F>>(highest, larger);
  V first = splat(kLargest<F>);
  for (int64_t i = 0; i < count; i += kLanes<F>) {
    first = smaller(first, ranks_at(i) == highest ? load_as<V>(offsets + i) : first);
  }
  return across_lanes<kLanes<F>>(first, smaller)[0];
}

template <class T>
class AdaptivePool final : public Kernel {
  using F = Wide<T>;
  using I = Int<F>;
  static constexpr int kL = kLanes<F>;

 public:
  explicit AdaptivePool(const Job& job) : Kernel(job), tiling_(job, Tiling::Forward) {
    units_ = tiling_.tiles();
    const Windows depth(job, kDepth), height(job, kHeight), width(job, kWidth);
    for (int64_t window = 0; window < width.output; ++window) stretches_.push(adaptive_cells(width, window));
    row_ends_.push(0);
    for (const Band& band : tiling_.bands) {
      first_of_band_.push(row_ends_.size() - 1);
      const Range depths = tiling_.along(kDepth, band).windows,
                  heights = tiling_.along(kHeight, band).windows;
      const int64_t origin = job.rank == 1 ? 0 : band.cells.begin * tiling_.x_slice;
      for (int64_t d = depths.begin; d < depths.end; ++d) {
        for (int64_t h = heights.begin; h < heights.end; ++h) {
          add_rows(adaptive_cells(depth, d), adaptive_cells(height, h), origin);
        }
      }
    }
    first_of_band_.push(row_ends_.size() - 1);

    const int64_t row = min(width.size, tiling_.most_x) + 2 * kL;
    x_ = reserve<T>(tiling_.most_x + 2 * kL);
    sums_ = reserve<F>(row);
    ranks_ = reserve<I>(row);
    offsets_ = reserve<I>(row);
    means_ = reserve<F>(tiling_.most_y);
  }

  bool run_units(const Tensors& tensors, Range units, void* scratch) const override {
    for (int64_t unit = units.begin; unit < units.end; ++unit) {
      job_.op == Op::AdaptiveMaxPool ? pool<true>(tensors, tiling_.tile(unit), scratch)
                                     : pool<false>(tensors, tiling_.tile(unit), scratch);
    }
    return true;
  }

 private:
  void add_rows(Range depths, Range heights, int64_t origin) {
    for (int64_t d = depths.begin; d < depths.end; ++d) {
      for (int64_t h = heights.begin; h < heights.end; ++h) {
        rows_.push(static_cast<int32_t>((d * job_.axes[kHeight].size + h) * job_.axes[kWidth].size - origin));
      }
    }
    row_ends_.push(rows_.size());
  }

  template <bool Max>
  POOLGRAD_NOINLINE void pool(const Tensors& tensors, const Tile tile, void* scratch) const {
    const T* tensor = static_cast<const T*>(tensors.x);
    const T* x =
        with_margins(tensor, job_.planes * job_.x_plane, tile.x_offset, tile.x_count, kL, x_.in(scratch));
    T* y = static_cast<T*>(tensors.y) + tile.y_offset;
    F *const sums = sums_.in(scratch), *const means = means_.in(scratch);
    I *const ranks = ranks_.in(scratch), *const offsets = offsets_.in(scratch);

    const Band band = tiling_.along(kWidth, tiling_.bands[tile.band]);
    const int64_t width = length(band.cells), begin = first_of_band_[tile.band],
                  end = first_of_band_[tile.band + 1];
    const int64_t vectors = tile.planes * (row_ends_[end] - row_ends_[begin]) * ceil_div(width, kL);
    Prefetch next_x(tensor + tile.x_offset + tile.x_count, tile.x_count, vectors);

    int64_t done = 0;
    for (int64_t plane = 0; plane < tile.planes; ++plane, x += tile.planes > 1 ? job_.x_plane : 0) {
      for (int64_t list = begin; list < end; ++list) {
        const Rows rows = {rows_.data() + row_ends_[list], row_ends_[list + 1] - row_ends_[list]};
        Max ? search_rows(ranks, offsets, x, width, rows, next_x) : sum_rows(sums, x, width, rows, next_x);
        for (int64_t window = band.windows.begin; window < band.windows.end; ++window, ++done) {
          const int64_t first = stretches_[window].begin - band.cells.begin,
                        count = length(stretches_[window]);
          if constexpr (Max) {
            const I offset = search_cells<F>(ranks + first, offsets + first, count);
            y[done] = x[offset];
            tensors.indices_out[tile.y_offset + done] = tile.x_offset + plane * job_.x_plane + offset;
          } else {
            means[done] = sum_cells(sums + first, count) / static_cast<F>(rows.count * count);
          }
        }
      }
    }
    if (!Max) convert(y, means, done);
  }

  Tiling tiling_;
  Table<Range> stretches_;  // of each window along the width
  Table<int32_t> rows_;     // one list for each row of windows in each band
  Table<int64_t> row_ends_;
  Table<int64_t> first_of_band_;
  Slot<T> x_;
  Slot<F> sums_, means_;
  Slot<I> ranks_, offsets_;
};

}  // namespace

PoolPlan* adaptive_pool(const Job& job) {
  return suits_narrower_build(job, Windows(job, kWidth).kernel) ? nullptr : make_kernel<AdaptivePool>(job);
}

}  // namespace poolgrad::pooling::POOLGRAD_ISA
