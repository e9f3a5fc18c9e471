// Elementwise runs a small program on broadcast tensors, a tile at a time, so that only its inputs and
// results pass through memory.
#pragma once

#include "families/activation/problem.h"

namespace poolgrad::elementwise {

constexpr int kInputs = 8, kOutputs = 4, kMostSteps = 64, kMostOperands = 3, kMostAxes = 8;

// Most are ONNX's operators of that name. Truth is 1, and falsehood 0.
// clang-format off
enum class Operation {
  Constant,
  Identity, Neg, Abs, Sign, Floor, Reciprocal, Sqrt, Exp, Log, Sigmoid, Tanh, Softplus, Erf, Activation,
  Add, Sub, Mul, Div, Max, Min, Equal, Greater, GreaterOrEqual, ActivationGrad,
  Where
};
// clang-format on

// A program's values are numbered: first the inputs, and then each step's result.
struct Step {
  Operation operation;
  int operands[kMostOperands];    // those that it lacks repeat the first
  activation::Function function;  // `alpha` is also a Constant's number
};

struct Program {
  Step steps[kMostSteps];
  int results[kOutputs];
  int length, outputs;
  int sums;  // the last so many results are summed
};

// Neighbouring axes of the tensors are merged into one loop wherever all tensors treat them alike.
struct Loop {
  int64_t size;
  unsigned inputs;  // a bit for each that runs along it, and is not repeated
  bool is_summed;
};

struct Problem {
  Program program;
  Loop loops[kMostAxes + 2];  // at least two
  int depth;
  unsigned inputs;  // a bit for each that the program reads
};

// What differs between the instruction sets. A tile has `rows` of `columns`, without gaps.
struct Routines {
  // `result` may be one of the `operands`.
  void (*apply)(const Step& step, const float* const* operands, float* result, int64_t count);
  // Fills row r with from[r * step]. It may write a cache line too far.
  void (*spread)(const float* from, int64_t step, int64_t rows, int64_t columns, float* to);
  // These add to a sum for each column, and for each row.
  void (*add_down)(const float* terms, int64_t rows, int64_t columns, double* sums);
  void (*add_across)(const float* terms, int64_t rows, int64_t columns, double* sums);
};

Plan* plan_tiles(const Problem& problem, const Routines& routines, const Tuning& tuning);

}  // namespace poolgrad::elementwise
