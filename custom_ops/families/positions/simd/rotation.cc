// The inner loop of Rotation.
#include "families/positions/problem.h"
#include "simd/spans.h"

namespace poolgrad::positions::POOLGRAD_ISA {
namespace {

void rotate_row(int64_t half, const float* x, const float* cos, const float* sin, float* y) {
  for_each_vector({0, half}, [&](auto at) POOLGRAD_INLINED {
    const Floats first = at.load(x), second = at.load(x + half);
    at.store(y, first * at.load(cos) + second * at.load(sin));
    at.store(y + half, second * at.load(cos + half) + first * at.load(sin + half));
  });
}

}  // namespace

Plan* rotated_rows(const Rotation& problem, const Tuning& tuning) {
  return plan_rotation(problem, tuning, rotate_row);
}

}  // namespace poolgrad::positions::POOLGRAD_ISA
