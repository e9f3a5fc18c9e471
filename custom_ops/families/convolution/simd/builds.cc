// Hands this build's inner loops to the kernels.
#include "families/convolution/simd/loops.h"
#include "gemm/simd/indirect.h"
#include "gemm/simd/packing.h"

namespace poolgrad::convolution::POOLGRAD_ISA {
namespace {

using namespace gemm::POOLGRAD_ISA;

void copy_any_rows(const AnyRows& from, int64_t rows, float* to, int64_t pitch, List<Piece> pieces) {
  if (from.type == ElementType::BFloat16)
    return copy_rows<BFloat16>({static_cast<const BFloat16*>(from.data), from.at}, rows, to, pitch, pieces);
  copy_rows<float>({static_cast<const float*>(from.data), from.at}, rows, to, pitch, pieces);
}

constexpr Routines kRoutines = {
    kL,         widest_for,   tile_rows,    multiply,      copy_any_rows, pack_strip, unpack_strip,
    dequantise, round_levels, kStencilRows, apply_stencil, correlate,     kFilters,   kInt16Routines};

// Empty sums are left to the general kernel, and few columns to the narrower build that is asked next.
Plan* plan_with(Planner* planner, const Problem& problem, const Tuning& tuning, int64_t columns) {
  if (problem.batch == 0 || problem.in == 0 || problem.out == 0 || (kL > 8 && columns <= 8)) return nullptr;
  // A vector of quantised weights has one scale, or one for each lane.
  const Levels& levels = problem.levels;
  if (levels.scales_in_row > 1 && levels.block_columns > 1 && levels.block_columns % kL != 0) return nullptr;
  return planner(problem, tuning, kRoutines);
}

int64_t columns_of(const Problem& problem) {
  return problem.pass == Pass::InputGrad ? problem.in : problem.out;
}

}  // namespace

Plan* depthwise(const Problem& problem, const Tuning& tuning) {
  return plan_with(plan_depthwise, problem, tuning, problem.groups * problem.in);
}

Plan* int16(const Problem& problem, const Tuning& tuning) {
  return plan_with(plan_int16, problem, tuning, columns_of(problem));
}

Plan* winograd(const Problem& problem, const Tuning& tuning) {
  return plan_with(problem.pass == Pass::WeightGrad ? plan_winograd_weight_grad : plan_winograd, problem,
                   tuning, columns_of(problem));
}

Plan* direct(const Problem& problem, const Tuning& tuning) {
  return plan_with(problem.pass == Pass::WeightGrad ? plan_direct_weight_grad : plan_direct, problem, tuning,
                   columns_of(problem));
}

}  // namespace poolgrad::convolution::POOLGRAD_ISA
