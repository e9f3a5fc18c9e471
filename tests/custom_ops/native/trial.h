// A trial runs one op on the tuned kernels and on the general ones, and compares. The kernel test draws its
// trials from a seed, and the fuzzer from its input.
#pragma once

#include <string>

#include "kernels/geometry.h"

namespace poolgrad::test {

// Turns bytes into decisions, one byte each, so that a fuzzer's small mutation is a small change of trial.
class Choices {
 public:
  Choices(const uint8_t* bytes, size_t size) : next_(bytes), end_(bytes + size) {}

  int64_t between(int64_t low, int64_t high) {
    return low + (next_ == end_ ? 0 : *next_++) % (high - low + 1);
  }
  bool one_in(int64_t odds) { return between(1, odds) == odds; }

 private:
  const uint8_t* next_;
  const uint8_t* const end_;
};

enum class Values { Spread, Ties, NonFinite };

// Not necessarily valid: the attributes and shapes may be anything.
struct Trial {
  Op op = Op::AveragePoolGrad;
  ElementType type = ElementType::Float32;
  Attributes attributes;
  Shape x;
  Shape dy;  // used where the attributes do not decide it
  Values values = Values::Spread;
  bool stray = false;       // one index or position is arbitrary
  bool misaligned = false;  // buffers start one element past an allocation
  uint64_t seed = 0;
};

Trial draw_trial(Choices& choices);
std::string describe(const Trial& trial);

struct Outcome {
  bool refused = false;  // by the geometry's checks
  bool ran = false;      // false too if the tensors are too large to try
  int compared = 0;      // tuned kernels that took it
};

// Prints the trial and aborts on any disagreement.
Outcome run_trial(const Trial& trial, int64_t most_elements);

}  // namespace poolgrad::test
