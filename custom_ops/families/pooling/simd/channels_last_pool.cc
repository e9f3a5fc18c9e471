// MaxPoolWithPositions and the adaptive pair, channels last: each cell of Y runs through its window.
#include "families/pooling/simd/channels_last.h"

namespace poolgrad::pooling::POOLGRAD_ISA {
namespace {

// A row of X under a window. `label` is its share of a winner's position, or of its cell's number.
struct Row {
  int64_t offset;
  int64_t label;
};

// The cells of X under one window.
template <class T>
struct Window {
  const T* x;  // the first cell's place in a row at offset 0
  const Row *rows, *end;
  int64_t count, step;  // cells in each row, and elements between them
  int64_t label;        // the first cell's share
  int64_t next;         // elements to the cell that the next window reads in each one's place
};

template <class T>
POOLGRAD_INLINE void average(T* y, const Window<T> window, int64_t channels) {
  using F = Wide<T>;
  const auto divisor = static_cast<F>((window.end - window.rows) * window.count);
  for_channel_blocks<F>(channels, [&](auto vectors, int64_t channel) POOLGRAD_INLINED {
    Vec<F> sums[vectors.value] = {};
    for (const Row* row = window.rows; row != window.end; ++row) {
      // Summing each row apart keeps the rounding error of a large window small.
      Vec<F> row_sums[vectors.value] = {};
      for (int64_t cell = 0; cell < window.count; ++cell) {
        const T* x = window.x + row->offset + cell * window.step + channel;
        for (int i = 0; i < vectors.value; ++i) row_sums[i] += load(x + i * kLanes<F>);
        prefetch_block<vectors.value>(x, window.next);
      }
      for (int i = 0; i < vectors.value; ++i) sums[i] += row_sums[i];
    }
    for (int i = 0; i < vectors.value; ++i) store(y + channel + i * kLanes<F>, sums[i] / divisor);
  });
}

// Calls record(channel, labels) for each vector of winners.
template <class T, class Record>
POOLGRAD_INLINE void search(T* y, const Window<T> window, int64_t channels, Record record) {
  using F = Wide<T>;
  for_channel_blocks<F>(channels, [&](auto vectors, int64_t channel) POOLGRAD_INLINED {
    Vec<F> best[vectors.value];
    Ints<F> labels[vectors.value];
    for (int i = 0; i < vectors.value; ++i) {
      best[i] = splat<F>(-__builtin_inff());
      labels[i] = splat(static_cast<Int<F>>(window.rows->label + window.label));
    }
    for (const Row* row = window.rows; row != window.end; ++row) {
      Ints<F> label = splat(static_cast<Int<F>>(row->label + window.label));
      for (int64_t cell = 0; cell < window.count; ++cell, label += 1) {
        const T* x = window.x + row->offset + cell * window.step + channel;
        for (int i = 0; i < vectors.value; ++i) {
          const Vec<F> rival = load(x + i * kLanes<F>);
          const auto wins = beats(rival, best[i]);
          best[i] = wins ? rival : best[i];
          labels[i] = wins ? label : labels[i];
        }
        prefetch_block<vectors.value>(x, window.next);
      }
    }
    for (int i = 0; i < vectors.value; ++i) {
      store(y + channel + i * kLanes<F>, best[i]);
      record(channel + i * kLanes<F>, labels[i]);
    }
  });
}

template <class T>
class ChannelsLastPool final : public ChannelsLastKernel {
  using F = Wide<T>;

 public:
  explicit ChannelsLastPool(const Job& job)
      : ChannelsLastKernel(job, &Axis::output,
                           job.tile_cells / job.cell / ceil_div(job.x_plane, job.y_plane)),
        axes_{{job, kDepth}, {job, kHeight}, {job, kWidth}} {
    for (int axis = 0; axis < kMaxAxes; ++axis) {
      for (int64_t window = 0; window < axes_[axis].output; ++window)
        spans_[axis].push(axes_[axis].cells(window));
    }
    rows_ = reserve<Row>(axes_[kDepth].kernel * axes_[kHeight].kernel);
    buffer_ = reserve<T>(cells_in_unit() * job.cell);
  }

