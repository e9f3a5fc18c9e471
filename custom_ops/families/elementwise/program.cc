#include "families/elementwise/program.h"

#include <cstring>

#include "core/error.h"
#include "core/words.h"
#include "families/activation/function.h"

namespace poolgrad::elementwise {
namespace {

// Hands out the numbers of `operands` in turn.
class Operands {
 public:
  explicit Operands(const Integers& numbers) : numbers_(numbers) {}

  int value(int limit) { return static_cast<int>(next(0, limit - 1)); }

  float real() {
    const auto bits = static_cast<uint32_t>(next(0, UINT32_MAX));
    float number;
    std::memcpy(&number, &bits, sizeof number);
    return number;
  }

  void finish() const {
    if (taken_ < numbers_.size()) fail("operands has more numbers than the steps take");
  }

 private:
  int64_t next(int64_t least, int64_t most) {
    if (taken_ == numbers_.size()) fail("operands has fewer numbers than the steps take");
    const int64_t number = numbers_[taken_++];
    if (number < least || number > most) fail("operands holds ", number, ", expected ", least, " to ", most);
    return number;
  }

  const Integers& numbers_;
  size_t taken_ = 0;
};

int operand_count(Operation operation) {
  if (operation == Operation::Constant) return 0;
  return operation < Operation::Add ? 1 : operation < Operation::Where ? 2 : 3;
}

// An activation is spelt with its function, as in "Activation:relu", and takes its alpha after its values.
Step read_step(const std::string& word, Operands& operands, int known_values) {
  const size_t colon = word.find(':');
  const std::string name = word.substr(0, colon), kind = colon == word.npos ? "" : word.substr(colon + 1);
  Step step{};
  step.operation =
      static_cast<Operation>(Attributes{{"a step", name.c_str()}}.choice("a step", {"Constant",
                                                                                    "Identity",
                                                                                    "Neg",
                                                                                    "Abs",
                                                                                    "Sign",
                                                                                    "Floor",
                                                                                    "Reciprocal",
                                                                                    "Sqrt",
                                                                                    "Exp",
                                                                                    "Log",
                                                                                    "Sigmoid",
                                                                                    "Tanh",
                                                                                    "Softplus",
                                                                                    "Erf",
                                                                                    "Activation",
                                                                                    "Add",
                                                                                    "Sub",
                                                                                    "Mul",
                                                                                    "Div",
                                                                                    "Max",
                                                                                    "Min",
                                                                                    "Equal",
                                                                                    "Greater",
                                                                                    "GreaterOrEqual",
                                                                                    "ActivationGrad",
                                                                                    "Where"}));
  for (int i = 0; i < kMostOperands; ++i) {
    const int spare = i == 0 ? known_values : step.operands[0];
    step.operands[i] = i < operand_count(step.operation) ? operands.value(known_values) : spare;
  }
  if (step.operation == Operation::Activation || step.operation == Operation::ActivationGrad) {
    step.function = activation::read_function({{"activation", kind.c_str()}, {"alpha", operands.real()}});
  } else if (colon != word.npos) {
    fail("a step is '", printable(word), "', expected no function after ", name);
  } else if (step.operation == Operation::Constant) {
    step.function.alpha = operands.real();
  }
  return step;
}

}  // namespace

Program read_program(const Attributes& attributes) {
  Program program{};
  Operands operands(std::get<Integers>(attributes.find("operands")->value));
  for (const std::string& word : words_of(std::get<std::string>(attributes.find("steps")->value))) {
    if (program.length == kMostSteps) fail("the program has more than ", kMostSteps, " steps");
    program.steps[program.length] = read_step(word, operands, kInputs + program.length);
    ++program.length;
  }
  operands.finish();

  const auto& results = std::get<Integers>(attributes.find("results")->value);
  if (results.empty() || results.size() > kOutputs)
    fail("results is ", results, ", expected 1 to ", kOutputs, " values");
  for (const int64_t result : results) {
    if (result < kInputs || result >= kInputs + program.length)
      fail("results holds ", result, ", expected the value of a step");
    program.results[program.outputs++] = static_cast<int>(result);
  }
  program.sums = static_cast<int>(attributes.integer("sums", 0, program.outputs));
  if (inputs_read(program) == 0) fail("the program reads no input");
  return program;
}

unsigned inputs_read(const Program& program) {
  unsigned inputs = 0;
  for (int i = 0; i < program.length; ++i) {
    for (const int value : program.steps[i].operands) inputs |= value < kInputs ? 1U << value : 0;
  }
  return inputs;
}

}  // namespace poolgrad::elementwise
