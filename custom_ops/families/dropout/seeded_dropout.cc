// SeededDropout, whose mask comes from a key and so is never stored. It is its own gradient.
#include <cmath>

#include "families/dropout/mask.h"
#include "families/dropout/settings.h"

namespace poolgrad::dropout {

POOLGRAD_DECLARE_BUILDS(hashed, Problem)

// The hash's upper 24 bits, as a fraction, must reach the ratio.
Mask::Mask(float ratio, const int64_t* key)
    : least_kept(static_cast<uint32_t>(std::ceil(ratio * 0x1p24F)) << 7), factor(1 / (1 - ratio)) {
  if (ratio == 0) return;
  for (uint32_t* part : {&a, &b, &c, &d}) {
    if (*key < 0 || *key >= kPrime) fail("key holds ", *key, ", expected values from 0 to 2^31 - 2");
    *part = *key++;
  }
}

uint32_t Mask::growth(int64_t distance) const { return distance % kPrime * a % kPrime; }
uint32_t Mask::linear(int64_t index) const { return (growth(index) + b) % kPrime; }

bool Mask::keeps(int64_t index) const {
  uint64_t hash = linear(index);
  hash = (hash * hash + c) % kPrime;
  return (hash * hash + d) % kPrime >= least_kept;
}

namespace {

Plan* general(const Problem& problem, const Tuning& tuning) {
  const Split split(problem.count, 8 * problem.count, tuning);
  return plan_of([=](const Call& call) {
    const Mask mask(problem.ratio, call.input<int64_t>(1));
    call.parallel(split.tasks, [&](int64_t task) {
      for (int64_t i = split.of(task).begin; i < split.of(task).end; ++i) {
        const float value = mask.keeps(i) ? call.input<float>(0)[i] * mask.factor : 0;
        call.output<float>(0)[i] = problem.has_addend ? value + call.input<float>(2)[i] : value;
      }
    });
    return true;
  });
}

class SeededDropout {
 public:
  explicit SeededDropout(const Attributes& attributes) : ratio_(read_ratio(attributes)) {}

  Problem check(const Inputs& inputs) const {
    const Shape& x = inputs.shapes[0];
    check_key(inputs.shapes[1], ratio_);
    return {checked_count("X's shape", x), ratio_, check_optional("Addend", inputs.shapes[2], x)};
  }

  static Shapes output_shapes(const Inputs& inputs) { return {inputs.shapes[0]}; }

 private:
  float ratio_;
};

[[maybe_unused]] const bool kDefined =
    define<SeededDropout, Problem>({"SeededDropout",
                                    {{"X"}, {"key", ElementType::Int64}, {"Addend"}},
                                    {{"Y"}},
                                    {ElementType::Float32},
                                    {{"ratio", 0.0F}},
                                    {{0, 0}, {2, 0}}},
                                   {POOLGRAD_BUILDS(hashed), {"general", {general}}});

}  // namespace
}  // namespace poolgrad::dropout
