// The gradient of 2-D max pooling at stride 1 where Y is as large as X, channels first, at 2k steps a cell.
//
// Windows above one another that find their winners in the same row of X have the same winner. So dY can
// first move along the height, to its winners' rows, and those sums along the width. No position points
// outside its plane, so a tile is one flat run without masks. Positions that no forward pass wrote may break
// the rule; such a tile goes to the scatter.
#include "families/pooling/simd/position_check.h"

namespace poolgrad::pooling::POOLGRAD_ISA {
namespace {

using Bytes = Vec<uint8_t>;
constexpr int kUnroll = 4;

// Cell i is under tap t of window i + first - t * step, whose position then holds t * code.
struct Taps {
  int64_t count, first, step;
  uint8_t code;
};

// Rounds positions down to the first tap of their rows.
POOLGRAD_NOINLINE void find_rows(uint8_t* rows, const uint8_t* positions, int64_t count, int width,
                                 int steps) {
  for (int64_t i = 0; i < count; i += kVectorBytes) {
    const auto position = load_as<Bytes>(positions + i);
    store_as(rows + i, position - remainder_of(position, width, steps));
  }
}

// For each cell, the tap along the width of the windows that move to it along the height, or a larger number
// if none does. Returns false if they differ.
POOLGRAD_NOINLINE bool find_columns(uint8_t* columns, const uint8_t* positions, int64_t count,
                                    const Taps down) {
  const Bytes width = splat(down.code);
  Bytes differences = {};
  for (int64_t i = 0; i < count; i += kVectorBytes) {
    Bytes lowest = splat<uint8_t>(kNoPosition), highest = {}, row = {};
    for (int64_t tap = 0; tap < down.count; ++tap, row += width) {
      const Bytes column = load_as<Bytes>(positions + i + down.first - tap * down.step) - row;
      const Bytes in_row = keep(column < width, column);
      lowest = column < lowest ? column : lowest;
      highest = in_row > highest ? in_row : highest;
    }
    store_as(columns + i, lowest);
    differences |= excess_over(highest, lowest);
  }
  return is_zero(differences);
}

// Moves `values` along one axis, as `codes` say. Overruns `count` by less than kUnroll vectors.
template <class T, class F>
POOLGRAD_NOINLINE void move_along(T* __restrict to, const F* values, const uint8_t* codes, int64_t count,
                                  const Taps taps, Prefetch first, Prefetch second) {
  constexpr int lanes = kLanes<F>;
  const Ints<F> next_code = splat<Int<F>>(taps.code);
  for (int64_t i = 0; i < count; i += kUnroll * lanes) {
    const F* value = values + i + taps.first;
    const uint8_t* code = codes + i + taps.first;
    Ints<F> wanted = {};
    Vec<F> sums[kUnroll];
    for (int u = 0; u < kUnroll; ++u) {
      sums[u] = keep(load_bytes<Int<F>>(code + u * lanes) == wanted, load(value + u * lanes));
    }
    for (int64_t tap = 1; tap < taps.count; ++tap) {
      value -= taps.step, code -= taps.step, wanted += next_code;
      for (int u = 0; u < kUnroll; ++u) {
        sums[u] = add_where(load_bytes<Int<F>>(code + u * lanes) == wanted, sums[u], load(value + u * lanes));
      }
    }
    for (int u = 0; u < kUnroll; ++u) store(to + i + u * lanes, sums[u]);
    first.advance<ceil_div(kUnroll * kVectorBytes, kCacheLine)>();
    second.advance();
  }
}

template <class T>
class SeparableMaxGrad final : public Kernel {
  using F = Wide<T>;
  static constexpr int64_t kOverrun = kUnroll * kLanes<F>;

 public:
  explicit SeparableMaxGrad(const Job& job)
      : Kernel(job), tiling_(job, Tiling::Backward), check_(job, tiling_) {
    const Axis &height = job.axes[kHeight], &width = job.axes[kWidth];
    down_ = {height.kernel, height.pad_begin * width.size, width.size, static_cast<uint8_t>(width.kernel)};
    across_ = {width.kernel, width.pad_begin, 1, 1};
    while (1 << steps_ < height.kernel) ++steps_;
    margin_ = round_up(height.kernel * width.size + width.kernel + kOverrun + kVectorBytes, kCacheLine);
    units_ = tiling_.tiles();

    scatter_.plan = any_scatter_by_positions(job);
    for_scatter_ = reserve<char>(scatter_->work().scratch_bytes);
    const int64_t most = tiling_.most_y + margin_;
    positions_ = reserve<uint8_t>(most, margin_);
    rows_ = reserve<uint8_t>(most, margin_);
    columns_ = reserve<uint8_t>(most, margin_);
    dy_ = reserve<F>(most, margin_);
    moved_ = reserve<F>(most, margin_);
    buffer_ = reserve<T>(tiling_.most_x + kOverrun);
  }

