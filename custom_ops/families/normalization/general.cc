// The portable kernels of Normalization and NormalizationGrad, one element at a time in float64.
#include "families/activation/function.h"
#include "families/normalization/problem.h"

namespace poolgrad::normalization {
namespace {

Split split_over(int64_t units, const Problem& problem, const Tuning& tuning) {
  return {units, 8 * problem.images * problem.cells * problem.channels, tuning};
}

// Calls visit(offset, channel) for each element that has the statistics at `index`.
template <class Visit>
void for_each_in_group(const Problem& problem, int64_t index, const Visit& visit) {
  const int64_t width = problem.channels / problem.groups, first = index % problem.groups * width;
  for (int64_t cell = 0; cell < problem.cells; ++cell) {
    const int64_t start = (index / problem.groups * problem.cells + cell) * problem.channels;
    for (int64_t channel = first; channel < first + width; ++channel) visit(start + channel, channel);
  }
}

double element_or(const float* tensor, int64_t index, double absent) {
  return tensor ? tensor[index] : absent;
}

template <class Tensors>
double centred(const Tensors& tensors, int64_t index, int64_t offset) {
  return tensors.kept ? widen(tensors.kept[offset]) : tensors.x[offset] - element_or(tensors.mean, index, 0);
}

template <class Tensors>
double affine(const Tensors& tensors, int64_t index, int64_t offset, int64_t channel) {
  return centred(tensors, index, offset) * tensors.inverse[index] * element_or(tensors.scale, channel, 1) +
         element_or(tensors.bias, channel, 0);
}

BFloat16 kept_value(const Problem& problem, float centred, float argument) {
  if (!problem.marks || centred != centred) return to_bfloat16(centred);
  const bool is_cut = argument <= 0 || (argument >= 6 && problem.function.kind == activation::Kind::Relu6);
  const uint32_t bits = same_bits<uint32_t>(centred + kNearZero) >> 16;
  return {static_cast<uint16_t>(bits + (bits + is_cut) % 2)};
}

void normalize_group(const Problem& problem, const Forward& tensors, int64_t index) {
  if (!problem.frozen) {
    Moments moments{};
    int64_t seen = 0;
    for_each_in_group(problem, index, [&](int64_t offset, int64_t /*channel*/) {
      if (seen++ == 0 && problem.centred) moments.origin = tensors.x[offset];
      const double distance = tensors.x[offset] - moments.origin;
      moments.sum += distance;
      moments.sum_of_squares += distance * distance;
    });
    write_statistics(problem, tensors, index, moments);
  }
  for_each_in_group(problem, index, [&](int64_t offset, int64_t channel) {
    const double sum = affine(tensors, index, offset, channel) + element_or(tensors.addend, offset, 0);
    if (tensors.kept_out)
      tensors.kept_out[offset] = kept_value(problem, centred(tensors, index, offset), sum);
    tensors.y[offset] = activation::value_at(problem.function, static_cast<float>(sum));
  });
}

double before_activation(const Problem& problem, const Backward& tensors, int64_t index, int64_t offset,
                         int64_t channel) {
  float argument = tensors.y ? tensors.y[offset] : affine(tensors, index, offset, channel);
  if (problem.marks) argument = tensors.kept[offset].bits % 2 == 0 ? 1 : -1;
  return activation::gradient_at(problem.function, argument, tensors.dy[offset]);
}

void sum_channel(const Problem& problem, const Backward& tensors, int64_t channel) {
  double d_scale = 0, d_bias = 0;
  for (int64_t cell = 0; cell < problem.images * problem.cells; ++cell) {
    const int64_t index =
        cell / problem.cells * problem.groups + channel / (problem.channels / problem.groups);
    const int64_t offset = cell * problem.channels + channel;
    const double gradient = before_activation(problem, tensors, index, offset, channel);
    d_scale += gradient * centred(tensors, index, offset) * tensors.inverse[index];
    d_bias += gradient;
  }
  tensors.d_scale[channel] = d_scale;
  tensors.d_bias[channel] = d_bias;
}

void pass_group_back(const Problem& problem, const Backward& tensors, int64_t index) {
  double sum = 0, moment = 0;
  for_each_in_group(problem, index, [&](int64_t offset, int64_t channel) {
    const double scaled =
        before_activation(problem, tensors, index, offset, channel) * element_or(tensors.scale, channel, 1);
    sum += scaled;
    moment += scaled * centred(tensors, index, offset);
  });
  const Correction correction = correction_of(problem, tensors.inverse[index], sum, moment);
  for_each_in_group(problem, index, [&](int64_t offset, int64_t channel) {
    const double gradient = before_activation(problem, tensors, index, offset, channel);
    double dx = gradient * element_or(tensors.scale, channel, 1) * tensors.inverse[index];
    if (!problem.frozen) dx += correction.offset + correction.slope * centred(tensors, index, offset);
    tensors.dx[offset] = dx + element_or(tensors.addend, offset, 0);
    if (tensors.d_sum) tensors.d_sum[offset] = gradient;
  });
}

template <class Tensors>
void for_each_unit(const Problem& problem, const Call& call, const Split& split,
                   void (*serve)(const Problem&, const Tensors&, int64_t)) {
  const Tensors tensors(problem, call);
  call.parallel(split.tasks, [&](int64_t task) {
    for (int64_t unit = split.of(task).begin; unit < split.of(task).end; ++unit)
      serve(problem, tensors, unit);
  });
}

}  // namespace

Plan* general_forward(const Problem& problem, const Tuning& tuning) {
  return plan_of([=](const Call& call) {
    for_each_unit(problem, call, split_over(problem.images * problem.groups, problem, tuning),
                  normalize_group);
    return true;
  });
}

Plan* general_backward(const Problem& problem, const Tuning& tuning) {
  return plan_of([=](const Call& call) {
    for_each_unit(problem, call, split_over(problem.channels, problem, tuning), sum_channel);
    for_each_unit(problem, call, split_over(problem.images * problem.groups, problem, tuning),
                  pass_group_back);
    return true;
  });
}

}  // namespace poolgrad::normalization
