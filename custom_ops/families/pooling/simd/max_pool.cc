// MaxPoolWithPositions, channels first.
//
// For each column of Y that is one vector wide, the rows of X are searched along the width, and those winners
// along the height and then the depth. In that order the first winner of each step is the first in the
// window.
#include "families/pooling/simd/tiling.h"

namespace poolgrad::pooling::POOLGRAD_ISA {
namespace {

// A vector of windows, with each one's winner so far.
template <class F>
struct Winners {
  Vec<F> value;
  Ints<F> position;

  POOLGRAD_INLINE void challenge(Vec<F> rival, Ints<F> rival_position) {
    const auto wins = beats(rival, value);
    value = wins ? rival : value;
    position = wins ? rival_position : position;
  }
};

// The even lanes of two vectors of floats. Shuffles are cheap only within 16 bytes, so these stay there, and
// leave the windows out of order until the end of the search.
struct Evens {
  static constexpr int source(int lane) { return lane / 4 * 4 + lane % 2 * 2 + lane % 4 / 2 * kLanes<float>; }
};

// The element that load_strided puts in a lane.
template <int Stride>
constexpr int element_in(int lane) {
  if constexpr (Stride <= 1) {
    return lane;
  } else {
    constexpr int lanes = kLanes<float>;
    const int source = Evens::source(lane);
    return source / lanes * lanes * Stride / 2 + element_in<Stride / 2>(source % lanes);
  }
}

template <int Stride>
constexpr int window_in(int lane) {
  return Stride <= 1 ? lane : element_in<Stride>(lane) / Stride;
}

template <int Stride>
struct InOrder {
  static constexpr int source(int window) {
    int lane = 0;
    while (window_in<Stride>(lane) != window) ++lane;
    return lane;
  }
};

// Every Stride-th element. A Stride of 0 stands for any other.
template <int Stride, class T>
POOLGRAD_INLINE Vec<Wide<T>> load_strided(const T* from, int64_t stride) {
  constexpr int lanes = kLanes<Wide<T>>;
  if constexpr (Stride == 0) {
    using Lane = std::conditional_t<sizeof(T) == 2, uint16_t, T>;
    return unpack<T>(from_lanes<Lane, lanes>([&](int lane) { return load_as<Lane>(from + lane * stride); }));
  } else if constexpr (Stride == 1) {
    return load(from);
  } else {
    return shuffle<Evens>(load_strided<Stride / 2>(from, 0),
                          load_strided<Stride / 2>(from + lanes * Stride / 2, 0));
  }
}

// Searches `rows` rows along the width, for the vector of windows whose first tap is at `x`, in cell `start`.
template <int Stride, int Taps, class T, class F>
POOLGRAD_NOINLINE void search_width(Winners<F>* __restrict column, const T* x, int64_t pitch, int64_t rows,
                                    const Axis axis, int64_t start, Prefetch& __restrict prefetch) {
  using I = Int<F>;
  constexpr F kLowest = -__builtin_inff();
  const int64_t taps = Taps ? Taps : axis.kernel;
  const Ints<F> windows = from_lanes<I>([](int lane) { return I{window_in<Stride>(lane)}; });
  const Ints<F> starts = windows * static_cast<I>(axis.stride) + static_cast<I>(start);
  const auto cells = [&](int64_t tap) { return starts + static_cast<I>(tap * axis.dilation); };

  // Padding counts as -inf, which beats nothing. So a window of -inf keeps its first real tap.
  Ints<F> first_real = {};
  for (int64_t tap = 0; tap < taps; ++tap) first_real -= cells(tap) < 0;

  for (int64_t row = 0; row < rows; ++row, x += pitch) {
    const auto values = [&](int64_t tap) {
      const auto is_real = (cells(tap) >= 0) & (cells(tap) < static_cast<I>(axis.size));
      return is_real ? load_strided<Stride>(x + tap * axis.dilation, axis.stride) : splat(kLowest);
    };
    Winners<F> best = {values(0), first_real};
    for (int64_t tap = 1; tap < taps; ++tap) best.challenge(values(tap), splat(static_cast<I>(tap)));
    if constexpr (Stride > 1) {
      best = {shuffle<InOrder<Stride>>(best.value, best.value),
              shuffle<InOrder<Stride>>(best.position, best.position)};
    }
    column[row] = best;
    prefetch.advance<ceil_div((Stride ? Stride : 3) * sizeof(Packed<T>), kCacheLine)>();
  }
}

// Searches along the height or the depth. Each row's list holds the position of its first real tap, and then
// `taps` rows of `column`. `step` is the distance between the positions of two taps.
template <int Taps, class F, class Emit>
POOLGRAD_NOINLINE void search_rows(const Winners<F>* column, const int32_t* lists, int64_t rows, int64_t taps,
                                   Int<F> step, Emit emit) {
  if (Taps) taps = Taps;
  for (int64_t row = 0; row < rows; ++row, lists += taps + 1) {
    Winners<F> best = column[lists[1]];
    for (Int<F> tap = 1; tap < taps; ++tap) {
      const Winners<F>& rival = column[lists[tap + 1]];
      best.challenge(rival.value, rival.position + tap * step);
    }
    best.position += lists[0];
    emit(row, best);
  }
}

// The lists for search_rows. A window cut short by padding repeats its last row, which cannot beat itself.
struct RowSearch {
  POOLGRAD_NOINLINE RowSearch(const Job& job, const Tiling& tiling, int axis) {
    if (axis < tiling.outer) return;
    const Windows windows(job, axis);
    taps = windows.kernel;
    step = job.axes[kWidth].kernel * (axis == kDepth ? job.axes[kHeight].kernel : 1);
    // The height goes first, while the depth is still counted in cells.
    const int64_t inner = axis == kDepth ? job.axes[kHeight].output : 1;
    for (const Band& whole : tiling.bands) {
      const Band band = tiling.along(axis, whole);
      const int64_t blocks = axis == kDepth ? 1 : length(tiling.along(kDepth, whole).cells);
      first_of_band.push(lists.size());
      rows_of_band.push(blocks * length(band.windows) * inner);
      most_rows = max(most_rows, tiling.group * blocks * length(band.windows) * inner);
      for (int64_t block = 0; block < tiling.group * blocks; ++block) {
        const int64_t origin = block * length(band.cells) - band.cells.begin;
        for (int64_t window = band.windows.begin; window < band.windows.end; ++window) {
          const Span span = windows.cells(window);
          for (int64_t i = 0; i < inner; ++i) {
            lists.push(static_cast<int32_t>(span.tap * step));
            for (int64_t tap = 0; tap < taps; ++tap) {
              const int64_t cell = span.first + min(tap, span.count - 1) * windows.dilation;
              lists.push(static_cast<int32_t>((origin + cell) * inner + i));
            }
          }
        }
      }
    }
  }

