// The gradient of average pooling, sliding or adaptive, channels first.
//
// A tile of dY is scaled once. Then, for each column of dX that is one vector wide, the rows of dY are spread
// along the width, and those vectors are summed along the depth and the height. Going down a column keeps its
// lane tables in registers, so that short rows cost no more than long ones.
#include "families/pooling/simd/divisors.h"

namespace poolgrad::pooling::POOLGRAD_ISA {
namespace {

// One term of a column's sum. Lane i takes dY's element offset + pattern[i] of the row, or nothing for -1.
struct Layer {
  int32_t offset;
  int32_t pattern;
};

// How the windows along the width feed each column of each band.
template <class F>
class Columns {
  static constexpr int kL = kLanes<F>;
  struct Pattern {
    Int<F> index[kL];
  };

 public:
  POOLGRAD_NOINLINE Columns(const Job& job, const Tiling& tiling, int64_t pitch) : width_(job, kWidth) {
    shifts = !width_.adaptive && width_.stride == 1 && job.rank > 1;
    Table<Layer> uneven;
    Table<int64_t> ends;
    for (const Band& whole : tiling.bands) {
      const Band band = tiling.along(kWidth, whole);
      if (ends.size() > 0 && tiling.outer != kWidth) break;
      first_of_band.push(ends.size());
      for (int64_t column = 0; column < ceil_div(length(band.cells), kL); ++column) {
        const int64_t before = uneven.size();
        const int64_t start = band.cells.begin + start_of(column, job.rank > 1 ? pitch : length(band.cells));
        add_layers({start, min(start + kL, band.cells.end)}, band.windows.begin, uneven);
        count = max(count, uneven.size() - before);
        ends.push(uneven.size());
      }
    }
    const Layer nothing = {0, intern(empty_pattern())};
    for (int64_t column = 0, next = 0; column < ends.size(); ++column) {
      for (int64_t i = 0; i < count; ++i) layers.push(next < ends[column] ? uneven[next++] : nothing);
    }
  }

  // The last column overlaps the one before it, instead of running over the row's end.
  static int64_t start_of(int64_t column, int64_t pitch) { return min(column * kL, max(0, pitch - kL)); }

  const Int<F>* patterns() const { return reinterpret_cast<const Int<F>*>(patterns_.data()); }

  bool shifts;        // whether each lane takes its own number or nothing, as at stride 1
  int64_t count = 1;  // layers in each column
  Table<Layer> layers;
  Table<int64_t> first_of_band;

 private:
  static Pattern empty_pattern() {
    Pattern pattern;
    for (Int<F>& index : pattern.index) index = -1;
    return pattern;
  }

  void add_layers(Range cells, int64_t origin, Table<Layer>& to) {
    // Each lane's windows that no layer has yet.
    Range left[kL];
    const int64_t lanes = length(cells);
    for (int64_t lane = 0; lane < lanes; ++lane) left[lane] = width_.around(cells.begin + lane);
    for (;;) {
      int64_t base = INT64_MAX;
      for (int64_t lane = 0; lane < lanes; ++lane) {
        Range& windows = left[lane];
        while (length(windows) > 0 && width_.tap_on(cells.begin + lane, windows.begin) < 0) ++windows.begin;
        if (length(windows) > 0) base = min(base, windows.begin - (shifts ? lane : 0));
      }
      if (base == INT64_MAX) return;
      Pattern pattern = empty_pattern();
      for (int64_t lane = 0; lane < lanes; ++lane) {
        const int64_t index = left[lane].begin - base;
        if (length(left[lane]) == 0 || (shifts ? index != lane : index >= kL)) continue;
        pattern.index[lane] = static_cast<Int<F>>(index);
        ++left[lane].begin;
      }
      to.push({static_cast<int32_t>(base - origin), intern(pattern)});
    }
  }

