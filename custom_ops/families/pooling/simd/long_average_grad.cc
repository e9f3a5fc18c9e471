// The gradient of average pooling along one axis at stride 1, channels first.
//
// Rows of dY are laid end to end with zeros between them, so no tap needs a mask. A long window is summed in
// blocks, at 2 sqrt(k) additions a cell. A running sum would be cheaper, but its subtractions lose precision
// and spread inf.
#include "families/pooling/simd/divisors.h"

namespace poolgrad::pooling::POOLGRAD_ISA {
namespace {

constexpr int kUnroll = 4;

// to[i] is the sum of from[i + offset] over `offsets`. Overruns `count` by less than kUnroll vectors.
template <class T, class F>
POOLGRAD_NOINLINE void sum_taps(T* __restrict to, const F* from, int64_t count, const Table<int64_t>& offsets,
                                Prefetch& __restrict prefetch) {
  constexpr int lanes = kLanes<F>;
  for (int64_t i = 0; i < count; i += kUnroll * lanes) {
    Vec<F> sums[kUnroll];
    for (int u = 0; u < kUnroll; ++u) sums[u] = load(from + i + offsets[0] + u * lanes);
    for (int64_t tap = 1; tap < offsets.size(); ++tap) {
      for (int u = 0; u < kUnroll; ++u) sums[u] += load(from + i + offsets[tap] + u * lanes);
    }
    for (int u = 0; u < kUnroll; ++u) store(to + i + u * lanes, sums[u]);
    prefetch.advance<ceil_div(kUnroll * kVectorBytes, kCacheLine)>();
  }
}

template <class T>
class LongAverageGrad final : public Kernel {
  using F = Wide<T>;
  static constexpr int64_t kOverrun = kUnroll * kLanes<F>;

 public:
  explicit LongAverageGrad(const Job& job)
      : Kernel(job), axis_(job, kWidth), tiling_(job, Tiling::Backward), divisors_(job, tiling_) {
    units_ = tiling_.tiles();
    const int64_t reach = axis_.extent() - 1;
    const int64_t staged = tiling_.most_x + (tiling_.group + 1) * reach + 2 * kOverrun;
    blocks_offset_ = round_up(staged, kOverrun);
    staged_ = reserve<F>(2 * blocks_offset_);
    buffer_ = reserve<T>(tiling_.most_x + kOverrun);

    const int64_t block = best_block(axis_.kernel);
    int64_t tap = 0;
    if (block > 1) {
      for (int64_t i = 0; i < block; ++i) block_taps_.push(i * axis_.dilation);
      for (; tap + block <= axis_.kernel; tap += block) taps_.push(blocks_offset_ + tap * axis_.dilation);
    }
    for (; tap < axis_.kernel; ++tap) taps_.push(tap * axis_.dilation);
  }

  bool run_units(const Tensors& tensors, Range units, void* scratch) const override {
    const Tile last = tiling_.tile(units.end - 1);
    Output<T> output(static_cast<T*>(tensors.dx), last.x_offset + last.x_count - kOverrun,
                     buffer_.in(scratch), job_.streams);
    F* staged = staged_.in(scratch);
    const int64_t reach = axis_.extent() - 1;

    for (int64_t unit = units.begin; unit < units.end; ++unit) {
      const Tile tile = tiling_.tile(unit);
      const Band& band = tiling_.bands[tile.band];
      const int64_t cells = length(band.cells), windows = length(band.windows);
      // The zeros that a row needs before and after it. Neighbouring rows share theirs.
      const int64_t lead = band.windows.begin - (band.cells.begin + axis_.pad_begin - reach);
      const int64_t trail = cells + reach - lead - windows;
      const int64_t pitch = windows + max(lead, trail);
      const int64_t used = (tile.planes - 1) * pitch + cells + reach;

      // Tiles of whole planes all have their zeros in the same places.
      if (unit == units.begin || tiling_.bands.size() > 1) std::memset(staged, 0, used * sizeof(F));
      const T* dy = static_cast<const T*>(tensors.dy) + tile.y_offset;
      for (int64_t plane = 0; plane < tile.planes; ++plane) {
        divisors_.scale(staged + plane * pitch + lead, dy + plane * windows, band.windows.begin, windows);
      }

      Prefetch next_dy(dy + tile.y_count, tile.y_count, ceil_div(used, kOverrun));
      if (block_taps_.size() > 0) sum_taps(staged + blocks_offset_, staged, used, block_taps_, next_dy);

      T* dx = output.open(tile.x_offset, tile.x_count);
      const int64_t runs = pitch == cells ? 1 : tile.planes, run_length = tile.x_count / runs;
      Prefetch next_dx = output.next_tile(runs * ceil_div(run_length, kOverrun));
      for (int64_t run = 0; run < runs; ++run) {
        sum_taps(dx + run * cells, staged + run * pitch, run_length, taps_,
                 block_taps_.size() > 0 ? next_dx : next_dy);
      }
      output.close();
    }
    return true;
  }

 private:
  // The block length with the fewest loads and stores; 1 for no blocks.
  static int64_t best_block(int64_t kernel) {
    const auto cost = [&](int64_t block) {
      return block == 1 ? kernel : block + 2 + kernel / block + kernel % block;
    };
    int64_t best = 1;
    for (int64_t block = 2; block * block <= 2 * kernel; ++block) {
      if (cost(block) < cost(best)) best = block;
    }
    return best;
  }

  Windows axis_;
  Tiling tiling_;
  Divisors<F> divisors_;
  Table<int64_t> block_taps_;
  Table<int64_t> taps_;    // into the staged rows, and into the sums of their blocks
  int64_t blocks_offset_;  // from the one to the other
  Slot<F> staged_;
  Slot<T> buffer_;
};

}  // namespace

PoolPlan* long_average_grad(const Job& job) {
  const Axis& width = job.axes[kWidth];
  if (job.rank > 1 || width.stride > 1 || suits_narrower_build(job, min(width.size, width.output)))
    return nullptr;
  return make_kernel<LongAverageGrad>(job);
}

}  // namespace poolgrad::pooling::POOLGRAD_ISA