  bool run_units(const Tensors& tensors, Range units, void* scratch) const override {
    const Tile last = tiling_.tile(units.end - 1);
    Output<T> output(static_cast<T*>(tensors.dx), last.x_offset + last.x_count - kOverrun,
                     buffer_.in(scratch), job_.streams);
    uint8_t *const positions = positions_.in(scratch), *const rows = rows_.in(scratch);
    uint8_t* const columns = columns_.in(scratch);
    std::memset(positions - margin_, kNoPosition, margin_);
    std::memset(rows - margin_, kNoPosition, margin_);
    std::memset(columns - margin_, kNoPosition, margin_);

    for (int64_t unit = units.begin; unit < units.end; ++unit) {
      const Tile tile = tiling_.tile(unit);
      const uint8_t* given = tensors.positions + tile.y_offset;
      if (!check_.passes(given, tiling_.bands[tile.band].windows.begin * tiling_.y_slice, tile.y_count))
        return false;
      std::memcpy(positions, given, tile.y_count);
      std::memset(positions + tile.y_count, kNoPosition, margin_);

      const int64_t halo = tile.x_offset - tile.y_offset;
      if (!find_columns(columns, positions + halo, tile.x_count, down_)) {
        if (!scatter_->run_units(tensors, {unit, unit + 1}, for_scatter_.in(scratch))) return false;
        continue;
      }
      find_rows(rows, positions, tile.y_count, down_.code, steps_);
      std::memset(rows + tile.y_count, kNoPosition, margin_);
      std::memset(columns + tile.x_count, kNoPosition, margin_);

      const T* next = static_cast<const T*>(tensors.dy) + tile.y_offset + tile.y_count;
      const int64_t steps = ceil_div(tile.x_count, kOverrun);
      T* dx = output.open(tile.x_offset, tile.x_count);
      move_along(moved_.in(scratch), wide_dy(tensors, tile, scratch) + halo, rows + halo, tile.x_count, down_,
                 {next, tile.y_count, steps}, {given + tile.y_count, tile.y_count, steps});
      move_along(dx, moved_.in(scratch), columns, tile.x_count, across_, output.next_tile(steps),
                 {rows, 0, 1});
      output.close();
    }
    return true;
  }

 private:
  const F* wide_dy(const Tensors& tensors, const Tile& tile, void* scratch) const {
    const T* dy = static_cast<const T*>(tensors.dy);
    if constexpr (std::is_same_v<T, F>) {
      return with_margins(dy, job_.planes * job_.y_plane, tile.y_offset, tile.y_count, margin_,
                          dy_.in(scratch) - margin_);
    } else {
      convert(dy_.in(scratch), dy + tile.y_offset, tile.y_count);
      return dy_.in(scratch);
    }
  }

  Tiling tiling_;
  PositionCheck check_;
  OwnedPlan scatter_;  // has the same tiles
  Taps down_, across_;
  int steps_ = 0;
  int64_t margin_;
  Slot<char> for_scatter_;
  Slot<uint8_t> positions_, rows_, columns_;
  Slot<F> dy_, moved_;
  Slot<T> buffer_;
};

}  // namespace

PoolPlan* separable_max_grad(const Job& job) {
  constexpr int64_t kSmallest = 4;  // a smaller window is cheaper in one go
  if (min(job.axes[kHeight].kernel, job.axes[kWidth].kernel) < kSmallest) return nullptr;
  for (const Axis& axis : job.axes) {
    if (axis.stride != 1 || axis.dilation != 1 || axis.output != axis.size) return nullptr;
  }
  return job.rank == 2 ? make_kernel<SeparableMaxGrad>(job) : nullptr;
}

}  // namespace poolgrad::pooling::POOLGRAD_ISA
