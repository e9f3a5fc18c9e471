// The gradients of average and max pooling, channels last: each cell of dX gathers from the windows over it.
#include "families/pooling/simd/covered_cells.h"

namespace poolgrad::pooling::POOLGRAD_ISA {
namespace {

// For each vector of channels, folds sum = add(sum, term, block, lane) over the terms that for_terms(visit)
// visits. A term reads at from + block + lane.
template <class To, class From, class Add, class ForTerms>
POOLGRAD_INLINE void sum_terms(To* to, const From* from, int64_t channels, Add add, ForTerms for_terms) {
  using F = Wide<To>;
  for_channel_blocks<F>(channels, [&](auto vectors, int64_t channel) POOLGRAD_INLINED {
    Vec<F> sums[vectors.value] = {};
    int64_t newest = 0;  // the last term is the one that no earlier cell has read
    for_terms([&](const Term<F>& term) POOLGRAD_INLINED {
      for (int i = 0; i < vectors.value; ++i)
        sums[i] = add(sums[i], term, term.offset + channel, i * kLanes<F>);
      newest = term.offset;
    });
    for (int i = 0; i < vectors.value; ++i) store(to + channel + i * kLanes<F>, sums[i]);
    prefetch_block<vectors.value>(from + channel, newest + kPrefetchBytes / kSize<From>);
  });
}

template <class T>
auto add_weighted(const T* dy) {
  return [dy](Vec<Wide<T>> sum, const Term<Wide<T>>& term, int64_t block, int lane) {
    return sum + load(dy + block + lane) * term.weight;
  };
}

template <class T>
class Gather : public CoveredCells<T> {
 protected:
  using F = Wide<T>;
  using CoveredCells<T>::job_;
  using CoveredCells<T>::list_rows;
  using CoveredCells<T>::rows_;
  using CoveredCells<T>::width_;

  explicit Gather(const Job& job) : CoveredCells<T>(job) {
    buffer_ = this->template reserve<T>(this->cells_in_unit() * job.cell);
  }

  // Runs sum_terms over all windows over each cell of a stretch.
  template <class Add>
  POOLGRAD_INLINE void gather(const Stretch& at, T* dx, const T* dy, void* scratch, Add add) const {
    Term<F>* const rows = rows_.in(scratch);
    const int64_t count = list_rows(at, rows), channels = job_.cell;
    const auto width = width_.view();
    specialise<1, 2>(width.dilation == 1 ? count : 0, [&](auto known) POOLGRAD_INLINED {
      Term<F> few[2];
      for (int i = 0; i < known.value; ++i) few[i] = rows[i];
      for (int64_t cell = at.cells.begin, end = at.cells.end; cell < end; ++cell, dx += channels) {
        sum_terms(dx, dy, channels, add, [&](auto visit) POOLGRAD_INLINED {
          width.template for_windows<known.value != 0>(
              cell, [&](int64_t window, int64_t tap) POOLGRAD_INLINED {
                for (int64_t i = 0; i < (known.value ? known.value : count); ++i) {
                  const Term<F>& row = known.value ? few[i] : rows[i];
                  visit(Term<F>{row.offset + window * channels, row.weight * width.weights[window],
                                static_cast<int32_t>(row.position + tap)});
                }
              });
        });
      }
    });
  }

  Slot<T> buffer_;
};

template <class T>
class GatherAverage final : public Gather<T> {
  using F = Wide<T>;
  using Gather<T>::job_;
  using Gather<T>::width_;

  // With more windows over a cell than this, summing one axis at a time pays.
  static constexpr int64_t kMostDirectTerms = 4;

 public:
  explicit GatherAverage(const Job& job) : Gather<T>(job) {
    separable_ = this->depth_.overlap * this->height_.overlap * width_.overlap > kMostDirectTerms;
    int64_t widest = 1;
    for (const Range& around : width_.around) widest = max(widest, length(around));
    while (separable_ && ring_size_ < widest) ring_size_ *= 2;
    ring_pitch_ =
        round_up(job.cell, kLanes<F>) + kCacheLine / kSize<F>;  // keeps the slots in different cache sets
    ring_ = this->template reserve<F>(separable_ ? ring_size_ * ring_pitch_ : 0);
  }

  bool run_units(const Tensors& tensors, Range units, void* scratch) const override {
    Output<T> output(static_cast<T*>(tensors.dx), INT64_MAX, this->buffer_.in(scratch), job_.streams);
    const T* dy = static_cast<const T*>(tensors.dy);
    int64_t summed = 0;
    for (int64_t unit = units.begin; unit < units.end; ++unit) {
      const Range cells = this->cells_of(unit);
      T* dx = output.open(cells.begin * job_.cell, length(cells) * job_.cell);
      this->for_stretches(cells, [&](const Stretch& at, int64_t done) {
        if (at.cells.begin == 0) summed = 0;
        separable_ ? by_axes(at, dx + done * job_.cell, dy, summed, scratch)
                   : directly(at, dx + done * job_.cell, dy, scratch);
      });
      output.close();
    }
    return true;
  }

 private:
  POOLGRAD_NOINLINE void directly(const Stretch& at, T* dx, const T* dy, void* scratch) const {
    this->gather(at, dx, dy, scratch, add_weighted(dy));
  }