  // Patterns repeat along a row, so a long row needs few. A hash collision only costs a duplicate.
  int32_t intern(const Pattern& pattern) {
    uint32_t hash = 0;
    for (const Int<F> index : pattern.index) hash = (hash + static_cast<uint32_t>(index)) * 0x9e3779b1u;
    int32_t& known = recent_[hash >> 24];
    if (known >= patterns_.size() || std::memcmp(&patterns_[known], &pattern, sizeof pattern) != 0) {
      known = static_cast<int32_t>(patterns_.size());
      patterns_.push(pattern);
    }
    return known * kL;
  }

  Windows width_;
  Table<Pattern> patterns_;
  int32_t recent_[256] = {};
};

template <bool Shifts, class F>
POOLGRAD_INLINE Vec<F> spread(const F* row, const Layer* layers, int64_t count, const Int<F>* patterns) {
  const auto term = [&](const Layer& layer) {
    const auto index = load_as<Ints<F>>(patterns + layer.pattern);
    return keep(index >= 0, Shifts ? load(row + layer.offset) : pick(row + layer.offset, index));
  };
  Vec<F> sum = term(layers[0]);
  for (int64_t i = 1; i < count; ++i) sum += term(layers[i]);
  return sum;
}

// Spreads `rows` rows into one column.
template <bool Shifts, int Count, class F>
POOLGRAD_NOINLINE void spread_column(F* __restrict column, const F* dy, int64_t pitch, int64_t rows,
                                     const Layer* layers, int64_t count, const Int<F>* patterns,
                                     Prefetch& __restrict prefetch) {
#pragma GCC unroll 2
  for (int64_t row = 0; row < rows; ++row, dy += pitch, column += kLanes<F>) {
    store(column, spread<Shifts>(dy, layers, Count ? Count : count, patterns));
    prefetch.advance();
  }
}

// Spreads one row into all columns.
template <int Count, class T, class F>
POOLGRAD_NOINLINE void spread_row(T* __restrict dx, int64_t width, const F* dy, const Layer* layers,
                                  int64_t count, const Int<F>* patterns, Prefetch& __restrict prefetch) {
  if (Count) count = Count;
  for (int64_t cell = 0; cell < width; cell += kLanes<F>, layers += count) {
    store(dx + min(cell, max(0, width - kLanes<F>)), spread<false>(dy, layers, count, patterns));
    prefetch.advance();
  }
}

// Each list holds `count` offsets of vectors in `column`, whose sum is the next row of the result. If
// `Repeats`, the list ends with the number of rows that are copies of that sum.
template <int Count, bool Repeats, class T, class F>
POOLGRAD_NOINLINE void sum_rows(T* __restrict to, int64_t pitch, int64_t rows, const F* column,
                                const int32_t* lists, int64_t count, Prefetch& __restrict prefetch) {
  if (Count) count = Count;
  for (int64_t place = 0; place != rows * pitch; lists += count + Repeats) {
    Vec<F> sum = load(column + lists[0]);
    for (int64_t i = 1; i < count; ++i) sum += load(column + lists[i]);
    const Packed<T> packed = pack<T>(sum);
    const int64_t end = place + (Repeats ? lists[count] : 1) * pitch;
    do {
      store_as(to + place, packed);
      place += pitch;
    } while (Repeats && place != end);
    if (!Repeats) prefetch.advance();
  }
}

// The lists for sum_rows along the depth or the height. All have the same length, made up with a vector of
// zeros that lies just before the column.
class RowSums {
 public:
  POOLGRAD_NOINLINE RowSums(const Job& job, const Tiling& tiling, int axis, int64_t lanes) {
    if (axis < tiling.outer) return;
    const Windows windows(job, axis);
    count_ = windows.overlap();
    repeats_ = axis == kHeight && windows.stride > 2 * count_ - 1;
    // The depth goes first, while the height is still counted in windows.
    const int64_t inner = axis == kDepth ? job.axes[kHeight].output : 1;
    for (const Band& whole : tiling.bands) {
      const Band band = tiling.along(axis, whole);
      const int64_t blocks = axis == kDepth ? 1 : length(tiling.along(kDepth, whole).cells);
      first_of_band_.push(lists_.size());
      rows_of_band_.push(blocks * length(band.cells) * inner);
      most_rows = max(most_rows, tiling.group * blocks * length(band.cells) * inner);
      for (int64_t block = 0; block < tiling.group * blocks; ++block) {
        const int64_t origin = block * length(band.windows) - band.windows.begin;
        for (int64_t cell = band.cells.begin; cell < band.cells.end; ++cell) {
          for (int64_t i = 0; i < inner; ++i)
            add_list(windows, cell, (origin * inner + i) * lanes, inner * lanes, lanes);
          if (repeats_) count_repeat(cell > band.cells.begin);
        }
      }
    }
  }

