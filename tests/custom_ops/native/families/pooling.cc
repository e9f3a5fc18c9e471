#include "core/runner.h"
#include "core/window.h"
#include "families/pooling/problem.h"
#include "trial.h"

namespace poolgrad::test {
namespace {

// Kernel, stride and pad.
constexpr int64_t kCommonWindows[][3] = {{2, 2, 0}, {3, 2, 1}, {3, 1, 1}, {3, 2, 0}, {3, 1, 0},
                                         {3, 3, 0}, {4, 4, 0}, {5, 1, 2}, {2, 1, 0}, {7, 1, 3}};

constexpr const char* kAutoPads[] = {"VALID", "SAME_UPPER", "SAME_LOWER"};

void draw_window(Choices& choices, size_t rank, Trial& trial) {
  Integers kernel, strides, dilations, pads;
  if (choices.one_in(2)) {
    const auto& window = choices.pick(kCommonWindows);
    kernel.assign(rank, window[0]);
    strides.assign(rank, window[1]);
    pads.assign(2 * rank, window[2]);
  } else {
    const bool dilated = choices.one_in(4);
    for (size_t i = 0; i < rank; ++i) {
      kernel.push_back(choices.between(1, choices.one_in(6) ? 40 : 5));
      strides.push_back(choices.one_in(6) ? kernel[i] : choices.between(1, 4));
      dilations.push_back(dilated ? choices.between(1, 3) : 1);
    }
    for (size_t i = 0; i < 2 * rank; ++i) {
      pads.push_back(choices.between(0, kernel[i % rank] + (choices.one_in(8) ? 3 : -1)));
    }
  }
  if (rank > 1 && kernel.back() == 2 && choices.one_in(3)) {  // as in nets that read lines of text
    kernel.back() = choices.between(1, 2);
    strides.back() = 1;
  }
  trial.set({"kernel_shape", kernel});
  trial.set({"strides", strides});
  trial.set({"dilations", dilations});
  trial.set({"ceil_mode", choices.one_in(3)});
  trial.set(choices.one_in(6) ? Attribute("auto_pad", choices.pick(kAutoPads)) : Attribute("pads", pads));
}

void fill_positions(const Trial& trial, Tensors& inputs, Random& random) {
  Trial forward(operator_named("MaxPoolWithPositions"), trial.inputs.type);
  forward.attributes = trial.attributes;
  forward.inputs.shapes = {trial.inputs.sizes[2]};
  Tensors x;
  draw_values(x.emplace_back(trial.inputs.type, trial.inputs.sizes[2]), trial.values, random);
  const Tensors found = run_general(forward, x);
  Tensor& positions = inputs[1];
  for (int64_t i = 0; i < positions.size(); ++i) positions.set(i, found[1].get(i));

  auto& any = positions.at<uint8_t>(static_cast<int64_t>(random()) % positions.size());
  const int64_t taps = checked_count("the kernel", trial.attributes.spatial_sizes("kernel_shape"));
  if (random() % 16 == 0) any = pooling::kNoPosition;
  if (trial.stray) any = static_cast<uint8_t>(random() % (random() % 4 == 0 ? 256 : taps + 1));
}

void fill_indices(const Trial& trial, Tensors& inputs, Random& random) {
  const Shape& x = trial.inputs.sizes[2];
  const bool channels_last = trial.attributes.flag("channels_last");
  const int64_t step = channels_last ? x.back() : 1, planes = x[0] * (channels_last ? x.back() : x[1]);
  const int64_t count = checked_count("X", x), x_plane = count / planes, y_plane = inputs[1].size() / planes;
  const auto below = [&](int64_t end) { return static_cast<int64_t>(random()) % end; };
  for (int64_t at = 0; at < inputs[1].size(); ++at) {
    inputs[1].at<int64_t>(at) = (at / step / y_plane * x_plane + below(x_plane)) * step + at % step;
  }
  if (!trial.stray) return;
  auto& index = inputs[1].at<int64_t>(below(inputs[1].size()));
  const int64_t strays[] = {-1,        0,        index + 1, count - 1, count, index + (int64_t{1} << 32),
                            INT64_MIN, INT64_MAX};
  index = strays[below(8)];
}

// A tile may take in several images, so both batches are larger than any tile.
// Streaming may choose another kernel, so either both batches stream or neither does.
void check_scratch(const Trial& trial) {
  const auto scratch_for = [&](int64_t batch, int isa, bool streams) {
    Tuning tuning = kTuning;
    tuning.stream_bytes = streams ? 0 : INT64_MAX;
    Inputs inputs = trial.inputs;
    for (size_t i = 0; i < inputs.shapes.size(); ++i)
      (inputs.sizes[i].empty() ? inputs.shapes : inputs.sizes)[i][0] = batch;
    const std::unique_ptr<Plan> plan(trial.op->instantiate(trial.attributes).plan(inputs, 0, isa, tuning));
    return plan ? dynamic_cast<pooling::PoolPlan&>(*plan).work().scratch_bytes : 0;
  };
  try {
    for (int isa = 0; isa <= chosen_isa(); ++isa) {
      for (const bool streams : {false, true}) {
        if (scratch_for(1 << 20, isa, streams) > scratch_for(1 << 16, isa, streams))
          disagree(trial, "scratch grows with the batch");
      }
    }
  } catch (const Error&) {  // so large a batch of mere padding is refused
    return;
  }
}

void draw_pool(Choices& choices, Trial& trial) {
  const bool channels_last = choices.one_in(3), has_window = trial.attributes.find("kernel_shape");
  const int rank = static_cast<int>(choices.between(1, kMaxAxes)), first = channels_last ? 1 : 2;
  Shape x(rank + 2, choices.between(1, 3)), pooled;
  x[channels_last ? rank + 1 : 1] = choices.between(1, channels_last || choices.one_in(4) ? 70 : 5);
  for (int i = 0; i < rank; ++i) {
    const bool is_long = choices.one_in(i == rank - 1 && !channels_last ? 2 : 8);
    x[first + i] = choices.between(1, is_long ? 140 : 24 / rank + 4);
    if (rank == 1 && choices.one_in(8)) x[first + i] *= choices.between(2, 40);
    pooled.push_back(choices.between(1, choices.one_in(3) ? x[first + i] + 4 : 8));
  }
  trial.set({"channels_last", channels_last});
  if (has_window) draw_window(choices, rank, trial);
  if (trial.attributes.find("output_size")) trial.set({"output_size", pooled});
  if (trial.is("MaxPoolGradFromIndices")) trial.set({"storage_order", choices.one_in(4)});
  if (trial.is("AveragePoolGrad")) {
    trial.set({"count_include_pad", choices.one_in(2)});
    trial.set({"divisor_override", static_cast<int>(choices.one_in(8) ? choices.between(1, 9) : 0)});
  }
  sometimes_spoil(choices, trial, x);

  Shape y = x;
  trial.cost = static_cast<double>(x[0]) * static_cast<double>(x[channels_last ? rank + 1 : 1]);
  for (int i = 0; i < rank; ++i) {
    Axis axis = {x[first + i], pooled[i], 1, 1, 1, 0, 0};
    if (has_window) {
      const SlidingWindow window(trial.attributes, trial.attributes.flag("ceil_mode"));
      if (i < rank_of(window.kernel())) axis = window.axis(i, axis.size);
    }
    y[first + i] = axis.output;
    trial.cost *= static_cast<double>(axis.output) * static_cast<double>(min(axis.kernel, axis.size));
  }
  const int last = static_cast<int>(trial.op->inputs.size()) - 1;
  trial.inputs.shapes.assign(last + 1, y);
  trial.inputs.shapes[last] = x;
  if (trial.op->inputs[last].holds_sizes) trial.set_sizes(last, x);

  if (trial.op->outputs.size() == 2) {
    trial.tolerance = 0;  // a maximum is a copy
  } else {
    trial.terms = {0};
  }
  if (trial.is("MaxPoolGradFromPositions")) trial.fill = fill_positions;
  if (trial.is("MaxPoolGradFromIndices")) trial.fill = fill_indices;
  if (trial.seed % 8 == 0) trial.check_more = check_scratch;
}

[[maybe_unused]] const bool kRegistered = register_drawer(
    {"AveragePoolGrad", "MaxPoolGrad", "MaxPoolWithPositions", "MaxPoolGradFromPositions",
     "MaxPoolGradFromIndices", "AdaptiveAveragePool", "AdaptiveAveragePoolGrad", "AdaptiveMaxPool"},
    draw_pool);

}  // namespace
}  // namespace poolgrad::test
