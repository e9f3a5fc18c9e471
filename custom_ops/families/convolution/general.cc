// Plain loops that sum in double. They serve every Problem, and share nothing with the kernels that they
// judge.
#include <algorithm>

#include "core/half.h"
#include "families/convolution/kernels.h"

namespace poolgrad::convolution {
namespace {

constexpr int64_t kNoCell = -1;

int64_t product(const Problem& problem, int64_t Axis::* extent) {
  return problem.axes[kDepth].*extent * problem.axes[kHeight].*extent * problem.axes[kWidth].*extent;
}

// The cell of X under a tap of a cell of Y, or for dX the other way round. Cells count through the batch.
int64_t cell_across(const Problem& problem, int64_t cell, int64_t tap) {
  const bool from_x = problem.pass == Pass::InputGrad;
  int64_t found = 0, step = 1;
  for (int i = kWidth; i >= 0; --i) {
    const Axis& axis = problem.axes[i];
    const int64_t here = from_x ? axis.size : axis.output, there = from_x ? axis.output : axis.size;
    const int64_t shift = tap % axis.kernel * axis.dilation - axis.pad_begin;
    if (from_x && (cell % here - shift) % axis.stride != 0) return kNoCell;
    const int64_t at = from_x ? (cell % here - shift) / axis.stride : cell % here * axis.stride + shift;
    if (at < 0 || at >= there) return kNoCell;
    found += at * step;
    step *= there;
    cell /= here;
    tap /= axis.kernel;
  }
  return found + cell * step;
}

float weight(const Problem& problem, const Call& call, int64_t offset) {
  const Levels& levels = problem.levels;
  if (levels.bits == 0) return call.input<float>(1)[offset];
  return LevelRow(levels, call, offset / levels.columns)[offset % levels.columns];
}

void compute_cell(const Problem& p, const Call& call, int64_t cell, double* sums) {
  const bool forward = p.pass == Pass::Forward;
  const int64_t sources = forward ? p.in : p.out, results = forward ? p.out : p.in,
                channels = p.groups * results;
  const int64_t source_stride = forward ? p.in_stride : p.out_stride,
                result_stride = forward ? p.out_stride : p.in_stride;
  const float* addend = call.input<float>(forward ? 2 : 3) + (p.addend == Addend::Full ? cell * channels : 0);
  for (int64_t c = 0; c < channels; ++c) sums[c] = p.addend == Addend::None ? 0 : addend[c];
  for (int64_t tap = 0; sources > 0 && tap < product(p, &Axis::kernel); ++tap) {
    const int64_t other = cell_across(p, cell, tap);
    for (int64_t c = 0; other != kNoCell && c < channels; ++c) {
      const int64_t group = c / results;
      const float* source = call.input<float>(0) + (other * p.groups + group) * sources;
      const int64_t first = group * p.out * p.out_stride + c % results * result_stride + tap;
      for (int64_t k = 0; k < sources; ++k)
        sums[c] += double{source[k]} * weight(p, call, first + k * source_stride);
    }
  }
  for (int64_t c = 0; c < channels; ++c)
    call.output<float>(0)[cell * channels + c] = static_cast<float>(sums[c]);
}

template <class X>
void compute_filter(const Problem& p, const Call& call, int64_t channel, double* sums) {
  const int64_t cells = p.batch * product(p, &Axis::output), channels = p.groups * p.out;
  const auto* dy = call.input<float>(0);
  for (int64_t tap = 0; p.in > 0 && tap < product(p, &Axis::kernel); ++tap) {
    std::fill_n(sums, p.in, 0.0);
    for (int64_t cell = 0; cell < cells; ++cell) {
      const int64_t other = cell_across(p, cell, tap);
      if (other == kNoCell) continue;
      const X* x = call.input<X>(1) + (other * p.groups + channel / p.out) * p.in;
      for (int64_t k = 0; k < p.in; ++k) sums[k] += double{widen(x[k])} * dy[cell * channels + channel];
    }
    float* dw = call.output<float>(0) + channel * p.out_stride + tap;
    for (int64_t k = 0; k < p.in; ++k) dw[k * p.in_stride] = static_cast<float>(sums[k]);
  }
  if (!p.with_bias) return;
  double sum = 0;
  for (int64_t cell = 0; cell < cells; ++cell) sum += dy[cell * channels + channel];
  call.output<float>(1)[channel] = static_cast<float>(sum);
}

}  // namespace

Plan* general(const Problem& problem, const Tuning& tuning) {
  const bool by_filter = problem.pass == Pass::WeightGrad;
  const int64_t cells =
      problem.batch * product(problem, problem.pass == Pass::InputGrad ? &Axis::size : &Axis::output);
  const int64_t channels = problem.groups * (problem.pass == Pass::InputGrad ? problem.in : problem.out);
  const Split split(by_filter ? channels : cells, cells * channels * 16, tuning);
  const auto compute = !by_filter                                ? compute_cell
                       : problem.x_type == ElementType::BFloat16 ? compute_filter<BFloat16>
                                                                 : compute_filter<float>;
  return plan_of([=](const Call& call) {
    call.parallel(split.tasks, [&](int64_t task) {
      const Scratch sums((by_filter ? problem.in : channels) * int64_t{sizeof(double)});
      for (int64_t unit = split.of(task).begin; unit < split.of(task).end; ++unit) {
        compute(problem, call, unit, sums.as<double>());
      }
    });
    return true;
  });
}

}  // namespace poolgrad::convolution
