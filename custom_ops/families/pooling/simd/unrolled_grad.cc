// The gradients of average and max pooling for the commonest classes of window, channels first.
#include "families/pooling/simd/divisors.h"
#include "families/pooling/simd/position_check.h"
#include "families/pooling/simd/unrolled_column.h"

namespace poolgrad::pooling::POOLGRAD_ISA {
namespace {

template <class... Classes>
struct ClassList {};

using Classes = ClassList<WindowClass<2, 2, 2, 2, 0>, WindowClass<1, 1, 2, 2, 0>,  //
                          WindowClass<3, 2, 3, 2, 0>, WindowClass<1, 1, 3, 2, 0>,  //
                          WindowClass<3, 2, 3, 2, 1>, WindowClass<1, 1, 3, 2, 1>,  //
                          WindowClass<4, 4, 4, 4, 0>, WindowClass<1, 1, 4, 4, 0>,  //
                          WindowClass<3, 1, 3, 1, 0>, WindowClass<1, 1, 3, 1, 0>,  //
                          WindowClass<2, 1, 2, 1, 0>, WindowClass<5, 1, 5, 1, 0>,  //
                          WindowClass<2, 2, 2, 1, 0>, WindowClass<2, 2, 1, 1, 0>>;

// With more windows over a cell than this, a maximum's dY is cheaper to scatter.
constexpr int kMostMaxWindows = kVectorBytes > 16 ? 25 : 4;

template <class Class>
constexpr bool kGathersMax =
    (Class::kRows * Class::kTaps) <= (kMostMaxWindows * Class::kRowStride * Class::kStride);

template <class Class>
bool is_in_class(const Job& job) {
  if (job.op != Op::AveragePoolGrad && !kGathersMax<Class>) return false;
  const Axis &height = job.axes[kHeight], &width = job.axes[kWidth];
  return height.kernel == Class::kRows && height.stride == Class::kRowStride &&
         width.kernel == Class::kTaps && width.stride == Class::kStride &&
         width.pad_begin % Class::kStride == Class::kPhase;
}

template <class... Class>
bool is_in_any(const Job& job, ClassList<Class...>) {
  return (is_in_class<Class>(job) || ...);
}

template <class T, bool Max>
class UnrolledGrad final : public Kernel {
  using Dy = std::conditional_t<Max, T, float>;
  using Gather = void (*)(T*, const Dy*, const uint8_t*, const Column&, NextTile&);

  struct Choice {
    Gather gather = nullptr;
    int64_t windows = 0;  // in one vector
  };

  template <class Class>
  static Choice choice_of() {
    using Source = std::conditional_t<Max, MaxSource<Class, T>, AverageSource<Class, T>>;
    if constexpr (Max && !kGathersMax<Class>) {
      return {};
    } else {
      return {gather_column<Class, Source, T>,
              sizeof(typename Source::Sum) / sizeof(typename Source::Sum{}[0])};
    }
  }

  template <class... Class>
  static Choice choose(const Job& job, ClassList<Class...>) {
    Choice choice;
    ((choice = is_in_class<Class>(job) ? choice_of<Class>() : choice), ...);
    return choice;
  }

 public:
  static PoolPlan* make(const Job& job) { return new UnrolledGrad(job, choose(job, Classes{})); }

  bool run_units(const Tensors& tensors, Range units, void* scratch) const override {
    const Tile last = tiling_.tile(units.end - 1);
    Output<T> output(static_cast<T*>(tensors.dx), last.x_offset + last.x_count - overrun_,
                     buffer_.in(scratch), job_.streams);
    const int64_t total = job_.planes * job_.y_plane;

    for (int64_t unit = units.begin; unit < units.end; ++unit) {
      const Tile tile = tiling_.tile(unit);
      const int64_t first = tiling_.bands[tile.band].windows.begin * tiling_.y_slice;
      const int64_t next = tile.y_offset + tile.y_count, steps = steps_in(tile);
      const T* tensor = static_cast<const T*>(tensors.dy);
      T* dx = output.open(tile.x_offset, tile.x_count);
      NextTile next_tile = {{tensor + next, tile.y_count, steps}, {tensor, 0, 1}, output.next_tile(steps)};
      if constexpr (Max) {
        if (!extra_.passes(tensors.positions + tile.y_offset, first, tile.y_count)) return false;
        next_tile.positions = {tensors.positions + next, tile.y_count, steps};
        gather(tile, dx, with_margins(tensor, total, tile.y_offset, tile.y_count, margin_, dy_.in(scratch)),
               with_margins(tensors.positions, total, tile.y_offset, tile.y_count, margin_,
                            positions_.in(scratch)),
               next_tile);
      } else {
        extra_.scale(dy_.in(scratch) + margin_, tensor + tile.y_offset, first, tile.y_count);
        gather(tile, dx, dy_.in(scratch) + margin_, nullptr, next_tile);
      }
      output.close_rows(width_of(tile), pitch_of(width_of(tile)));
    }
    return true;
  }

