// Tests the kernels without onnxruntime, for sanitizers and other CPUs: kernel_test [trials [seed [prefix]]]
// `prefix` keeps the trials of the operators whose names begin with it. With POOLGRAD_PRINT_TRIALS set, each
// trial is printed before it runs.
#include <cstdio>
#include <cstdlib>
#include <map>

#include "core/half.h"
#include "core/runner.h"
#include "trial.h"

namespace poolgrad::test {
namespace {

void expect(bool holds, const std::string& what) {
  if (holds) return;
  std::fprintf(stderr, "failed: %s\n", what.c_str());
  std::exit(1);
}

// The trials trust the general kernels, so on a new platform those need answers of their own.
void test_known_answers() {
  using Numbers = std::vector<double>;
  const Shape x_shape{1, 1, 3, 3}, y_shape{1, 1, 2, 2};
  const std::map<std::string, Numbers> given = {
      {"X", {1, 9, 3, 4, 9, 8, 7, 2, 5}}, {"dY", {4, 2, 8, 6}}, {"Positions", {1, 2, 1, 0}}};
  const auto run = [&](const char* name) {
    Trial trial(operator_named(name), ElementType::Float32);
    trial.set({"kernel_shape", Integers{2, 2}});
    trial.set({"strides", Integers{1, 2}});
    trial.set({"ceil_mode", 1});
    Tensors inputs;
    for (const Port& port : trial.op->inputs) {
      const auto index = static_cast<int>(inputs.size());
      trial.inputs.shapes[index] = port.name == text("X") ? x_shape : y_shape;
      if (port.holds_sizes) trial.set_sizes(index, x_shape);
      inputs.emplace_back(port.type.value_or(ElementType::Float32), trial.inputs.shapes[index],
                          port.holds_sizes ? Numbers(x_shape.begin(), x_shape.end()) : given.at(port.name));
    }
    return run_general(trial, inputs);
  };
  expect(run("AveragePoolGrad")[0].values() == Numbers{1, 1, 1, 3, 3, 4, 2, 2, 3}, "average gradient");
  expect(run("MaxPoolWithPositions")[0].values() == Numbers{9, 8, 9, 8}, "maxima");
  expect(run("MaxPoolWithPositions")[1].values() == given.at("Positions"), "positions");
  expect(run("MaxPoolGradFromPositions")[0].values() == Numbers{0, 4, 0, 0, 8, 8, 0, 0, 0}, "max gradient");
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

void test_trials(long count, unsigned long seed, const std::string& prefix) {
  const bool verbose = std::getenv("POOLGRAD_PRINT_TRIALS") != nullptr;
  const auto is_wanted = [&](const Operator& op) { return text(op.name).rfind(prefix, 0) == 0; };
  std::mt19937 random(seed);
  std::map<const Operator*, std::map<size_t, long>> runs;
  for (long i = 0; i < count; ++i) {
    uint8_t bytes[96];
    for (uint8_t& byte : bytes) byte = static_cast<uint8_t>(random());
    Choices choices(bytes, sizeof bytes);
    const std::optional<Trial> trial = draw_trial(choices);
    if (!trial || !is_wanted(*trial->op)) continue;
    if (verbose) std::fprintf(stderr, "%s\n", describe(*trial).c_str());
    for (const size_t kernel : run_trial(*trial, i % 50 == 0 ? 1'000'000 : 30'000)) ++runs[trial->op][kernel];
  }
  std::printf("%ld trials; runs compared, by kernel:\n", count);
  for (const Operator& op : operators()) {
    for (size_t kernel = 0; kernel < op.kernels.size() && is_wanted(op); ++kernel) {
      std::printf("  %-26s %-20s %6ld\n", op.name, op.kernels[kernel], runs[&op][kernel]);
      expect(runs[&op][kernel] > 0,
             text("no trial reaches that kernel: ") + op.name + " needs a drawer that does");
    }
  }
}

}  // namespace
}  // namespace poolgrad::test

int main(int argc, char** argv) {
  using namespace poolgrad;
  using namespace poolgrad::test;
  test_conversions<Float16>(0x3c00, 0x7c00);
  test_conversions<BFloat16>(0x3f80, 0x7f80);
  test_known_answers();
  std::printf("instruction sets: %d\n", chosen_isa() + 1);
  test_trials(argc > 1 ? std::stol(argv[1]) : 20'000, argc > 2 ? std::strtoul(argv[2], nullptr, 10) : 0,
              argc > 3 ? argv[3] : "");
}
