#include "families/normalization/problem.h"

#include <cmath>

namespace poolgrad::normalization {
namespace {

template <class E = float>
const E* input_if(bool present, const Call& call, int index) {
  return present ? call.input<E>(index) : nullptr;
}

}  // namespace

Forward::Forward(const Problem& problem, const Call& call)
    : x(input_if(problem.kept != Kept::Read, call, 0)),
      scale(input_if(problem.has_scale, call, 1)),
      bias(input_if(problem.has_bias, call, 2)),
      addend(input_if(problem.has_addend, call, 3)),
      mean(problem.frozen ? call.input<float>(4) : call.output<float>(1)),
      inverse(problem.frozen ? call.input<float>(5) : call.output<float>(2)),
      y(call.output<float>(0)),
      mean_out(call.output<float>(1)),
      inverse_out(call.output<float>(2)),
      variance_out(call.output<float>(3)),
      kept(input_if<BFloat16>(problem.kept == Kept::Read, call, 0)),
      kept_out(problem.kept == Kept::Written ? call.output<BFloat16>(4) : nullptr) {
  if (!problem.centred || problem.kept == Kept::Read) mean = nullptr;
}

Backward::Backward(const Problem& problem, const Call& call)
    : dy(call.input<float>(0)),
      x(input_if(problem.kept != Kept::Read, call, 1)),
      scale(input_if(problem.has_scale, call, 2)),
      bias(input_if(problem.has_bias, call, 3)),
      y(input_if(problem.has_y, call, 4)),
      mean(input_if(problem.centred && problem.kept != Kept::Read, call, 5)),
      inverse(call.input<float>(6)),
      addend(input_if(problem.has_addend, call, 7)),
      dx(call.output<float>(0)),
      d_scale(call.output<float>(1)),
      d_bias(call.output<float>(2)),
      d_sum(problem.with_sum ? call.output<float>(3) : nullptr),
      kept(input_if<BFloat16>(problem.kept == Kept::Read, call, 1)) {}

void write_statistics(const Problem& problem, const Forward& tensors, int64_t index, const Moments& moments) {
  const double share = problem.share, shift = problem.centred ? moments.sum * share : 0;
  double mean = moments.origin + shift, variance = moments.sum_of_squares * share - shift * shift;
  if (variance < 0) variance = 0;
  if (!std::isfinite(mean)) mean = variance = NAN;
  tensors.mean_out[index] = mean;
  tensors.variance_out[index] = variance;
  tensors.inverse_out[index] = 1 / std::sqrt(variance + problem.epsilon);
}

Correction correction_of(const Problem& problem, double inverse, double sum, double moment) {
  const double share = -inverse * problem.share;
  return {problem.centred ? static_cast<float>(sum * share) : 0,
          static_cast<float>(moment * inverse * inverse * share)};
}

}  // namespace poolgrad::normalization