  template <class F, class Emit>
  void run(const Winners<F>* column, const Tile& tile, Emit emit) const {
    specialise<2, 3, 5>(taps, [&](auto known) {
      search_rows<known.value>(column, lists.data() + first_of_band[tile.band],
                               tile.planes * rows_of_band[tile.band], taps, static_cast<Int<F>>(step), emit);
    });
  }

  int64_t taps = 0, step = 0, most_rows = 0;
  Table<int32_t> lists;
  Table<int64_t> first_of_band;
  Table<int64_t> rows_of_band;  // in one plane
};

template <class F>
struct ToColumn {
  Winners<F>* column;
  POOLGRAD_INLINE void operator()(int64_t row, const Winners<F>& best) const { column[row] = best; }
};

template <class T>
struct ToTile {
  T* y;
  uint8_t* positions;
  int64_t pitch;

  ToTile at(int64_t offset, int64_t new_pitch) const { return {y + offset, positions + offset, new_pitch}; }

  POOLGRAD_INLINE void operator()(int64_t row, const Winners<Wide<T>>& best) const {
    store(y + row * pitch, best.value);
    store_bytes<Wide<T>>(positions + row * pitch, best.position);
  }
};

template <class T>
class MaxPool final : public Kernel {
  using F = Wide<T>;
  static constexpr int kL = kLanes<F>;

 public:
  explicit MaxPool(const Job& job)
      : Kernel(job),
        width_(job, kWidth),
        tiling_(job, Tiling::Forward),
        height_(job, tiling_, kHeight),
        depth_(job, tiling_, kDepth),
        margin_(kL * width_.stride + width_.extent()) {
    units_ = tiling_.tiles();
    const int64_t rows =
        job.rank > 1 ? tiling_.most_x / width_.size : max(tiling_.group, tiling_.most_y / kL);
    across_ = reserve<Winners<F>>(rows);
    down_ = reserve<Winners<F>>(job.rank > 2 ? height_.most_rows : 0);
    x_ = reserve<T>(tiling_.most_x + 2 * margin_);
    y_ = reserve<T>(tiling_.most_y + kL);
    positions_ = reserve<uint8_t>(tiling_.most_y + kL);

    const auto choose = [&](auto stride) {
      constexpr int longest = stride.value == 1 ? 5 : 4;
      specialise<2, 3, longest>(width_.kernel,
                                [&](auto taps) { search_ = search_width<stride.value, taps.value, T, F>; });
    };
    if constexpr (std::is_same_v<F, float>) {
      specialise<1, 2, 4>(width_.stride, choose);
    } else {
      specialise<1>(width_.stride, choose);
    }
  }

