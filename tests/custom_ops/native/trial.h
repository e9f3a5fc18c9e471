// A trial runs one operator on each of its kernels and instruction sets, and compares them with the general
// kernel. The kernel test draws its trials from a seed, and the fuzzer from its input.
#pragma once

#include <random>

#include "tensor.h"

namespace poolgrad::test {

// Turns bytes into decisions, one byte each, so that a fuzzer's small mutation is a small change of trial.
class Choices {
 public:
  Choices(const uint8_t* bytes, size_t size) : next_(bytes), end_(bytes + size) {}

  int64_t between(int64_t low, int64_t high) {
    return low + (next_ == end_ ? 0 : *next_++) % (high - low + 1);
  }
  bool one_in(int64_t odds) { return between(1, odds) == odds; }

  template <class Options>
  auto& pick(Options& options) {
    return options[between(0, static_cast<int64_t>(std::size(options)) - 1)];
  }

 private:
  const uint8_t* next_;
  const uint8_t* const end_;
};

enum class Values { Spread, Ties, NonFinite };
using Random = std::minstd_rand;

// Not necessarily valid: the attributes and shapes may be anything.
struct Trial {
  Trial(const Operator& op, ElementType type);

  bool is(const std::string& name) const { return name == op->name; }
  void set(const Attribute& attribute);
  void set_sizes(int input, const Shape& sizes);  // for an input that holds sizes

  const Operator* op;
  Attributes attributes;
  Inputs inputs;
  Values values = Values::Spread;
  bool stray = false;  // `fill` may put in a value that the operator refuses
  bool misaligned = false;
  uint64_t seed = 0;

  // Overwrites the inputs for which values from -1 to 1, or integers of 0, will not do.
  std::function<void(const Trial&, Tensors&, Random&)> fill;
  std::function<void(const Trial&)> check_more;
  double cost = 0;  // steps of the general kernel, if far more than the tensors' elements

  // A float32 result may be off by this much of its bound. That is the result for the magnitudes of the
  // inputs in `terms`, as suits a sum of their products; or, if there are none, the largest result.
  double tolerance = 1e-5;
  std::vector<int> terms;
  double term_size = 0;  // stands in for the largest result where all of a few results may cancel

  // An inf or NaN must reach its results, but as either, and may spoil others too.
  bool spreads_non_finite = false;
};

// Sets a trial's attributes and shapes, and may throw Error. An operator without a drawer gets inputs of one
// shape, mixed with scalars, rows and empty tensors.
using Drawer = void (*)(Choices&, Trial&);
bool register_drawer(std::initializer_list<const char*> ops, Drawer drawer);

// Now and then puts extreme values among the attributes, or in `shape`.
void sometimes_spoil(Choices& choices, Trial& trial, Shape& shape);

const Operator& operator_named(const std::string& name);
std::optional<Trial> draw_trial(Choices& choices);  // none if the drawer threw
std::string describe(const Trial& trial);
void draw_values(Tensor& tensor, Values values, Random& random);

// The general kernel's outputs. Throws Error as a run would.
Tensors run_general(const Trial& trial, const Tensors& inputs);

[[noreturn]] void disagree(const Trial& trial, const std::string& how);

// Returns each kernel that took the trial, once for each instruction set: none if it is invalid or too large.
std::vector<size_t> run_trial(const Trial& trial, int64_t most_elements);

}  // namespace poolgrad::test
