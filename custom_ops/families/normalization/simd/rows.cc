// Layer and RMS norms in both directions. A row comes from memory once, and stays in the cache for its
// other passes.
#include "families/normalization/simd/kept.h"
#include "families/normalization/simd/totals.h"

namespace poolgrad::normalization::POOLGRAD_ISA {
namespace {

using activation::Kind;

struct Pair {
  double first, second;
};

// Sums what body(at, first, second) adds to its two vectors. A long row goes on in float64.
template <class Body>
POOLGRAD_INLINE Pair sum_along(int64_t width, const Body& body) {
  constexpr int64_t kStretch = 256 * kLanes<float>;
  Pair totals{};
  for (int64_t start = 0; start < width; start += kStretch) {
    // Two chains of additions take turns.
    Floats first{}, second{}, other_first{}, other_second{};
    for_each_vector({start, min(width, start + kStretch)}, [&](auto at) POOLGRAD_INLINED {
      Floats next_first = other_first, next_second = other_second;
      body(at, next_first, next_second);
      other_first = first, other_second = second;
      first = next_first, second = next_second;
    });
    totals.first += sum_of_lanes(first + other_first);
    totals.second += sum_of_lanes(second + other_second);
  }
  return totals;
}

// Short rows are taken a few at a time, so that one row's divisions overlap the next row's sums.
constexpr int64_t kLeastStep = 1024;

// The last pass over a row asks for a later one, since it would else leave the memory idle.
template <class E>
POOLGRAD_INLINE void look_ahead(const E* row, int64_t width, int64_t offset) {
  prefetch(row, max(width, kLeastStep) + offset);
}

POOLGRAD_INLINE void look_ahead(Source row, int64_t width, int64_t offset) {
  row.kept ? look_ahead(row.kept, width, offset) : look_ahead(row.x, width, offset);
}

// Most rows have a mean smaller than their deviation. The others are summed again, around that mean.
Moments moments_of(const Problem& problem, const float* x) {
  float origin = 0;
  for (bool again = !problem.centred;; again = true) {
    const Pair sums =
        sum_along(problem.channels, [&](auto at, Floats& sum, Floats& squares) POOLGRAD_INLINED {
          const Floats distance = at.inside(at.load(x) - origin);
          sum += distance;
          squares = multiply_add(distance, distance, squares);
        });
    const double mean = sums.first * problem.share;
    if (again || 2 * mean * sums.first <= sums.second) return {origin, sums.first, sums.second};
    origin = static_cast<float>(mean);
  }
}

struct Row {
  template <class Tensors>
  Row(const Problem& problem, const Tensors& tensors, int64_t row)
      : width(problem.channels),
        x(tensors, row * width),
        scale(tensors.scale),
        bias(tensors.bias),
        addend(from(tensors.addend, row * width)),
        mean(tensors.mean ? tensors.mean[row] : 0),
        inverse(tensors.inverse[row]) {}

