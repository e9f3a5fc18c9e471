// Tests the kernels without onnxruntime, for sanitizers and other CPUs: kernel_test [trials [seed]]
// With POOLGRAD_PRINT_TRIALS set, each trial is printed before it runs.
#include <cstdio>
#include <cstdlib>
#include <random>

#include "kernels/half.h"
#include "kernels/runner.h"
#include "trial.h"

namespace poolgrad::test {
namespace {

constexpr int kOps = static_cast<int>(Op::AdaptiveMaxPool) + 1;

void expect(bool holds, const char* what) {
  if (holds) return;
  std::fprintf(stderr, "failed: %s\n", what);
  std::exit(1);
}

class SerialExecutor : public Executor {
 public:
  void parallel_for(size_t count, void (*task)(void*, size_t), void* state) const override {
    for (size_t i = 0; i < count; ++i) task(state, i);
  }
};

// The trials trust the general kernels, so on a new platform those need answers of their own.
void test_known_answers(std::optional<fast::Isa> isa) {
  using Floats = std::vector<float>;
  Attributes window;
  window.kernel_shape = {2, 2};
  window.strides = {1, 2};
  window.ceil_mode = 1;
  const Shape x_shape{4, {1, 1, 3, 3}};
  const Shape y_shape{4, {1, 1, 2, 2}};
  const Floats x{1, 9, 3, 4, 9, 8, 7, 2, 5};
  const Floats dy{4, 2, 8, 6};
  Floats y(4);
  Floats dx(9);
  std::vector<uint8_t> positions(4);
  const auto run = [&](Op op, const Tensors& tensors) {
    const auto dy_shape = is_gradient(op) ? std::optional(y_shape) : std::nullopt;
    Runner(isa).run(Geometry(op, window).problem(ElementType::Float32, x_shape, dy_shape), tensors,
                    SerialExecutor());
  };

  run(Op::AveragePoolGrad, {nullptr, dy.data(), nullptr, nullptr, nullptr, dx.data(), nullptr, nullptr});
  expect(dx == Floats{1, 1, 1, 3, 3, 4, 2, 2, 3}, "average gradient");
  run(Op::MaxPoolWithPositions,
      {x.data(), nullptr, nullptr, nullptr, y.data(), nullptr, positions.data(), nullptr});
  expect(y == Floats{9, 8, 9, 8} && positions == std::vector<uint8_t>{1, 2, 1, 0}, "max and positions");
  run(Op::MaxPoolGradFromPositions,
      {nullptr, dy.data(), positions.data(), nullptr, nullptr, dx.data(), nullptr, nullptr});
  expect(dx == Floats{0, 4, 0, 0, 8, 8, 0, 0, 0}, "max gradient");
}

template <class T>
void test_conversions(uint16_t one, uint16_t infinity) {
  expect(widen(T{one}) == 1, "one widens to one");
  for (uint16_t bits = 0; bits + 1 < infinity; ++bits) {
    const float low = widen(T{bits});
    const float high = widen(T{static_cast<uint16_t>(bits + 1)});
    expect(narrow<T>(low).bits == bits && narrow<T>(-low).bits == (bits | 0x8000),
           "a half value round-trips");
    expect(narrow<T>(low + (high - low) / 2).bits == bits + bits % 2, "a tie rounds to even");
  }
}

void test_trials(long count, unsigned long seed) {
  const bool verbose = std::getenv("POOLGRAD_PRINT_TRIALS") != nullptr;
  std::mt19937 random(seed);
  long refused = 0;
  long ran[kOps] = {};
  long compared[kOps] = {};
  for (long i = 0; i < count; ++i) {
    uint8_t bytes[96];
    for (uint8_t& byte : bytes) byte = static_cast<uint8_t>(random());
    Choices choices(bytes, sizeof bytes);
    const Trial trial = draw_trial(choices);
    if (verbose) std::fprintf(stderr, "%s\n", describe(trial).c_str());
    const Outcome outcome = run_trial(trial, i % 50 == 0 ? 1'000'000 : 30'000);
    refused += outcome.refused;
    ran[static_cast<int>(trial.op)] += outcome.ran;
    compared[static_cast<int>(trial.op)] += outcome.compared;
  }
  std::printf("%ld trials, %ld refused by the geometry's checks\n", count, refused);
  for (int op = 0; op < kOps; ++op) {
    std::printf("  %-26s %6ld run, %6ld tuned runs compared\n", op_name(static_cast<Op>(op)), ran[op],
                compared[op]);
  }
  for (int op = 0; op < kOps; ++op) expect(compared[op] > 0, "the trials reach a tuned kernel of every op");
}

}  // namespace
}  // namespace poolgrad::test

int main(int argc, char** argv) {
  using namespace poolgrad;
  using namespace poolgrad::test;
  test_conversions<Float16>(0x3c00, 0x7c00);
  test_conversions<BFloat16>(0x3f80, 0x7f80);
  test_known_answers(std::nullopt);
  test_known_answers(fast::chosen_isa());
  std::printf("instruction sets: %d\n", static_cast<int>(fast::chosen_isa()) + 1);
  test_trials(argc > 1 ? std::atol(argv[1]) : 20'000, argc > 2 ? std::strtoul(argv[2], nullptr, 10) : 0);
}