 private:
  UnrolledGrad(const Job& job, Choice choice)
      : Kernel(job),
        choice_(choice),
        tiling_(job, Tiling::Backward),
        extra_(job, tiling_),
        cells_(choice.windows * job.axes[kWidth].stride),
        margin_(round_up(choice.windows + 2 * job.axes[kWidth].kernel, kLanes<float>)),
        overrun_(job.rank > 1 && job.axes[kWidth].size % cells_ == 0 ? 0 : cells_) {
    units_ = tiling_.tiles();
    const Windows depth(job, kDepth);
    const int64_t slice_taps = job.axes[kHeight].kernel * job.axes[kWidth].kernel;
    for (const Band& whole : tiling_.bands) {
      const Band band = tiling_.along(kDepth, whole);
      first_of_band_.push(slices_.size());
      for (int64_t plane = 0; plane < tiling_.group; ++plane) {
        for (int64_t cell = band.cells.begin; cell < band.cells.end; ++cell) {
          const Range around = depth.around(cell);
          const int64_t slice = plane * depth.output + around.begin - band.windows.begin;
          slices_.push(length(around) == 0
                           ? Slice{-1, 0}
                           : Slice{static_cast<int32_t>(slice * (job.y_plane / depth.output)),
                                   static_cast<int32_t>(depth.tap_on(cell, around.begin) * slice_taps)});
        }
      }
    }
    dy_ = reserve<Dy>(tiling_.most_y + 2 * margin_);
    positions_ = reserve<uint8_t>(Max ? tiling_.most_y + 2 * margin_ : 0);
    const int64_t rows = job.rank > 1 ? tiling_.most_x / job.axes[kWidth].size : tiling_.group;
    buffer_ = reserve<T>(tiling_.most_x + (rows + 1) * cells_ + kLanes<T>);
  }

  int64_t width_of(const Tile& tile) const {
    return length(tiling_.along(kWidth, tiling_.bands[tile.band]).cells);
  }
  int64_t pitch_of(int64_t width) const { return row_pitch<T>(width, cells_, job_.streams); }

  // Roughly how many rows of dY all of a tile's columns go through.
  int64_t steps_in(const Tile& tile) const {
    const int64_t width = width_of(tile);
    return tile.x_count / (width * job_.axes[kHeight].stride) * ceil_div(width, cells_);
  }

  void gather(const Tile& tile, T* dx, const Dy* dy, const uint8_t* positions, NextTile& next_tile) const {
    const Band& whole = tiling_.bands[tile.band];
    const Band across = tiling_.along(kWidth, whole), down = tiling_.along(kHeight, whole);
    const Axis &height = job_.axes[kHeight], &width = job_.axes[kWidth];
    const int64_t columns = ceil_div(length(across.cells), cells_), pitch = pitch_of(length(across.cells));

    Column column = {};
    column.slices = slices_.data() + first_of_band_[tile.band];
    column.slice_count = tile.planes * length(tiling_.along(kDepth, whole).cells);
    column.dx_pitch = pitch;
    column.dx_rows = length(down.cells);
    column.dy_pitch = length(across.windows);
    column.dy_rows = length(down.windows);
    column.first_row = min(0, down.windows.begin * height.stride - height.pad_begin - down.cells.begin);
    column.windows = across.windows;
    const int64_t first_window = (across.cells.begin + width.pad_begin) / width.stride;
    const auto move_to = [&](int64_t index, int64_t plane) {
      column.first_window = first_window + index * choice_.windows;
      column.dx_offset = plane * pitch + index * cells_;
      column.dy_offset = plane * length(across.windows) + column.first_window - across.windows.begin;
    };

    if (job_.rank == 1) column.slice_count = 1;
    if (job_.rank > 1 || columns <= 3 * tile.planes) {
      if (job_.rank == 1) column.dx_rows = column.dy_rows = tile.planes;
      // The last column runs over into the next row, so it goes first.
      for (int64_t index = columns - 1; index >= 0; --index) {
        move_to(index, 0);
        choice_.gather(dx, dy, positions, column, next_tile);
      }
      return;
    }

    // In a long row, the vectors that need no mask are treated as the rows of one column.
    column.dx_pitch = cells_;
    column.dy_pitch = choice_.windows;
    const int64_t before = (width.kernel - 1) / width.stride, after = width.pad_begin % width.stride;
    for (int64_t plane = 0; plane < tile.planes; ++plane) {
      for (int64_t index = 0; index < columns; index += column.dx_rows) {
        move_to(index, plane);
        const int64_t inside = (across.windows.end - after - column.first_window) / choice_.windows;
        const bool at_start = column.first_window - before < across.windows.begin;
        column.dx_rows = column.dy_rows = at_start ? 1 : max(1, min(inside, columns - index));
        choice_.gather(dx, dy, positions, column, next_tile);
      }
    }
  }

  Choice choice_;
  Tiling tiling_;
  std::conditional_t<Max, PositionCheck, Divisors<float>> extra_;
  int64_t cells_;  // across one column
  int64_t margin_, overrun_;
  Table<Slice> slices_;
  Table<int64_t> first_of_band_;
  Slot<Dy> dy_;
  Slot<uint8_t> positions_;
  Slot<T> buffer_;
};

template <bool Max>
PoolPlan* make_unrolled(const Job& job) {
  if (job.type == ElementType::Float16) return UnrolledGrad<Float16, Max>::make(job);
  if (job.type == ElementType::BFloat16) return UnrolledGrad<BFloat16, Max>::make(job);
  return UnrolledGrad<float, Max>::make(job);
}

}  // namespace

bool is_unrolled(const Job& job) {
  if (job.op == Op::AdaptiveAveragePoolGrad || job.type == ElementType::Float64) return false;
  for (const Axis& axis : job.axes) {
    if (axis.dilation != 1) return false;
  }
  return job.axes[kDepth].kernel <= job.axes[kDepth].stride && is_in_any(job, Classes{});
}

PoolPlan* unrolled_grad(const Job& job) {
  if (!is_unrolled(job) || suits_narrower_build(job, job.axes[kWidth].output)) return nullptr;
  return job.op == Op::AveragePoolGrad ? make_unrolled<false>(job) : make_unrolled<true>(job);
}

}  // namespace poolgrad::pooling::POOLGRAD_ISA
