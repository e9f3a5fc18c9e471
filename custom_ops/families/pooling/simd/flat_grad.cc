// The gradients of average and max pooling where few windows lie over a cell, channels first.
//
// A tile of planes is one flat run, in which a vector may span rows and planes. A table says for each vector
// of dX where in dY its windows are, and which lane takes which. So short rows waste no lanes, and dX is
// written once and in order, which lets it stream to memory while the next vectors are worked out.
#include "families/pooling/simd/position_check.h"

namespace poolgrad::pooling::POOLGRAD_ISA {
namespace {

constexpr int kL = kLanes<float>;

// The table has to stay in the cache, and be quick to make.
constexpr int64_t kMostCellsInTile = 1 << 15;

// One term of a vector's sum. Lane i lies under tap taps[i] of the tile's window offset + windows[i]. A lane
// that takes nothing has kL and kNoPosition, which pick the first window and match no position of it.
struct Layer {
  int32_t offset;
  uint8_t windows[kL];
  uint8_t taps[kL];
};

// The windows over each cell of a plane, in ascending order.
struct Cover {
  struct Term {
    int64_t window;
    uint8_t tap;  // only a maximum needs it, and has few enough
  };

  explicit Cover(const Job& job) {
    ends.push(0);
    const Windows axes[] = {{job, kDepth}, {job, kHeight}, {job, kWidth}};
    const auto over = [&](int index, int64_t cell, int64_t outer_window, int64_t outer_tap, auto body) {
      const Windows& axis = axes[index];
      const Range around = axis.around(cell);
      for (int64_t window = around.begin; window < around.end; ++window) {
        const int64_t tap = axis.tap_on(cell, window);
        if (tap >= 0) body(outer_window * axis.output + window, outer_tap * axis.kernel + tap);
      }
    };
    for (int64_t cell = 0; cell < job.x_plane; ++cell) {
      const int64_t row = cell / axes[kWidth].size;
      over(kDepth, row / axes[kHeight].size, 0, 0, [&](int64_t slice, int64_t slice_tap) {
        over(kHeight, row % axes[kHeight].size, slice, slice_tap, [&](int64_t line, int64_t line_tap) {
          over(kWidth, cell % axes[kWidth].size, line, line_tap,
               [&](int64_t window, int64_t tap) { terms.push({window, static_cast<uint8_t>(tap)}); });
        });
      });
      ends.push(terms.size());
    }
  }

  Table<Term> terms;
  Table<int64_t> ends;  // cell i has the terms from ends[i] to ends[i + 1]
};

// Appends `count` layers for the vector at cell `first` of a tile. Returns whether they are enough.
[[maybe_unused]] bool add_layers(Table<Layer>& layers, int64_t count, const Job& job, const Cover& cover,
                                 int64_t first) {
  Range left[kL];  // each lane's terms that no layer has yet
  int64_t origins[kL];
  for (int lane = 0; lane < kL; ++lane) {
    const int64_t cell = (first + lane) % job.x_plane;
    left[lane] = {cover.ends[cell], cover.ends[cell + 1]};
    origins[lane] = (first + lane) / job.x_plane * job.y_plane;
  }
  const auto next_window = [&](int lane) {
    return length(left[lane]) > 0 ? origins[lane] + cover.terms[left[lane].begin].window : INT64_MAX;
  };
  for (;; --count) {
    int64_t base = INT64_MAX;
    for (int lane = 0; lane < kL; ++lane) base = min(base, next_window(lane));
    if (count == 0) return base == INT64_MAX;
    if (base == INT64_MAX) base = origins[0];
    Layer layer = {static_cast<int32_t>(base), {}, {}};
    for (int lane = 0; lane < kL; ++lane) {
      const int64_t window = next_window(lane) - base;
      layer.windows[lane] = window < kL ? static_cast<uint8_t>(window) : kL;
      layer.taps[lane] = window < kL ? cover.terms[left[lane].begin++].tap : kNoPosition;
    }
    layers.push(layer);
  }
}

// A tile of dY, with a maximum's positions or an average's weights.
template <class T, bool Max>
struct Source {
  const T* dy;
  const uint8_t* positions;
  const float* weights;

  POOLGRAD_INLINE Floats term(const Layer& layer) const {
    const Floats values = load(dy + layer.offset);
    const Ints<float> windows = load_bytes<int32_t>(layer.windows);
    if constexpr (Max) {
      const Floats winners = permute((Floats)load_bytes<int32_t>(positions + layer.offset), windows);
      return keep((Ints<float>)winners == load_bytes<int32_t>(layer.taps), permute(values, windows));
    } else {
      return keep(windows < kL, permute(values * load(weights + layer.offset), windows));
    }
  }
};

template <int Count, bool Streams, class T, bool Max>
POOLGRAD_NOINLINE void write_run(T* __restrict dx, int64_t cells, const Source<T, Max> source,
                                 const Layer* layers, int64_t count, Prefetch next_dy) {
  if (Count) count = Count;
  const auto next_vector = [&]() POOLGRAD_INLINED {
    Floats sum = source.term(*layers++);
    for (int64_t i = 1; i < count; ++i) sum += source.term(*layers++);
    return pack<T>(sum);
  };
#pragma GCC unroll 2
  for (T* const end = dx + cells / kL * kL; dx != end; dx += kL) {
    Streams ? stream(dx, next_vector()) : store_as(dx, next_vector());
    next_dy.advance();
  }
  if (cells % kL == 0) return;
  const Packed<T> last = next_vector();
  std::memcpy(dx, &last, cells % kL * sizeof(T));
}

template <class T, bool Max>
class FlatGrad final : public Kernel {
 public:
  static PoolPlan* make(const Job& job, int64_t most_layers) {
    // Every tile starts on a vector, so that one table serves them all.
    int64_t period = 1;
    while (period * job.x_plane % kL != 0) period *= 2;
    const int64_t cells = period * max(job.x_plane, job.y_plane);
    if (cells > kMostCellsInTile) return nullptr;
    const int64_t group = period * min(ceil_div(job.planes, period), max(1, job.tile_cells / cells));
    auto* kernel = new FlatGrad(job, group, most_layers);
    if (kernel->count_ <= most_layers) return kernel;
    delete kernel;
    return nullptr;
  }