  int64_t width;
  Source x;
  const float *scale, *bias, *addend;
  float mean, inverse;
};

// The activation's argument. Both directions use this, and so get the same bits.
POOLGRAD_NOINLINE void write_argument(Row row, const float* addend, float* to, Keeper keeper,
                                      BFloat16* kept) {
  for_each_vector({0, row.width}, [&](auto at) POOLGRAD_INLINED {
    look_ahead(row.x, row.width, at.offset);
    const Floats centred = row.x.centred(at, row.mean);
    const Floats value = multiply_add(centred * row.inverse, row.scale ? at.load(row.scale) : splat(1.0F),
                                      row.bias ? at.load(row.bias) : Floats{});
    const Floats argument = addend ? value + at.load(addend) : value;
    at.store(to, argument);
    if (kept) keeper.store(at, kept, centred, argument);
  });
}

void write_sides(const Row& row, float* to) {
  for_each_vector({0, row.width},
                  [&](auto at) POOLGRAD_INLINED { at.store(to, side_of(at.load(row.x.kept))); });
}

void normalize(const Problem& problem, const Forward& tensors, Range rows) {
  const int64_t width = problem.channels, step = max(1, kLeastStep / width);
  for (int64_t first = rows.begin; first < rows.end; first += step) {
    const int64_t end = min(rows.end, first + step);
    for (int64_t index = first; index < end && !problem.frozen; ++index) {
      write_statistics(problem, tensors, index, moments_of(problem, tensors.x + index * width));
    }
    for (int64_t index = first; index < end; ++index) {
      const Row row(problem, tensors, index);
      write_argument(row, row.addend, tensors.y + index * width, Keeper(problem),
                     from(tensors.kept_out, index * width));
    }
    if (problem.function.kind == Kind::None) continue;
    activation::POOLGRAD_ISA::apply(problem.function, {first * width, end * width}, tensors.y, nullptr,
                                    tensors.y);
  }
}

// The row's gradient before the activation, in dY, dSum or dX.
const float* before_activation(const Problem& problem, const Backward& tensors, const Row& row,
                               int64_t start) {
  if (problem.function.kind == Kind::None && !tensors.d_sum) return tensors.dy + start;
  const bool recomputes = problem.function.kind != Kind::None && !tensors.y;
  const Scratch argument(recomputes ? row.width * kSize<float> : 0);
  if (problem.marks) {
    write_sides(row, argument.as<float>());
  } else if (recomputes) {
    write_argument(row, nullptr, argument.as<float>(), Keeper(problem), nullptr);
  }
  const float* judged = recomputes ? argument.as<float>() : (tensors.y ? tensors.y : tensors.dy) + start;
  float* const gradient = (tensors.d_sum ? tensors.d_sum : tensors.dx) + start;
  activation::POOLGRAD_ISA::apply_gradient(problem.function, {0, row.width}, tensors.dy + start, judged,
                                           nullptr, gradient, nullptr);
  return gradient;
}

void pass_back(const Problem& problem, const Backward& tensors, int64_t index, float* d_bias,
               float* d_scale) {
  const Row row(problem, tensors, index);
  const float* const gradients = before_activation(problem, tensors, row, index * row.width);
  const Pair sums = sum_along(row.width, [&](auto at, Floats& sum, Floats& moment) POOLGRAD_INLINED {
    const WholeVector padded{at.offset};
    const Floats gradient = at.load(gradients), centred = at.inside(row.x.centred(at, row.mean));
    padded.store(d_bias, padded.load(d_bias) + gradient);
    padded.store(d_scale, multiply_add(gradient, centred * row.inverse, padded.load(d_scale)));
    const Floats scaled = row.scale ? gradient * at.load(row.scale) : gradient;
    sum += scaled;
    moment = multiply_add(scaled, centred, moment);
  });

  const bool frozen = problem.frozen;
  const Correction correction = correction_of(problem, row.inverse, sums.first, sums.second);
  const float* const dy = tensors.dy + index * row.width;
  float* const dx = tensors.dx + index * row.width;
  for_each_vector({0, row.width}, [&](auto at) POOLGRAD_INLINED {
    look_ahead(row.x, row.width, at.offset);
    look_ahead(dy, row.width, at.offset);
    const Floats scaled = row.scale ? at.load(gradients) * at.load(row.scale) : at.load(gradients);
    const Floats shared =
        multiply_add(row.x.centred(at, row.mean), splat(correction.slope), splat(correction.offset));
    const Floats value = multiply_add(scaled, splat(row.inverse), frozen ? Floats{} : shared);
    at.store(dx, row.addend ? value + at.load(row.addend) : value);
  });
}

bool is_rows(const Problem& problem) { return problem.cells == 1 && problem.groups == 1; }

}  // namespace

Plan* rows(const Problem& problem, const Tuning& tuning) {
  if (!is_rows(problem)) return nullptr;
  const Split split(problem.images, problem.images * problem.channels * 8, tuning);
  return plan_of([=](const Call& call) {
    const Forward tensors(problem, call);
    call.parallel(split.tasks, [&](int64_t task) { normalize(problem, tensors, split.of(task)); });
    return true;
  });
}

Plan* rows_backward(const Problem& problem, const Tuning& tuning) {
  if (!is_rows(problem)) return nullptr;
  // Few rows are still shared, if they are long.
  const int64_t least_in_task = problem.images < 128 ? 4 : 32;
  const Split split =
      split_for_totals(problem.images, least_in_task, problem.images * problem.channels * 12, tuning);
  return plan_of([=](const Call& call) {
    const Backward tensors(problem, call);
    const Totals totals(split.tasks, problem.channels);
    call.parallel(split.tasks, [&](int64_t task) {
      totals.start(task);
      const Arrays<float> sums(2, problem.channels);
      const Range range = split.of(task);
      for (int64_t first = range.begin; first < range.end; first += kLinesInBlock) {
        for (int64_t row = first; row < min(range.end, first + kLinesInBlock); ++row) {
          pass_back(problem, tensors, row, sums[0], sums[1]);
        }
        totals.take(task, sums);
      }
    });
    totals.write(problem.channels, tensors.d_bias, tensors.d_scale);
    return true;
  });
}

}  // namespace poolgrad::normalization::POOLGRAD_ISA