  bool run_units(const Tensors& tensors, Range units, void* scratch) const override {
    Output<T> output(static_cast<T*>(tensors.y), INT64_MAX, buffer_.in(scratch), job_.streams);
    for (int64_t unit = units.begin; unit < units.end; ++unit) {
      const Range cells = cells_of(unit);
      T* y =
          tensors.y ? output.open(cells.begin * job_.cell, length(cells) * job_.cell) : buffer_.in(scratch);
      for_stretches(cells, [&](const Stretch& at, int64_t done) {
        pool(tensors, at, y + done * job_.cell, (cells.begin + done) * job_.cell, rows_.in(scratch));
      });
      if (tensors.y) output.close();
    }
    return true;
  }

 private:
  Row* list_rows(const Stretch& at, Row* rows) const {
    const Windows &depth = axes_[kDepth], &height = axes_[kHeight], &width = axes_[kWidth];
    const Span slices = spans_[kDepth][at.depth], lines = spans_[kHeight][at.height];
    for (int64_t d = 0; d < slices.count; ++d) {
      for (int64_t h = 0; h < lines.count; ++h) {
        const int64_t row =
            (slices.first + d * depth.dilation) * height.size + lines.first + h * height.dilation;
        const int64_t position = ((slices.tap + d) * height.kernel + lines.tap + h) * width.kernel;
        *rows++ = {row * width.size * job_.cell, width.adaptive ? row * width.size : position};
      }
    }
    return rows;
  }

  // `offset` is that of `y` in its tensor.
  POOLGRAD_NOINLINE void pool(const Tensors& tensors, const Stretch& at, T* y, int64_t offset,
                              Row* rows) const {
    const Windows& width = axes_[kWidth];
    const int64_t channels = job_.cell, origin = at.plane * job_.x_plane * channels;
    const int64_t ahead =
        width.stride * channels * ceil_div(kPrefetchBytes, width.stride * channels * kSize<T>);
    const Row* end = list_rows(at, rows);
    for (int64_t w = at.cells.begin; w < at.cells.end; ++w, y += channels, offset += channels) {
      const Span span = spans_[kWidth][w];
      const Window<T> window = {static_cast<const T*>(tensors.x) + origin + span.first * channels,
                                rows,
                                end,
                                span.count,
                                width.dilation * channels,
                                width.adaptive ? span.first : span.tap,
                                ahead};
      if (job_.op == Op::AdaptiveAveragePool) {
        average(y, window, channels);
      } else if (job_.op == Op::MaxPoolWithPositions) {
        uint8_t* positions = tensors.positions_out + offset;
        search(y, window, channels,
               [=](int64_t channel, Ints<F> taps) { store_bytes<F>(positions + channel, taps); });
      } else {
        int64_t* indices = tensors.indices_out + offset;
        search(y, window, channels, [=](int64_t channel, Ints<F> cells) {
          using Indices = Vec<int64_t, kLanes<F>>;
          const Ints<F> in_image = cells * static_cast<Int<F>>(channels) + lane_numbers<Int<F>>();
          store_as(indices + channel, __builtin_convertvector(in_image, Indices) + (origin + channel));
        });
      }
    }
  }

  static constexpr int64_t kPrefetchBytes = 1024;

  Windows axes_[kMaxAxes];
  Table<Span> spans_[kMaxAxes];
  Slot<Row> rows_;
  Slot<T> buffer_;
};

}  // namespace

PoolPlan* channels_last_pool(const Job& job) {
  return fills_a_vector(job) ? make_kernel<ChannelsLastPool>(job) : nullptr;
}

}  // namespace poolgrad::pooling::POOLGRAD_ISA
