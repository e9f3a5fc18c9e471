// The gradients of average and max pooling, channels last, in float32, where few windows lie over a cell.
//
// Each number of windows has a loop of its own over the channels, which keeps all of its terms in registers.
// A large dX is streamed as it is summed, so that the arithmetic hides behind the stores.
#include "families/pooling/simd/covered_cells.h"

namespace poolgrad::pooling::POOLGRAD_ISA {
namespace {

constexpr int kMostRows = 4, kMostAcross = 3;

// A stretch of dX, with what its cells read.
struct Sweep {
  float* dx;
  const float* dy;
  const uint8_t* positions;
  const Term<float>* rows;
  Cover<float>::View width;
  Range cells;
  int64_t channels;
  bool streams;
};

template <bool Max, int Rows, int Across>
POOLGRAD_INLINE void sum_cell(const Sweep& sweep, const Term<float>* rows, int64_t cell, float* dx) {
  constexpr int kTerms = Rows * Across;
  const int64_t channels = sweep.channels, first = sweep.width.around[cell].begin;
  int64_t offsets[kTerms + 1] = {};
  std::conditional_t<Max, Ints<float>, Floats> marks[kTerms + 1];  // the cell's position, or the weight
#pragma GCC unroll 12
  for (int i = 0; i < kTerms; ++i) {
    const Term<float>& row = rows[i % max(Rows, 1)];
    const int64_t window = first + i / max(Rows, 1);
    offsets[i] = row.offset + window * channels;
    if constexpr (Max) {
      marks[i] =
          splat(static_cast<int32_t>(row.position + cell + sweep.width.pad - window * sweep.width.stride));
    } else {
      marks[i] = splat(row.weight * sweep.width.weights[window]);
    }
  }
  for (int64_t next = 0; next < channels; next += kLanes<float>) {
    const int64_t channel = min(next, channels - kLanes<float>);
    Floats sum{};
#pragma GCC unroll 12
    for (int i = 0; i < kTerms; ++i) {
      const Floats value = load(sweep.dy + offsets[i] + channel);
      if constexpr (Max) {
        sum = add_where(load_bytes<int32_t>(sweep.positions + offsets[i] + channel) == marks[i], sum, value);
      } else {
        sum = multiply_add(value, marks[i], sum);
      }
    }
    sweep.streams ? stream(dx + channel, sum) : store(dx + channel, sum);
    // The last term is the one that no earlier cell has read.
    if constexpr (kTerms > 0)
      prefetch_block<1>(sweep.dy + offsets[kTerms - 1] + channel, kPrefetchBytes / kSize<float>);
  }
}

template <bool Max, int Rows>
POOLGRAD_NOINLINE void sum_stretch(const Sweep& given) {
  const Sweep sweep = given;  // a copy, which no store can change
  Term<float> rows[Rows + 1];
  for (int i = 0; i < Rows; ++i) rows[i] = sweep.rows[i];
  float* dx = sweep.dx;
  for (int64_t cell = sweep.cells.begin; cell < sweep.cells.end; ++cell, dx += sweep.channels) {
    specialise<1, 2, kMostAcross>(
        Rows > 0 ? length(sweep.width.around[cell]) : 0,
        [&](auto across) POOLGRAD_INLINED { sum_cell<Max, Rows, across.value>(sweep, rows, cell, dx); });
  }
}

class FewWindowsGrad final : public CoveredCells<float> {
 public:
  explicit FewWindowsGrad(const Job& job)
      : CoveredCells(job), check_(job.op == Op::MaxPoolGradFromPositions ? job : unpadded(job), 1) {}

  bool run_units(const Tensors& tensors, Range units, void* scratch) const override {
    auto* const dx = static_cast<float*>(tensors.dx);
    const bool streams =
        job_.streams && job_.cell % kLanes<float> == 0 && reinterpret_cast<uintptr_t>(dx) % kVectorBytes == 0;
    Term<float>* const rows = rows_.in(scratch);
    Sweep sweep = {
        dx,     static_cast<const float*>(tensors.dy), tensors.positions, rows, width_.view(), {}, job_.cell,
        streams};
    bool sound = true;
    for (int64_t unit = units.begin; unit < units.end && sound; ++unit) {
      const Range cells = cells_of(unit);
      for_stretches(cells, [&](const Stretch& at, int64_t done) {
        sweep.dx = dx + (cells.begin + done) * job_.cell;
        sweep.cells = at.cells;
        specialise<1, 2, 3, kMostRows>(list_rows(at, rows), [&](auto count) {
          tensors.positions ? sum_stretch<true, count.value>(sweep) : sum_stretch<false, count.value>(sweep);
        });
      });
      sound = !tensors.positions || checks_share(check_, tensors.positions, cells);
    }
    if (streams) finish_streaming();
    return sound;
  }

 private:
  // An average has no positions, and this spares it the check's tables.
  static Job unpadded(Job job) {
    for (Axis& axis : job.axes) axis = kUnitAxis;
    return job;
  }

  PositionCheck check_;
};

}  // namespace

PoolPlan* few_windows_grad(const Job& job) {
  const Windows width(job, kWidth);
  if (job.type != ElementType::Float32 || !fills_a_vector(job) || width.dilation != 1) return nullptr;
  if (width.overlap() > kMostAcross || windows_over_a_cell(job) > kMostRows * width.overlap()) return nullptr;
  // An average of this many terms is cheaper one axis at a time.
  if (job.op != Op::MaxPoolGradFromPositions && windows_over_a_cell(job) >= 9) return nullptr;
  return new FewWindowsGrad(job);
}

}  // namespace poolgrad::pooling::POOLGRAD_ISA