  // A ring holds the sums over the rows for the latest windows: those of this row up to `summed`.
  POOLGRAD_NOINLINE void by_axes(const Stretch& at, T* dx, const T* dy, int64_t& summed,
                                 void* scratch) const {
    Term<F>* const rows = this->rows_.in(scratch);
    F* const ring = ring_.in(scratch);
    const int64_t count = this->list_rows(at, rows), channels = job_.cell;
    const auto width = width_.view();
    const auto slot = [last = ring_size_ - 1, pitch = ring_pitch_](int64_t window) {
      return (window & last) * pitch;
    };
    const auto add_slot = [ring](Vec<F> sum, const Term<F>&, int64_t block, int lane) {
      return sum + load(ring + block + lane);
    };
    for (int64_t cell = at.cells.begin; cell < at.cells.end; ++cell, dx += channels) {
      const Range around = width.around[cell];
      for (int64_t window = max(summed, around.begin); window < around.end; ++window) {
        const F weight = width.weights[window];
        sum_terms(ring + slot(window), dy, channels, add_weighted(dy), [&](auto visit) POOLGRAD_INLINED {
          for (int64_t i = 0; i < count; ++i)
            visit({rows[i].offset + window * channels, rows[i].weight * weight, 0});
        });
      }
      summed = around.end;
      sum_terms(dx, ring, channels, add_slot, [&](auto visit) POOLGRAD_INLINED {
        width.for_windows(cell,
                          [&](int64_t window, int64_t) POOLGRAD_INLINED { visit({slot(window), 0, 0}); });
      });
    }
  }

  bool separable_;
  int64_t ring_size_ = 1, ring_pitch_;
  Slot<F> ring_;
};

template <class T>
class GatherMax final : public Gather<T> {
  using F = Wide<T>;
  using Gather<T>::job_;

 public:
  explicit GatherMax(const Job& job) : Gather<T>(job), check_(job, 1) {
    copies_ = job.cell >= kLanes<T>;
    for (const Axis& axis : job.axes) copies_ &= axis.dilation == 1 && axis.kernel <= axis.stride;
  }

  bool run_units(const Tensors& tensors, Range units, void* scratch) const override {
    Output<T> output(static_cast<T*>(tensors.dx), INT64_MAX, this->buffer_.in(scratch), job_.streams);
    for (int64_t unit = units.begin; unit < units.end; ++unit) {
      const Range cells = this->cells_of(unit);
      T* dx = output.open(cells.begin * job_.cell, length(cells) * job_.cell);
      this->for_stretches(cells, [&](const Stretch& at, int64_t done) {
        const T* dy = static_cast<const T*>(tensors.dy);
        copies_ ? copy(at, dx + done * job_.cell, dy, tensors.positions, scratch)
                : select(at, dx + done * job_.cell, dy, tensors.positions, scratch);
      });
      output.close();
      if (!this->checks_share(check_, tensors.positions, cells)) return false;
    }
    return true;
  }

 private:
  POOLGRAD_NOINLINE void select(const Stretch& at, T* dx, const T* dy, const uint8_t* positions,
                                void* scratch) const {
    this->gather(at, dx, dy, scratch, [=](Vec<F> sum, const Term<F>& term, int64_t block, int lane) {
      return add_where(load_bytes<Int<F>>(positions + block + lane) == term.position, sum,
                       load(dy + block + lane));
    });
  }

  // With at most one window over a cell nothing is summed, so elements are copied as they are stored.
  POOLGRAD_NOINLINE void copy(const Stretch& at, T* dx, const T* dy, const uint8_t* positions,
                              void* scratch) const {
    Term<F>* const row = this->rows_.in(scratch);
    const bool is_covered = this->list_rows(at, row) > 0;
    const auto width = this->width_.view();
    const int64_t channels = job_.cell;
    for (int64_t cell = at.cells.begin; cell < at.cells.end; ++cell, dx += channels) {
      const int64_t window = width.around[cell].begin;
      if (!is_covered || window == width.around[cell].end) {
        std::memset(dx, 0, channels * sizeof(T));
        continue;
      }
      const auto wanted =
          splat(static_cast<Bits<T>>(row->position + cell + width.pad - window * width.stride));
      const T* values = dy + row->offset + window * channels;
      const uint8_t* winners = positions + row->offset + window * channels;
      for_channel_blocks<Bits<T>>(channels, [&](auto vectors, int64_t channel) POOLGRAD_INLINED {
        for (int i = 0; i < vectors.value * kLanes<T>; i += kLanes<T>) {
          const auto wins = load_bytes<Bits<T>>(winners + channel + i) == wanted;
          store_as(dx + channel + i, keep(wins, load_as<Vec<Bits<T>>>(values + channel + i)));
        }
        prefetch_block<vectors.value>(values + channel, kPrefetchBytes / kSize<T>);
      });
    }
  }

  PositionCheck check_;
  bool copies_;
};

}  // namespace

PoolPlan* channels_last_average_grad(const Job& job) {
  return fills_a_vector(job) ? make_kernel<GatherAverage>(job) : nullptr;
}

PoolPlan* channels_last_max_grad(const Job& job) {
  // With more windows over a cell than this, scattering dY costs less than gathering dX.
  constexpr int64_t kMostGathered = kVectorBytes == 64 ? 25 : kLanes<float> + 1;
  return fills_a_vector(job) && windows_over_a_cell(job) <= kMostGathered ? make_kernel<GatherMax>(job)
                                                                          : nullptr;
}

}  // namespace poolgrad::pooling::POOLGRAD_ISA
