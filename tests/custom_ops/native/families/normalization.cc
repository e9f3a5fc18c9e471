// Trials of the activations and the normalizations.
#include <cmath>

#include "trial.h"

namespace poolgrad::test {
namespace {

// Those that can be judged from their result come first.
constexpr const char* kActivations[] = {"none",       "relu", "relu6",     "leaky_relu", "silu",
                                        "hard_swish", "gelu", "gelu_tanh", "mish"};

void draw_function(Choices& choices, Trial& trial, bool judged_from_result) {
  constexpr float kAlphas[] = {1, 0.25F, 0, 1.75F};
  trial.set({"activation", kActivations[choices.between(0, judged_from_result ? 3 : 8)]});
  trial.set({"alpha", choices.pick(kAlphas)});
}

// Spreads values over the kinks, on a grid so coarse that every kernel's
// arguments are exact and fall on the same side of them.
void coarsen(Tensor& tensor, double reach) {
  for (int64_t i = 0; i < tensor.size(); ++i) tensor.set(i, std::round(tensor.get(i) * reach * 8) / 8);
}

void draw_activation(Choices& choices, Trial& trial) {
  draw_function(choices, trial, false);
  Shape x(choices.between(0, 3));
  for (int64_t& size : x) size = choices.between(1, 24);
  sometimes_spoil(choices, trial, x);
  for (Shape& shape : trial.inputs.shapes) shape = x;
  if (choices.one_in(2)) trial.inputs.shapes.back() = absent();
  trial.term_size = 0.1;
  trial.fill = [](const Trial&, Tensors& inputs, Random&) { coarsen(inputs[inputs.size() - 2], 7); };
}

bool is_forward(const Trial& trial) { return trial.op->inputs.size() == 6; }

void fill_norm(const Trial& trial, Tensors& inputs, Random& random) {
  const bool forward = is_forward(trial);
  for (Tensor& input : inputs) coarsen(input, 2);
  Tensor &x = inputs[forward ? 0 : 1], &inverse = inputs[forward ? 5 : 6];
  for (int64_t i = 0; i < inverse.size(); ++i) inverse.set(i, static_cast<double>(1 + random() % 4) / 2);
  if (!forward) coarsen(inputs[4], 4);
  for (int64_t i = 0; x.type() == ElementType::BFloat16 && i < x.size(); ++i) {
    if (std::isnormal(x.get(i))) x.at<uint16_t>(i) += random() % 2;  // the mark
  }
  // An infinite factor gives inf or NaN according to the order of the sums, so
  // only the data may hold one.
  Tensor& scale = inputs[forward ? 1 : 2];
  draw_values(scale, Values::Spread, random);
  coarsen(scale, 2);
  if (forward) return;
  for (Tensor* tensor : {inputs.data(), &x, &inputs[3], &inputs[5]}) {
    for (int64_t i = 0; i < tensor->size(); ++i) {
      if (std::isinf(tensor->get(i))) tensor->set(i, NAN);
    }
  }
}

void draw_norm(Choices& choices, Trial& trial) {
  constexpr const char* kOver[] = {"batch", "group", "last", "rms"};
  const int64_t over = choices.between(0, 3), groups = over == 1 ? choices.between(1, 6) : 1;
  const bool reads_kept = trial.is("NormalizationFromKept") || trial.is("NormalizationGradFromKept");
  const bool has_y = choices.one_in(3) && !reads_kept;
  trial.set({"over", kOver[over]});
  trial.set({"groups", static_cast<int>(groups)});
  draw_function(choices, trial, has_y);

  const int64_t widest = choices.one_in(3) ? 200 : 12, stretch = choices.one_in(6) ? 24 : 1;
  Shape x = {choices.between(0, 5), choices.between(1, 12), choices.between(1, 12),
             groups * choices.between(1, widest)};
  x[over < 2 ? 1 : 3] *= stretch;
  x.erase(x.begin() + 1, x.begin() + 1 + choices.between(0, 2));
  sometimes_spoil(choices, trial, x);
  checked_count("X", x);

  const Shape channels = {x.back()};
  const Shape rows = {checked_count("X", Shape(x.begin(), x.end() - 1))};
  const Shapes statistics = {channels, {x[0], groups}, rows, rows};
  const auto maybe = [&](const Shape& shape) { return choices.one_in(3) ? absent() : shape; };
  if (is_forward(trial)) {
    const Shape given = reads_kept || choices.one_in(3) ? statistics[over] : absent();
    trial.set({"epsilon", 0.0625F});
    trial.inputs.shapes = {x,    maybe(channels), maybe(channels), maybe(x), reads_kept ? absent() : given,
                           given};
  } else {
    trial.set({"frozen", choices.one_in(4) ? 1 : 0});
    trial.set({"with_sum", choices.one_in(3) ? 1 : 0});
    trial.inputs.shapes = {x,
                           x,
                           maybe(channels),
                           maybe(channels),
                           has_y ? x : absent(),
                           reads_kept ? absent() : statistics[over],
                           statistics[over],
                           maybe(x)};
  }
  trial.term_size = 1;
  trial.fill = fill_norm;
}

[[maybe_unused]] const bool kRegistered =
    register_drawer({"Activation", "ActivationGrad"}, draw_activation) &&
    register_drawer({"Normalization", "NormalizationGrad", "KeepingNormalization", "NormalizationFromKept",
                     "NormalizationGradFromKept"},
                    draw_norm);

}  // namespace
}  // namespace poolgrad::test