  bool run_units(const Tensors& tensors, Range units, void* scratch) const override {
    const int64_t total = job_.planes * job_.y_plane;
    const bool streams = job_.streams && reinterpret_cast<uintptr_t>(tensors.dx) % sizeof(Packed<T>) == 0;
    bool is_valid = true;
    for (int64_t unit = units.begin; is_valid && unit < units.end; ++unit) {
      const int64_t plane = unit * group_, planes = min(group_, job_.planes - plane);
      const int64_t offset = plane * job_.y_plane, count = planes * job_.y_plane;
      const int64_t cells = planes * job_.x_plane;
      const T* dy = static_cast<const T*>(tensors.dy);
      Source<T, Max> source = {with_margins(dy, total, offset, count, margin_, dy_.in(scratch)), nullptr,
                               weights_.data()};
      if constexpr (Max) {
        is_valid = check_.passes(tensors.positions + offset, 0, count);
        source.positions =
            with_margins(tensors.positions, total, offset, count, margin_, positions_.in(scratch));
      }
      specialise<1, 2>(count_, [&](auto known) {
        const auto write =
            streams ? write_run<known.value, true, T, Max> : write_run<known.value, false, T, Max>;
        write(static_cast<T*>(tensors.dx) + plane * job_.x_plane, cells, source, layers_.data(), count_,
              {dy + offset + count, count, cells / kL});
      });
    }
    if (streams) finish_streaming();
    return is_valid;
  }

 private:
  // The last vector of a tile that is cut short reads the windows of the planes that would follow.
  FlatGrad(const Job& job, int64_t group, int64_t most_layers)
      : Kernel(job),
        group_(group),
        margin_(ceil_div(kL, job.x_plane) * job.y_plane + kL),
        check_(job, group) {
    units_ = ceil_div(job.planes, group);
    dy_ = reserve<T>(group * job.y_plane + 2 * margin_);
    positions_ = reserve<uint8_t>(Max ? group * job.y_plane + 2 * margin_ : 0);
    make_table(most_layers);
    if (!Max && count_ <= most_layers) make_weights();
  }

  void make_weights() {
    const Windows depth(job_, kDepth), height(job_, kHeight), width(job_, kWidth);
    for (int64_t window = 0; window < job_.y_plane; ++window) {
      const int64_t row = window / width.output;
      const double divisor = static_cast<double>(depth.divisor(row / height.output)) *
                             height.divisor(row % height.output) * width.divisor(window % width.output);
      weights_.push(static_cast<float>(1 / divisor));
    }
    for (int64_t i = 0; weights_.size() < group_ * job_.y_plane + kL; ++i) weights_.push(float{weights_[i]});
  }

  // Gives all vectors as many layers as the worst one needs, or gives up past `most_layers`.
  void make_table(int64_t most_layers) {
    const Cover cover(job_);
    for (int64_t first = 0; first < group_ * job_.x_plane && count_ <= most_layers;) {
      if (add_layers(layers_, count_, job_, cover, first)) {
        first += kL;
      } else {
        ++count_;
        first = 0;
        layers_.shorten(0);
      }
    }
  }

  struct NoCheck {
    NoCheck(const Job&, int64_t) {}
  };

  int64_t group_, margin_;
  int64_t count_ = 1;  // layers for each vector
  std::conditional_t<Max, PositionCheck, NoCheck> check_;
  Table<Layer> layers_;
  Table<float> weights_;
  Slot<T> dy_;
  Slot<uint8_t> positions_;
};

template <bool Max>
PoolPlan* make_flat(const Job& job, int64_t most_layers) {
  // The baseline has no quick way to permute lanes.
  if constexpr (kVectorBytes > 16) {
    if (job.type == ElementType::Float32) return FlatGrad<float, Max>::make(job, most_layers);
    if (job.type == ElementType::Float16) return FlatGrad<Float16, Max>::make(job, most_layers);
    if (job.type == ElementType::BFloat16) return FlatGrad<BFloat16, Max>::make(job, most_layers);
  }
  return nullptr;
}

// How many terms a vector may have before another kernel is faster.
int64_t affordable_layers(const Job& job) {
  const bool is_max = job.op == Op::MaxPoolGradFromPositions;
  if (is_max && job.x_plane >= 32 * job.y_plane) return 0;  // clearing dX is then nearly all the work
  if (!is_unrolled(job)) return !is_max && job.rank == 1 && Windows(job, kWidth).stride > 1 ? 3 : 1;
  // The unrolled kernel takes fewer steps on rows that fill its vectors, but streams only between its tiles.
  const bool waits_for_memory = job.streams && element_size(job.type) > 2;
  return waits_for_memory || job.axes[kWidth].output < 6 ? 1 : 0;
}

}  // namespace

PoolPlan* flat_grad(const Job& job) {
  const int64_t layers = affordable_layers(job);
  if (windows_over_a_cell(job) > 4 * layers) return nullptr;
  const auto make = job.op == Op::MaxPoolGradFromPositions ? make_flat<true> : make_flat<false>;
  return make(with_smallest_planes(job), layers);
}

}  // namespace poolgrad::pooling::POOLGRAD_ISA
