// The inner loops of CrossEntropy and EmbeddingGrad.
#include "families/tokens/problem.h"
#include "simd/functions.h"
#include "simd/spans.h"

namespace poolgrad::tokens::POOLGRAD_ISA {
namespace {

// The row comes from memory once, and stays in a cache for the other passes.
Softmax write_row(const float* logits, int64_t classes, float share, float* to) {
  constexpr float kLowest = -__builtin_inff();
  Floats tops = splat(kLowest);
  for_each_vector({0, classes}, [&](auto at) POOLGRAD_INLINED {
    tops = larger(at.inside(at.load(logits), kLowest), tops);
  });
  const float largest = largest_lane(tops);

  constexpr int64_t kStretch = 32 * kLanes<float>;  // summed in float32
  double sum = 0;
  for (int64_t start = 0; start < classes; start += kStretch) {
    Floats sums{};
    for_each_vector({start, min(classes, start + kStretch)}, [&](auto at) POOLGRAD_INLINED {
      prefetch(logits, classes + at.offset);  // the next row, while the memory is idle
      const Floats power = at.inside(exponential(at.load(logits) - largest));
      sums += power;
      at.store(to, power);
    });
    sum += sum_of_lanes(sums);
  }

  const auto factor = static_cast<float>(share / sum);
  for_each_vector({0, classes}, [&](auto at) POOLGRAD_INLINED { at.store(to, at.load(to) * factor); });
  return {largest, sum};
}

void write_long_rows(Classes some, const float* logits, const float* shares, float* to, Softmax* found) {
  for (int64_t row = 0, start = 0; row < some.rows; ++row, start += some.classes) {
    if (shares[row] != 0) found[row] = write_row(logits + start, some.classes, shares[row], to + start);
  }
}

constexpr int kFewClasses = 32;

// As in segmentation. Each lane takes a row, and those beyond the last take that one again.
void write_short_rows(Classes some, const float* logits, const float* shares, float* to, Softmax* found) {
  for (int64_t first = 0; first < some.rows; first += kLanes<float>) {
    const auto row_of = [&](int lane) POOLGRAD_INLINED { return min(first + lane, some.rows - 1); };
    Floats columns[kFewClasses], tops = splat(-__builtin_inff()), sums{};
    for (int64_t i = 0; i < some.classes; ++i) {
      columns[i] = from_lanes<float>(
          [&](int lane) POOLGRAD_INLINED { return logits[row_of(lane) * some.classes + i]; });
      tops = larger(columns[i], tops);
    }
    for (int64_t i = 0; i < some.classes; ++i) sums += columns[i] = exponential(columns[i] - tops);
    const Floats factors =
        from_lanes<float>([&](int lane) POOLGRAD_INLINED { return shares[row_of(lane)]; }) / sums;
    for (int64_t i = 0; i < some.classes; ++i) columns[i] *= factors;
    for (int lane = 0; lane < min(kLanes<float>, some.rows - first); ++lane) {
      found[first + lane] = {tops[lane], sums[lane]};
      for (int64_t i = 0; i < some.classes; ++i) to[(first + lane) * some.classes + i] = columns[i][lane];
    }
  }
}

void sum_rows(const SortedLookups& lookups, Range rows, const float* dy, float* dx) {
  const int64_t width = lookups.width;
  const bool streams = lookups.leaves_cache && width % kLanes<float> == 0 &&
                       reinterpret_cast<uintptr_t>(dx) % kVectorBytes == 0;
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    float* const sums = dx + row * width;
    const Range found = {lookups.starts[row], lookups.starts[row + 1]};
    if (streams && length(found) == 0) {
      for (int64_t i = 0; i < width; i += kLanes<float>) stream(sums + i, Floats{});
      continue;
    }
    std::memset(sums, 0, width * sizeof(float));
    for (int64_t i = found.begin; i < found.end; ++i) {
      const float* const term = dy + lookups.order[i] * width;
      for_each_vector({0, width},
                      [&](auto at) POOLGRAD_INLINED { at.store(sums, at.load(sums) + at.load(term)); });
    }
  }
  if (streams) finish_streaming();
}

}  // namespace

Plan* softmax_rows(const Classes& problem, const Tuning& tuning) {
  return plan_cross_entropy(problem, tuning,
                            problem.classes <= kFewClasses ? write_short_rows : write_long_rows);
}
Plan* head_chunks(const Head& head, const Tuning& tuning) { return plan_head(head, tuning, write_long_rows); }
Plan* table_rows(const Lookups& problem, const Tuning& tuning) {
  return plan_embedding_grad(problem, tuning, sum_rows);
}

}  // namespace poolgrad::tokens::POOLGRAD_ISA
