// MaxRoiPoolGrad's search, with a vector over the interleaved planes.
#include "families/roi/sizes.h"
#include "simd/vector.h"

namespace poolgrad::roi::POOLGRAD_ISA {
namespace {

constexpr int kStep = min(kWideLanes, kLanes<float>);
using Values = Vec<float, kStep>;
using Offsets = Vec<int32_t, kStep>;

void pass_row(const Sizes& sizes, Range rows, const Range* columns, const float* dy, const float* x,
              float* sums) {
  const auto pitch = static_cast<int32_t>(sizes.width * kWideLanes),
             height = static_cast<int32_t>(length(rows));
  for (const Range* const end = columns + sizes.bin_columns; columns != end; ++columns, dy += kWideLanes) {
    for (int first = 0; first < kWideLanes; first += kStep) {
      Values best = -__FLT_MAX__ - Values{};
      Offsets winners = first - kWideLanes - Offsets{};
      for (int64_t row = 0; row < height; ++row) {
        const int64_t start = (rows.begin + row) * pitch + columns->begin * kWideLanes + first;
        Offsets here = static_cast<int32_t>(start) - Offsets{};
        for (int64_t cell = 0; cell < length(*columns); ++cell, here += kWideLanes) {
          const auto value = load_as<Values>(x + start + cell * kWideLanes);
          winners = value <= best ? winners : here;
          best = value < best ? best : value;
        }
      }
      int32_t offsets[kStep];
      store_as(offsets, winners);
      for (int lane = 0; lane < kStep; ++lane) sums[offsets[lane] + lane] += dy[first + lane];
    }
  }
}

}  // namespace

Plan* wide_search(const Sizes& sizes, const Tuning& tuning) {
  return plan_max_roi_pool_grad(sizes, tuning, pass_row);
}

}  // namespace poolgrad::roi::POOLGRAD_ISA
