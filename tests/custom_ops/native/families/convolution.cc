#include <cmath>
#include <cstdlib>

#include "core/window.h"
#include "trial.h"

namespace poolgrad::test {
namespace {

constexpr const char* kAutoPads[] = {"VALID", "SAME_UPPER", "SAME_LOWER"};
constexpr int64_t kWinogradTaps[] = {1, 3, 5, 7};
constexpr int64_t kGroupWidths[] = {1, 1, 4, 8};

#ifdef _WIN32
void setenv(const char* name, const char* value, int) { _putenv_s(name, value); }
#endif

// Winograd is chosen only where it pays: at stride 1, with enough channels and cells.
enum Kind { kAny, kWinograd, kNarrowGroups };

void draw_window(Choices& choices, int rank, Kind kind, Trial& trial) {
  Integers kernel, strides, dilations, pads;
  const bool dilated = choices.one_in(kind == kWinograd ? 8 : 4);
  for (int i = 0; i < rank; ++i) {
    const bool is_common = kind == kWinograd && (rank == 3 || choices.one_in(2));
    kernel.push_back(is_common           ? 3
                     : kind == kWinograd ? choices.pick(kWinogradTaps)
                                         : choices.between(1, rank == 1 ? 12 : 4));
    strides.push_back(kind == kWinograd ? 1 : choices.between(1, choices.one_in(4) ? 5 : 2));
    dilations.push_back(dilated ? choices.between(1, 3) : 1);
  }
  for (int i = 0; i < 2 * rank; ++i) {
    const int64_t taps = kernel[i % rank];
    pads.push_back(choices.one_in(kind == kWinograd ? 6 : 2) ? choices.between(0, taps + 1) : taps / 2);
  }
  trial.set({"kernel_shape", kernel});
  trial.set({"strides", strides});
  trial.set({"dilations", dilations});
  trial.set(choices.one_in(6) ? Attribute("auto_pad", choices.pick(kAutoPads)) : Attribute("pads", pads));
}

struct Channels {
  int64_t groups, in, out;
};

Channels draw_channels(Choices& choices, int rank, Kind kind) {
  if (kind == kNarrowGroups) {
    const int64_t width = choices.pick(kGroupWidths);
    return {choices.between(1, 150 / width), width, choices.one_in(8) ? 2 * width : width};
  }
  const int64_t groups = choices.one_in(4) ? choices.between(2, 3) : 1;
  const int64_t least = kind != kWinograd ? 0 : rank == 1 ? 32 : 14;
  const int64_t most = least + (rank == 3 || groups > 1 ? 18 : kind == kWinograd ? 40 : 80);
  return {groups, choices.between(least, choices.one_in(4) ? least + 4 : most), choices.between(least, most)};
}

Shape draw_addend(Choices& choices, const Shape& result) {
  const Shapes options = {{0}, {result.back()}, result};
  return choices.pick(options);
}

// Each of the `terms` of a sum is at most 1, and off by about 1e-4. Now and then the operands are so small
// and so large that their squares leave float32's range.
void sometimes_mix(Choices& choices, Trial& trial, double terms) {
  if (!choices.one_in(2)) return;
  setenv("ONNX_POOLGRAD_INT16", choices.one_in(8) ? "auto" : "always", 1);
  trial.set({"precision", "mixed"});
  trial.tolerance = 5e-4;
  trial.terms = {};
  trial.term_size = std::sqrt(terms);
  trial.spreads_non_finite = trial.values == Values::NonFinite;
  if (!choices.one_in(4)) return;
  trial.fill = [exponent = static_cast<int>(choices.between(30, 110))](const Trial&, Tensors& inputs,
                                                                       Random&) {
    for (int i = 0; i < 2; ++i) {
      for (int64_t j = 0; j < inputs[i].size(); ++j)
        inputs[i].set(j, std::ldexp(inputs[i].get(j), i == 0 ? -exponent : exponent));
    }
  };
}

double count_of(const Shape& shape, int first, int end) {
  double count = 1;
  for (int i = first; i < end; ++i) count *= static_cast<double>(shape[i]);
  return count;
}

void draw_convolution(Choices& choices, Trial& trial) {
  // Winograd spreads an inf or NaN, which the other kernels must not.
  setenv("ONNX_POOLGRAD_WINOGRAD", trial.values == Values::NonFinite ? "0" : "1", 1);
  const auto kind = static_cast<Kind>(choices.between(kAny, kNarrowGroups));
  const int rank = static_cast<int>(choices.between(1, kMaxAxes));
  const auto [groups, in, out] = draw_channels(choices, rank, kind);
  const int64_t longest = rank == 1 ? 90 : rank == 2 ? 13 : 6;
  Shape x = {choices.one_in(32) ? 0 : choices.between(1, 3)};
  for (int i = 0; i < rank; ++i)
    x.push_back(choices.between(kind == kWinograd ? longest / 2 + 1 : 1, longest));
  x.push_back(groups * in);
  draw_window(choices, rank, kind, trial);
  trial.set({"group", static_cast<int>(groups)});
  sometimes_spoil(choices, trial, x);

  const SlidingWindow window(trial.attributes, false);
  Shape y = x, w = {groups * out, in};
  y.back() = groups * out;
  trial.cost = static_cast<double>(x[0]) * static_cast<double>(groups * (in + 8) * out) / 8;
  for (int i = 0; i < min(rank, rank_of(window.kernel())); ++i) {
    const Axis axis = window.axis(i, x[1 + i]);
    y[1 + i] = axis.output;
    w.push_back(axis.kernel);
    trial.cost *= static_cast<double>(max(axis.output, axis.size)) * static_cast<double>(axis.kernel);
  }
  if (trial.is("Convolution")) {
    trial.inputs.shapes = {x, w, draw_addend(choices, y)};
  } else if (trial.is("ConvolutionInputGrad")) {
    trial.inputs.shapes = {y, w, {}, draw_addend(choices, x)};
    trial.set_sizes(2, x);
  } else {
    trial.inputs.shapes = {y, x};
    trial.set({"with_bias", choices.one_in(2)});
  }
  trial.tolerance = 2e-5;
  if (trial.values == Values::NonFinite) trial.terms = {0, 1, static_cast<int>(trial.op->inputs.size()) - 1};
  const double in_filter =
      count_of(w, 2, rank_of(w)) * static_cast<double>(trial.is("Convolution") ? in : out);
  sometimes_mix(choices, trial, trial.is("ConvolutionWeightGrad") ? count_of(y, 0, rank + 1) : in_filter);
}

void draw_product(Choices& choices, Trial& trial) {
  Shape x(choices.between(1, 3));
  for (int64_t& size : x) size = choices.between(choices.one_in(16) ? 0 : 1, x.size() == 2 ? 250 : 12);
  x.back() = choices.between(0, 130);
  const bool transposed = choices.one_in(2);
  trial.set({"transposed", transposed});
  sometimes_spoil(choices, trial, x);
  Shape y = x;
  y.back() = choices.between(0, 130);
  if (trial.is("MatrixProduct")) {
    trial.inputs.shapes = {x, transposed ? Shape{y.back(), x.back()} : Shape{x.back(), y.back()},
                           draw_addend(choices, y)};
  } else {
    trial.inputs.shapes = {y, x};
    trial.set({"with_bias", choices.one_in(2)});
  }
  trial.terms = {0, 1, 2};
  const int last = rank_of(x) - 1;
  sometimes_mix(choices, trial,
                trial.is("MatrixProduct") ? count_of(x, last, last + 1) : count_of(x, 0, last));
}

// Sets the attributes, and returns the shapes of W, scales, zeros and codes.
Shapes draw_levels(Choices& choices, Trial& trial, int zeros_port, int64_t rows, int64_t columns) {
  constexpr int kBits[] = {2, 4, 4, 8}, kBlocks[] = {1, 1, 3, 8, 16, 32, 64, 1 << 20};
  const int bits = trial.op->inputs[1].type == ElementType::Int8 ? 8 : choices.pick(kBits);
  const int height = choices.one_in(2) ? 1 : choices.pick(kBlocks), width = choices.pick(kBlocks);
  trial.set({"bits", bits});
  trial.set({"columns", static_cast<int>(columns)});
  trial.set({"block_rows", height});
  trial.set({"block_columns", width});
  const Shape scales = {ceil_div(rows, height), ceil_div(columns, width)};
  const bool is_packed = trial.op->inputs[zeros_port].type == ElementType::UInt8;
  const Shape zeros = {scales[0], is_packed ? ceil_div(scales[1] * bits, 8) : scales[1]};
  const bool has_zeros = choices.one_in(2), has_codes = bits == 4 && !has_zeros && choices.one_in(2);
  return {{rows, ceil_div(columns * bits, 8) + choices.between(0, 1)},
          scales,
          has_zeros ? zeros : absent(),
          has_codes ? Shape{16} : absent()};
}

// Random bytes, and scales that keep the weights within 1.
void fill_levels(const Trial& trial, Tensors& inputs, int scales, Random& random) {
  for (const int i : {1, scales + 1}) {
    for (int64_t j = 0; !inputs[i].is_real() && j < inputs[i].size(); ++j)
      inputs[i].at<uint8_t>(j) = static_cast<uint8_t>(random());
  }
  const int bits = inputs[scales + 2].size() > 0 ? 0 : static_cast<int>(trial.attributes.integer("bits", 0));
  for (int64_t j = 0; j < inputs[scales].size(); ++j)
    inputs[scales].set(j, std::ldexp(inputs[scales].get(j), -bits));
}

void draw_quantized_product(Choices& choices, Trial& trial) {
  const auto size = [&] { return choices.one_in(3) ? choices.between(1, 150) : 16 * choices.between(1, 9); };
  const int64_t rows = size(), columns = size();
  const bool transposed = choices.one_in(2);
  trial.set({"transposed", transposed});
  const Shapes w = draw_levels(choices, trial, 4, rows, columns);
  Shape x = {choices.between(0, 40), transposed ? columns : rows};
  const Shape y = {x[0], transposed ? rows : columns};
  sometimes_spoil(choices, trial, x);
  trial.inputs.shapes = {x, w[0], draw_addend(choices, y), w[1], w[2], w[3]};
  trial.term_size = std::sqrt(transposed ? columns : rows);
  sometimes_mix(choices, trial, trial.term_size * trial.term_size);
  trial.spreads_non_finite = trial.values == Values::NonFinite;
  trial.fill = [](const Trial& drawn, Tensors& inputs, Random& random) {
    fill_levels(drawn, inputs, 3, random);
  };
}

void draw_head(Choices& choices, Trial& trial) {
  const int64_t rows = choices.between(0, 20), classes = choices.between(1, 70);
  const int64_t width = choices.between(1, 40), rank = choices.between(0, 5);
  const bool flips_w = choices.one_in(2), flips_v = choices.one_in(2);
  trial.set({"transposed", flips_w});
  trial.set({"v_transposed", flips_v});
  trial.set({"only_scores", choices.one_in(4)});
  trial.set({"softcap", choices.one_in(2) ? 0.0F : 2.0F});
  const Shape plain = flips_w ? Shape{classes, width} : Shape{width, classes};
  const bool is_float = trial.op->inputs[1].type == ElementType::Float32;
  const Shapes w =
      is_float ? Shapes{plain, {0}, {0}, {0}} : draw_levels(choices, trial, 3, plain[0], plain[1]);
  Shape x = {rows, width};
  sometimes_spoil(choices, trial, x);
  Shapes& shapes = trial.inputs.shapes = {x, w[0], w[1], w[2], w[3], {0}, {0}, {classes}, {rows}, {rows}};
  if (rank > 0) {
    shapes[5] = {rows, rank};
    shapes[6] = flips_v ? Shape{classes, rank} : Shape{rank, classes};
    if (is_float && choices.one_in(2)) shapes[0] = shapes[1] = absent();
  }
  if (choices.one_in(2)) shapes[7] = absent();
  trial.term_size = 20;
  trial.spreads_non_finite = trial.values == Values::NonFinite;
  trial.fill = [classes](const Trial& drawn, Tensors& inputs, Random& random) {
    fill_levels(drawn, inputs, 2, random);
    draw_values(inputs[9], Values::Ties, random);
    for (int64_t row = 0; row < inputs[8].size(); ++row)
      inputs[8].at<int64_t>(row) = static_cast<int64_t>(random()) % (classes + (drawn.stray ? 1 : 0));
  };
}

[[maybe_unused]] const bool kRegistered =
    register_drawer({"QuantizedProduct"}, draw_quantized_product) &&
    register_drawer({"LinearCrossEntropy"}, draw_head) &&
    register_drawer({"Convolution", "ConvolutionInputGrad", "ConvolutionWeightGrad"}, draw_convolution) &&
    register_drawer({"MatrixProduct", "MatrixProductWeightGrad"}, draw_product);

}  // namespace
}  // namespace poolgrad::test
