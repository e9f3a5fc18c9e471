// Trials of Elementwise. A chain would magnify rounding, so only the last step may be inexact.
#include "trial.h"

namespace poolgrad::test {
namespace {

struct Word {
  const char* name;
  int operands;
  bool has_number = false;
};

constexpr Word kExact[] = {{"Constant", 0, true},
                           {"Identity", 1},
                           {"Neg", 1},
                           {"Abs", 1},
                           {"Sign", 1},
                           {"Floor", 1},
                           {"Reciprocal", 1},
                           {"Sqrt", 1},
                           {"Add", 2},
                           {"Sub", 2},
                           {"Mul", 2},
                           {"Div", 2},
                           {"Max", 2},
                           {"Min", 2},
                           {"Equal", 2},
                           {"Greater", 2},
                           {"GreaterOrEqual", 2},
                           {"Where", 3},
                           {"Activation:relu6", 1, true},
                           {"ActivationGrad:relu", 2, true}};
constexpr Word kInexact[] = {{"Exp", 1},  {"Log", 1},      {"Sigmoid", 1},
                             {"Tanh", 1}, {"Softplus", 1}, {"Erf", 1}};

void draw_shapes(Choices& choices, Trial& trial, int64_t outputs) {
  Shape whole(choices.between(1, 4));
  for (int64_t& size : whole) size = choices.between(1, 6);
  choices.pick(whole) = choices.between(0, 200);
  Integers axes;
  for (int axis = 0; axis < rank_of(whole); ++axis) {
    if (choices.one_in(3)) axes.push_back(axis);
  }
  trial.set({"axes", axes});
  trial.set({"sums", axes.empty() ? 0 : static_cast<int>(choices.between(1, outputs))});
  for (int64_t input = 0; input < 8; ++input) {
    Shape& shape = trial.inputs.shapes[input] = whole;
    const int64_t repeated = input < outputs ? 0 : choices.between(0, 15);
    for (int axis = 0; axis < rank_of(shape); ++axis)
      shape[axis] = (repeated >> axis & 1) != 0 ? 1 : shape[axis];
  }
}

void draw_program(Choices& choices, Trial& trial) {
  const int64_t length = choices.between(1, 10);
  Integers operands, results(choices.between(1, 4));
  draw_shapes(choices, trial, rank_of(results));
  std::string steps;
  for (int64_t step = 0; step < length; ++step) {
    const Word& word =
        step + 1 == length && choices.one_in(2) ? choices.pick(kInexact) : choices.pick(kExact);
    steps += text(word.name) + " ";
    for (int i = 0; i < word.operands; ++i) operands.push_back(choices.between(0, 7 + step));
    if (word.has_number) operands.push_back(choices.between(0, 255) << 24);
  }
  for (int64_t& result : results) result = 8 + choices.between(0, length - 1);
  if (choices.one_in(32)) choices.pick(steps) = static_cast<char>(choices.between(1, 255));
  trial.set({"steps", steps.c_str()});
  trial.set({"operands", operands});
  trial.set({"results", results});
  sometimes_spoil(choices, trial, choices.pick(trial.inputs.shapes));
  trial.term_size = 10;
}

[[maybe_unused]] const bool kRegistered = register_drawer({"Elementwise"}, draw_program);

}  // namespace
}  // namespace poolgrad::test