  template <class T, class F>
  void run(T* to, int64_t pitch, const F* column, const Tile& tile, Prefetch& prefetch) const {
    const int32_t* lists = lists_.data() + first_of_band_[tile.band];
    const int64_t rows = tile.planes * rows_of_band_[tile.band];
    if (repeats_) {
      specialise<1, 2>(
          count_, [&](auto n) { sum_rows<n.value, true>(to, pitch, rows, column, lists, count_, prefetch); });
    } else {
      specialise<1, 2, 3>(count_, [&](auto n) {
        sum_rows<n.value, false>(to, pitch, rows, column, lists, count_, prefetch);
      });
    }
  }

  int64_t most_rows = 0;

 private:
  void add_list(const Windows& windows, int64_t cell, int64_t origin, int64_t step, int64_t lanes) {
    const int64_t end = lists_.size() + count_;
    const Range around = windows.around(cell);
    for (int64_t window = around.begin; window < around.end; ++window) {
      if (windows.tap_on(cell, window) >= 0) lists_.push(static_cast<int32_t>(origin + window * step));
    }
    while (lists_.size() < end) lists_.push(static_cast<int32_t>(-lanes));
  }

  // Ends the newest list, or merges it into the one before if they are the same.
  void count_repeat(bool may_merge) {
    const int64_t newest = lists_.size() - count_;
    if (may_merge &&
        std::memcmp(&lists_[newest - count_ - 1], &lists_[newest], count_ * sizeof(int32_t)) == 0) {
      ++lists_[newest - 1];
      lists_.shorten(newest);
    } else {
      lists_.push(1);
    }
  }

  int64_t count_ = 0;
  bool repeats_ = false;
  Table<int32_t> lists_;
  Table<int64_t> first_of_band_;
  Table<int64_t> rows_of_band_;  // in one plane
};

template <class T>
class AverageGrad final : public Kernel {
  using F = Wide<T>;
  static constexpr int kL = kLanes<F>;

 public:
  explicit AverageGrad(const Job& job)
      : Kernel(job),
        tiling_(job, Tiling::Backward),
        divisors_(job, tiling_),
        pitch_(row_pitch<T>(job.axes[kWidth].size, kL, job.streams && job.rank > 1)),
        columns_(job, tiling_, pitch_),
        height_(job, tiling_, kHeight, kL),
        depth_(job, tiling_, kDepth, kL) {
    units_ = tiling_.tiles();
    scaled_ = reserve<F>(tiling_.most_y + kL, kL);
    spread_ = reserve<F>(job.rank > 1 ? tiling_.most_y / job.axes[kWidth].output * kL : 0, kL);
    summed_ = reserve<F>(job.rank > 2 ? depth_.most_rows * kL : 0, kL);
    buffer_ = reserve<T>(tiling_.most_x + (job.rank > 1 ? height_.most_rows * kL : 0) + kLanes<T>);
  }