  bool run_units(const Tensors& tensors, Range units, void* scratch) const override {
    const Tile last = tiling_.tile(units.end - 1);
    const int64_t limit = last.y_offset + last.y_count - (job_.rank == 1 || width_.output < kL ? kL : 0);
    Output<T> y(static_cast<T*>(tensors.y), limit, y_.in(scratch), job_.streams);
    Output<uint8_t> positions(tensors.positions_out, limit, positions_.in(scratch), false);

    for (int64_t unit = units.begin; unit < units.end; ++unit) {
      const Tile tile = tiling_.tile(unit);
      const T* tensor = static_cast<const T*>(tensors.x);
      const T* x = with_margins(tensor, job_.planes * job_.x_plane, tile.x_offset, tile.x_count, margin_,
                                x_.in(scratch));
      const ToTile<T> to = {tensors.y ? y.open(tile.y_offset, tile.y_count) : y_.in(scratch),
                            positions.open(tile.y_offset, tile.y_count), 0};
      const Band band = tiling_.along(kWidth, tiling_.bands[tile.band]);
      const int64_t vectors = tile.x_count / length(band.cells) * ceil_div(length(band.windows), kL);
      Prefetch next_x(tensor + tile.x_offset + tile.x_count, tile.x_count, vectors);
      if (job_.rank == 1 && length(band.windows) / kL > 4 * tile.planes) {
        along_rows(tile, band, x, to, next_x, scratch);
      } else {
        down_columns(tile, band, x, to, next_x, scratch);
      }
      if (tensors.y) y.close();
      positions.close();
    }
    return true;
  }

 private:
  int64_t start_of(int64_t window) const { return window * width_.stride - width_.pad_begin; }

  static void copy_rows(const Winners<F>* column, int64_t rows, const ToTile<T> to) {
    for (int64_t row = 0; row < rows; ++row) to(row, column[row]);
  }

  // The last column overlaps the one before it, instead of running over the row's end.
  void down_columns(const Tile& tile, const Band& band, const T* x, const ToTile<T>& to, Prefetch& next_x,
                    void* scratch) const {
    const int64_t cells = length(band.cells), windows = length(band.windows), rows = tile.x_count / cells;
    Winners<F>* across = across_.in(scratch);
    for (int64_t next = 0; next < windows; next += kL) {
      const int64_t first = min(next, max(0, windows - kL));
      const int64_t start = start_of(band.windows.begin + first);
      search_(across, x + (start - band.cells.begin), cells, rows, width_, start, next_x);
      if (job_.rank == 1) {
        copy_rows(across, rows, to.at(first, windows));
      } else if (job_.rank == 2) {
        height_.run(across, tile, to.at(first, windows));
      } else {
        height_.run(across, tile, ToColumn<F>{down_.in(scratch)});
        depth_.run(down_.in(scratch), tile, to.at(first, windows));
      }
    }
  }

  // In a long row, the vectors that touch no padding are searched as if they were the rows of one column.
  void along_rows(const Tile& tile, const Band& band, const T* x, const ToTile<T>& to, Prefetch& next_x,
                  void* scratch) const {
    const int64_t windows = length(band.windows), pitch = kL * width_.stride;
    for (int64_t plane = 0; plane < tile.planes; ++plane, x += length(band.cells)) {
      for (int64_t next = 0; next < windows;) {
        const int64_t first = min(next, windows - kL);
        const int64_t start = start_of(band.windows.begin + first);
        const int64_t inside = (width_.size - start - width_.extent() + width_.stride) / pitch;
        const int64_t rows = start < 0 ? 1 : max(1, min(inside, (windows - first) / kL));
        search_(across_.in(scratch), x + (start - band.cells.begin), pitch, rows, width_, start, next_x);
        copy_rows(across_.in(scratch), rows, to.at(plane * windows + first, kL));
        next += rows * kL;
      }
    }
  }

  Windows width_;
  Tiling tiling_;
  RowSearch height_, depth_;
  int64_t margin_;
  decltype(&search_width<0, 0, T, F>) search_;
  Slot<Winners<F>> across_, down_;
  Slot<T> x_, y_;
  Slot<uint8_t> positions_;
};

}  // namespace

PoolPlan* max_pool(const Job& job) {
  return suits_narrower_build(job, job.axes[kWidth].output) ? nullptr : make_kernel<MaxPool>(job);
}

}  // namespace poolgrad::pooling::POOLGRAD_ISA
