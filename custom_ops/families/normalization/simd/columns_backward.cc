// Batch and group norms, backward: one pass for the sums and one for dX. Frozen statistics need only one.
#include "families/normalization/simd/lines.h"

namespace poolgrad::normalization::POOLGRAD_ISA {
namespace {

using activation::Kind;
using activation::POOLGRAD_ISA::Identity;
using activation::POOLGRAD_ISA::Rectifier;
using activation::POOLGRAD_ISA::with_curve;

// Where the first pass leaves the gradient before the activation. Null if the second had better work it out
// again than wait for it to be written.
float* kept_gradient(const Problem& problem, const Backward& tensors) {
  if (tensors.d_sum || problem.frozen) return tensors.d_sum;
  const Kind kind = problem.function.kind;
  return kind == Kind::None || (kind <= Kind::Relu6 && !tensors.y) ? nullptr : tensors.dx;
}

// Adds g and g * (x - mean) to the two `sums`, where g is the gradient before the activation.
template <class Curve>
POOLGRAD_NOINLINE void sum_block(Curve curve, Affine affine, const Problem& problem, const Backward& tensors,
                                 Range block, int64_t width, const Arrays<float>& sums) {
  float *const gradients = sums[0], *const moments = sums[1],
               *const kept_tensor = kept_gradient(problem, tensors);
  const bool is_marked = problem.marks;
  for (int64_t start = block.begin; start < block.end; start += width) {
    const Source x(tensors, start);
    const float* const dy = tensors.dy + start;
    const float *const y = from(tensors.y, start), *const addend = from(tensors.addend, start);
    float *const kept = from(kept_tensor, start), *const dx = problem.frozen ? tensors.dx + start : nullptr;
    for_each_vector({0, min(width, block.end - start)}, [&](auto at) POOLGRAD_INLINED {
      const WholeVector padded{at.offset};
      const Floats centred = affine.centred(at, x);
      const Floats judged = is_marked ? side_of(centred)
                            : y       ? load_ahead(at, y)
                                      : affine.argument(at, centred);
      const Floats gradient = at.inside(curve.gradient(judged, load_ahead(at, dy)));
      padded.store(gradients, padded.load(gradients) + gradient);
      padded.store(moments, multiply_add(gradient, centred, padded.load(moments)));
      if (kept) at.store(kept, gradient);
      if (dx)
        at.store(dx,
                 multiply_add(gradient, at.load(affine.gain), addend ? load_ahead(at, addend) : Floats{}));
    });
  }
}

template <class Curve>
POOLGRAD_NOINLINE void write_chunk(Curve curve, Affine affine, const float* source, const Backward& tensors,
                                   Range chunk, int64_t width, const Arrays<float>& corrections) {
  const float *const offsets = corrections[0], *const slopes = corrections[1];
  for (int64_t start = chunk.begin; start < chunk.end; start += width) {
    const Source x(tensors, start);
    const float *const given = source + start, *const addend = from(tensors.addend, start);
    float* const dx = tensors.dx + start;
    for_each_vector({0, min(width, chunk.end - start)}, [&](auto at) POOLGRAD_INLINED {
      const Floats centred = affine.centred(at, x);
      const Floats gradient =
          curve.gradient(x.kept ? side_of(centred) : affine.argument(at, centred), load_ahead(at, given));
      const Floats correction = multiply_add(centred, at.load(slopes), at.load(offsets));
      const Floats value = multiply_add(gradient, at.load(affine.gain), correction);
      at.store(dx, addend ? value + load_ahead(at, addend) : value);
    });
  }
}

// Turns an image's totals into its corrections, and adds its share to dBias and dScale.
void settle(const Problem& problem, const Backward& tensors, int64_t image, const Totals& totals,
            const Arrays<float>& corrections, double* d_bias, double* d_scale) {
  const int64_t group_width = problem.channels / problem.groups;
  for (int64_t group = 0; group < problem.groups; ++group) {
    const Range channels = {group * group_width, (group + 1) * group_width};
    const double inverse = tensors.inverse[image * problem.groups + group];
    double sum = 0, moment = 0;
    for (int64_t channel = channels.begin; channel < channels.end; ++channel) {
      const double scale = tensors.scale ? tensors.scale[channel] : 1;
      sum += scale * totals.first()[channel];
      moment += scale * totals.second()[channel];
      d_bias[channel] += totals.first()[channel];
      d_scale[channel] += totals.second()[channel] * inverse;
    }
    const Correction correction = correction_of(problem, inverse, sum, moment);
    for (int64_t channel = channels.begin; channel < channels.end; ++channel) {
      corrections[0][channel] = correction.offset;
      corrections[1][channel] = correction.slope;
    }
  }
}

void pass_back(const Problem& problem, const Lines& lines, const Call& call, int64_t image, double* d_bias,
               double* d_scale) {
  const Backward tensors(problem, call);
  const Arrays<float> tables(3, lines.width, false), corrections(2, lines.width, false);
  const Affine affine(problem, lines, tensors, image, tables);
  const Totals totals(lines.chunks.tasks, lines.width);
  call.parallel(lines.chunks.tasks, [&](int64_t turn) {
    const int64_t task = lines.backwards(turn);
    totals.start(task);
    const Arrays<float> sums(2, lines.width);
    const Range chunk = lines.chunk(image, task);
    for (int64_t start = chunk.begin; start < chunk.end; start += kLinesInBlock * lines.width) {
      const Range block = {start, min(chunk.end, start + kLinesInBlock * lines.width)};
      with_curve(problem.function,
                 [&](auto curve) { sum_block(curve, affine, problem, tensors, block, lines.width, sums); });
      totals.take(task, sums);
    }
  });
  totals.combine(problem.channels);
  settle(problem, tensors, image, totals, corrections, d_bias, d_scale);
  if (problem.frozen) return;

  for (int table = 0; table < 2; ++table) lines.repeat(corrections[table], problem.channels);
  const float* const kept = kept_gradient(problem, tensors);
  call.parallel(lines.chunks.tasks, [&](int64_t task) {
    const Range chunk = lines.chunk(image, task);
    if (kept || problem.function.kind == Kind::None) {
      write_chunk(Identity{}, affine, kept ? kept : tensors.dy, tensors, chunk, lines.width, corrections);
    } else {
      write_chunk(Rectifier(problem.function.kind), affine, tensors.dy, tensors, chunk, lines.width,
                  corrections);
    }
  });
}

}  // namespace

Plan* columns_backward(const Problem& problem, const Tuning& tuning) {
  if (problem.cells == 0 || !problem.centred) return nullptr;
  const Lines lines(problem, tuning);
  return plan_of([=](const Call& call) {
    const Totals parameters(lines.images.tasks, problem.channels);
    call.parallel(lines.images.tasks, [&](int64_t task) {
      parameters.start(task);
      for (int64_t image = lines.images.of(task).begin; image < lines.images.of(task).end; ++image) {
        pass_back(problem, lines, call, image, parameters.first(task), parameters.second(task));
      }
    });
    const Backward tensors(problem, call);
    parameters.write(problem.channels, tensors.d_bias, tensors.d_scale);
    return true;
  });
}

}  // namespace poolgrad::normalization::POOLGRAD_ISA