  bool run_units(const Tensors& tensors, Range units, void* scratch) const override {
    const Tile last = tiling_.tile(units.end - 1);
    const int64_t overrun = job_.rank == 1 || job_.axes[kWidth].size < kL ? kL : 0;
    Output<T> output(static_cast<T*>(tensors.dx), last.x_offset + last.x_count - overrun, buffer_.in(scratch),
                     job_.streams);
    store(spread_.in(scratch) - kL, Vec<F>{});
    store(summed_.in(scratch) - kL, Vec<F>{});

    for (int64_t unit = units.begin; unit < units.end; ++unit) {
      const Tile tile = tiling_.tile(unit);
      const T* dy = static_cast<const T*>(tensors.dy) + tile.y_offset;
      const int64_t first = tiling_.bands[tile.band].windows.begin * tiling_.y_slice;
      divisors_.scale(scaled_.in(scratch), dy, first, tile.y_count);
      job_.rank == 1 ? by_rows(tile, dy, output, scratch) : by_columns(tile, dy, output, scratch);
      output.close_rows(job_.axes[kWidth].size, pitch_);
    }
    return true;
  }

 private:
  void by_rows(const Tile& tile, const T* dy, Output<T>& output, void* scratch) const {
    const Band& band = tiling_.bands[tile.band];
    const int64_t width = length(band.cells), count = columns_.count;
    const Layer* layers = columns_.layers.data() + columns_.first_of_band[tile.band] * count;
    const auto spread = row_spreader(count);
    T* dx = output.open(tile.x_offset, tile.x_count);
    Prefetch next_dy(dy + tile.y_count, tile.y_count, tile.planes * ceil_div(width, kL));
    for (int64_t plane = 0; plane < tile.planes; ++plane) {
      spread(dx + plane * width, width, scaled_.in(scratch) + plane * length(band.windows), layers, count,
             columns_.patterns(), next_dy);
    }
  }

  static auto row_spreader(int64_t count) {
    return count == 1 ? spread_row<1, T, F> : count == 2 ? spread_row<2, T, F> : spread_row<0, T, F>;
  }

  static auto column_spreader(bool shifts, int64_t count) {
    auto chosen = spread_column<false, 0, F>;
    if (shifts) {
      specialise<2, 3, 5>(count, [&](auto known) { chosen = spread_column<true, known.value, F>; });
    } else {
      specialise<1, 2, 3>(count, [&](auto known) { chosen = spread_column<false, known.value, F>; });
    }
    return chosen;
  }

  void by_columns(const Tile& tile, const T* dy, Output<T>& output, void* scratch) const {
    const Axis& width = job_.axes[kWidth];
    const int64_t columns = ceil_div(width.size, kL), count = columns_.count;
    const int64_t dy_rows = tile.y_count / width.output;
    const auto spread = column_spreader(columns_.shifts, count);
    T* dx = output.open(tile.x_offset, tile.x_count);
    Prefetch next_dy(dy + tile.y_count, tile.y_count, columns * dy_rows);
    Prefetch next_dx = output.next_tile(columns * (tile.x_count / width.size));
    Prefetch idle(dy, 0, 1);

    for (int64_t column = 0; column < columns; ++column) {
      T* to = dx + Columns<F>::start_of(column, pitch_);
      spread(spread_.in(scratch), scaled_.in(scratch), width.output, dy_rows,
             columns_.layers.data() + column * count, count, columns_.patterns(), next_dy);
      if (job_.rank == 3) depth_.run(summed_.in(scratch), kL, spread_.in(scratch), tile, idle);
      height_.run(to, pitch_, (job_.rank == 3 ? summed_ : spread_).in(scratch), tile, next_dx);
    }
  }

  Tiling tiling_;
  Divisors<F> divisors_;
  int64_t pitch_;  // of the rows of dX, where there is more than one axis
  Columns<F> columns_;
  RowSums height_, depth_;
  Slot<F> scaled_, spread_, summed_;
  Slot<T> buffer_;
};

}  // namespace

PoolPlan* average_grad(const Job& job) {
  constexpr double kMostListed = 1 << 27;  // the plan lists the windows over each cell of a row
  const Windows width(job, kWidth);
  if (suits_narrower_build(job, width.adaptive ? width.size : min(width.size, width.output))) return nullptr;
  const double listed = static_cast<double>(width.size) * static_cast<double>(width.overlap());
  return listed > kMostListed ? nullptr : make_kernel<AverageGrad>(job);
}

}  // namespace poolgrad::pooling::POOLGRAD_ISA
