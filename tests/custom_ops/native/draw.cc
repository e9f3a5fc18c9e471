#include <limits>

#include "kernels/error.h"
#include "trial.h"

namespace poolgrad::test {
namespace {

constexpr int64_t kExtremes[] = {0,
                                 -1,
                                 255,
                                 256,
                                 65536,
                                 kMaxAttribute,
                                 kMaxAttribute + 1,
                                 int64_t{1} << 32,
                                 kMaxElements,
                                 std::numeric_limits<int64_t>::max(),
                                 std::numeric_limits<int64_t>::min()};

// Kernel, stride and pad.
constexpr int64_t kCommonWindows[][3] = {{2, 2, 0}, {3, 2, 1}, {3, 1, 1}, {3, 2, 0}, {3, 1, 0},
                                         {3, 3, 0}, {4, 4, 0}, {5, 1, 2}, {2, 1, 0}, {7, 1, 3}};

constexpr const char* kAutoPads[] = {"VALID", "SAME_UPPER", "SAME_LOWER"};

template <class T, size_t N>
const T& pick(Choices& choices, const T (&options)[N]) {
  return options[choices.between(0, N - 1)];
}

void draw_window(Choices& choices, size_t rank, Attributes& a) {
  if (choices.one_in(2)) {
    const auto& window = pick(choices, kCommonWindows);
    a.kernel_shape.assign(rank, window[0]);
    a.strides.assign(rank, window[1]);
    a.pads.assign(2 * rank, window[2]);
  } else {
    const bool dilated = choices.one_in(4);
    for (size_t i = 0; i < rank; ++i) {
      a.kernel_shape.push_back(choices.between(1, choices.one_in(6) ? 40 : 5));
      a.strides.push_back(choices.one_in(6) ? a.kernel_shape[i] : choices.between(1, 4));
      a.dilations.push_back(dilated ? choices.between(1, 3) : 1);
    }
    for (size_t i = 0; i < 2 * rank; ++i) {
      a.pads.push_back(choices.between(0, a.kernel_shape[i % rank] + (choices.one_in(8) ? 3 : -1)));
    }
  }
  if (rank > 1 && a.kernel_shape.back() == 2 && choices.one_in(3)) {  // as in nets that read lines of text
    a.kernel_shape.back() = choices.between(1, 2);
    a.strides.back() = 1;
  }
  a.ceil_mode = choices.one_in(3);
  if (choices.one_in(6)) {
    a.auto_pad = pick(choices, kAutoPads);
    a.pads.clear();
  }
}

// Puts an extreme value in one place, or makes one list too long.
void spoil(Choices& choices, Trial& trial) {
  Attributes& a = trial.attributes;
  std::vector<int64_t>* const lists[] = {&a.kernel_shape, &a.strides, &a.pads, &a.dilations, &a.output_size};
  const int64_t extreme = pick(choices, kExtremes);
  if (choices.one_in(3)) {
    Shape& shape = choices.one_in(3) ? trial.dy : trial.x;
    shape.dims[choices.between(0, shape.rank - 1)] = extreme;
    return;
  }
  std::vector<int64_t>& list = *pick(choices, lists);
  if (list.empty() || choices.one_in(16)) {
    list.push_back(extreme);
  } else {
    list[choices.between(0, static_cast<int64_t>(list.size()) - 1)] = extreme;
  }
}

}  // namespace

Trial draw_trial(Choices& choices) {
  Trial trial;
  Attributes& a = trial.attributes;
  trial.op = static_cast<Op>(choices.between(0, static_cast<int>(Op::AdaptiveMaxPool)));
  trial.type = static_cast<ElementType>(choices.between(0, static_cast<int>(ElementType::BFloat16)));
  trial.values = static_cast<Values>(choices.between(0, static_cast<int>(Values::NonFinite)));
  trial.seed = choices.between(0, 255);
  trial.stray = choices.one_in(4);
  trial.misaligned = choices.one_in(4);
  a.channels_last = choices.one_in(3);

  const int rank = static_cast<int>(choices.between(1, kMaxAxes));
  const int first_spatial = a.channels_last ? 1 : 2;
  trial.x.rank = rank + 2;
  trial.x.dims[0] = choices.between(1, 3);
  trial.x.dims[a.channels_last ? rank + 1 : 1] =
      choices.between(1, a.channels_last || choices.one_in(4) ? 70 : 5);
  trial.dy = trial.x;
  for (int i = 0; i < rank; ++i) {
    const bool is_long = choices.one_in(i == rank - 1 && !a.channels_last ? 2 : 8);
    int64_t size = choices.between(1, is_long ? 140 : 24 / rank + 4);
    if (rank == 1 && choices.one_in(8)) size *= choices.between(2, 40);
    trial.x.dims[first_spatial + i] = size;
    trial.dy.dims[first_spatial + i] = choices.between(1, choices.one_in(3) ? size + 4 : 8);
  }

  if (has_window(trial.op)) {
    draw_window(choices, static_cast<size_t>(rank), a);
  } else if (!is_gradient(trial.op)) {
    a.output_size.assign(trial.dy.dims + first_spatial, trial.dy.dims + first_spatial + rank);
  }
  if (trial.op == Op::AveragePoolGrad) {
    a.count_include_pad = choices.one_in(2);
    a.divisor_override = choices.one_in(8) ? choices.between(1, 9) : 0;
  }
  if (trial.op == Op::MaxPoolGradFromIndices) a.storage_order = choices.one_in(4);
  if (choices.one_in(8)) {
    for (int64_t left = choices.between(1, 4); left > 0; --left) spoil(choices, trial);
  }
  return trial;
}

std::string describe(const Trial& trial) {
  constexpr const char* kTypes[] = {"float32", "float64", "float16", "bfloat16"};
  constexpr const char* kValues[] = {"spread", "ties", "non-finite"};
  const Attributes& a = trial.attributes;
  std::string line =
      text(op_name(trial.op)) + " " + kTypes[static_cast<int>(trial.type)] + " x=" + text(trial.x);
  if (has_window(trial.op)) {
    line += " kernel_shape=" + text(a.kernel_shape) + " strides=" + text(a.strides) +
            " pads=" + text(a.pads) + " dilations=" + text(a.dilations) + " auto_pad=" + a.auto_pad +
            " ceil_mode=" + text(a.ceil_mode) + " count_include_pad=" + text(a.count_include_pad) +
            " divisor_override=" + text(a.divisor_override);
  } else {
    line += is_gradient(trial.op) ? " dy=" + text(trial.dy) : " output_size=" + text(a.output_size);
  }
  return line + " storage_order=" + text(a.storage_order) + " channels_last=" + text(a.channels_last) +
         " values=" + kValues[static_cast<int>(trial.values)] + (trial.stray ? " stray" : "") +
         (trial.misaligned ? " misaligned" : "") + " seed=" + text(static_cast<int64_t>(trial.seed));
}

}  // namespace poolgrad::test
