#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>

#include "core/runner.h"
#include "trial.h"

namespace poolgrad::test {
namespace {

// Backwards, a task which spills into the next one's output is not covered up
// by it.
class SerialExecutor : public Executor {
 public:
  explicit SerialExecutor(bool backwards) : backwards_(backwards) {}

  void parallel_for(size_t count, void (*task)(void*, size_t), void* state) const override {
    for (size_t i = 0; i < count; ++i) task(state, backwards_ ? count - 1 - i : i);
  }

 private:
  bool backwards_;
};

Tensors blank_outputs(const Trial& trial, int fill) {
  const Shapes shapes = trial.op->instantiate(trial.attributes).output_shapes(trial.inputs);
  Tensors outputs;
  for (size_t i = 0; i < shapes.size(); ++i) {
    outputs.emplace_back(trial.op->output(i).type.value_or(trial.inputs.type), shapes[i], trial.misaligned,
                         fill);
  }
  return outputs;
}

bool all_empty(const Tensors& tensors) {
  return std::all_of(tensors.begin(), tensors.end(), [](const Tensor& tensor) { return tensor.size() == 0; });
}

bool run(const Plan& plan, const Tensors& inputs, const Tensors& outputs, bool backwards) {
  std::vector<void*> pointers;
  for (const Tensor& input : inputs) pointers.push_back(input.data());
  for (const Tensor& output : outputs) pointers.push_back(output.data());
  return plan.run({pointers.data(), pointers.data() + inputs.size(), SerialExecutor(backwards)});
}

// Small sizes take small tensors down the paths that are meant for large ones.
Tuning tuning_of(uint64_t seed, int64_t cores) {
  constexpr int64_t kTaskBytes[] = {1, 1 << 8, 1 << 12, 1 << 30};
  return {int64_t{16} << seed % 11, int64_t{512} << seed % 10, seed / 11 % 3 == 0 ? 0 : 1 << 30,
          kTaskBytes[seed / 3 % 4], cores};
}

class Comparison {
 public:
  explicit Comparison(const Trial& trial) : trial_(trial) {
    Random random(trial.seed + 1);
    for (size_t i = 0; i < trial.inputs.shapes.size(); ++i) {
      const Port& port = trial.op->input(i);
      Tensor& input = inputs_.emplace_back(port.type.value_or(trial.inputs.type), trial.inputs.shapes[i],
                                           trial.misaligned);
      if (input.is_real()) draw_values(input, trial.values, random);
      if (port.holds_sizes) std::copy_n(trial.inputs.sizes[i].begin(), input.size(), &input.at<int64_t>(0));
    }
    if (trial.fill) trial.fill(trial, inputs_, random);
    try {
      expected_ = run_general(trial, inputs_);
    } catch (const Error& error) {
      if (!trial.stray) disagree(trial, text("the general kernel refused valid data: ") + error.what());
      return;
    }
    if (!trial.terms.empty()) bounds_ = run_general(trial, magnitudes());
  }

  // Whether the kernel took the data. `twin` is its plan for more cores.
  bool check(const Plan& plan, const Plan& twin, const std::string& name) const {
    const Tensors forwards = blank_outputs(trial_, 0xff), backwards = blank_outputs(trial_, 0x7b);
    try {
      if (!run(plan, inputs_, forwards, false)) return false;
    } catch (const Error& error) {
      if (!expected_.empty()) disagree(trial_, name + " refused valid data: " + error.what());
      return false;
    }
    if (expected_.empty()) disagree(trial_, name + " took data that the general kernel refuses");
    if (!run(twin, inputs_, backwards, true))
      disagree(trial_, name + " takes the data in one order of tasks only");
    for (size_t i = 0; i < forwards.size(); ++i) {
      const std::string what = name + ", " + trial_.op->output(i).name;
      check_values(what, forwards[i], i);
      if (!forwards[i].has_bits_of(backwards[i]))
        disagree(trial_, what + ": the order or number of tasks changes the bits");
    }
    if (!trial_.op->in_place.empty()) check_in_place(plan, name, forwards);
    return true;
  }

 private:
  void check_in_place(const Plan& plan, const std::string& name, const Tensors& apart) const {
    const Tensors outputs = blank_outputs(trial_, 0xff);
    std::vector<void*> pointers;
    for (const Tensor& input : inputs_) pointers.push_back(input.data());
    for (const Tensor& output : outputs) pointers.push_back(output.data());
    std::vector<bool> taken(outputs.size());
    for (const InPlace pair : trial_.op->in_place) {
      const Tensor &input = inputs_[pair.input], &output = outputs[pair.output];
      // Where an output has two partners, the seed says which is tried.
      if (input.shape() != output.shape() || (taken[pair.output] && trial_.seed % 3 != 0)) continue;
      for (size_t i = 0; i < inputs_.size(); ++i) {
        if (pointers[i] == output.data()) pointers[i] = inputs_[i].data();
      }
      std::copy_n(&input.at<char>(0), input.size() * element_size(input.type()), &output.at<char>(0));
      pointers[pair.input] = output.data();
      taken[pair.output] = true;
    }
    bool same = plan.run({pointers.data(), pointers.data() + inputs_.size(), SerialExecutor(false)});
    for (size_t i = 0; i < outputs.size(); ++i) same = same && outputs[i].has_bits_of(apart[i]);
    if (!same) disagree(trial_, name + " gives other bits in place");
  }

  Tensors magnitudes() const {
    Tensors copies;
    for (const Tensor& input : inputs_) {
      const auto index = static_cast<int>(copies.size());
      Tensor& copy = copies.emplace_back(input.type(), input.shape());
      std::copy_n(&input.at<char>(0), input.size() * element_size(input.type()), &copy.at<char>(0));
      if (std::count(trial_.terms.begin(), trial_.terms.end(), index) == 0) continue;
      for (int64_t i = 0; i < copy.size(); ++i) copy.set(i, std::abs(copy.get(i)));
    }
    return copies;
  }

  void check_values(const std::string& what, const Tensor& actual, size_t output) const {
    const std::vector<double> expected = expected_[output].values();
    const ElementType type = actual.type();
    const double tolerance =
        !actual.is_real() ? 0 : trial_.tolerance * (trial_.inputs.type == ElementType::Float64 ? 1e-8 : 1);
    const double last_bit = type == ElementType::Float16    ? 0x1p-10
                            : type == ElementType::BFloat16 ? 0x1p-7
                                                            : 0;
    const double subnormal = type == ElementType::Float16 ? 0x1p-24 : 0;
    double largest = trial_.term_size;
    for (const double value : expected)
      largest = std::isfinite(value) ? std::max(largest, std::abs(value)) : largest;
    for (int64_t i = 0; i < actual.size(); ++i) {
      const double got = actual.get(i), wanted = expected[i];
      if (got == wanted || (std::isnan(got) && std::isnan(wanted))) continue;
      if (trial_.spreads_non_finite && !std::isfinite(got)) continue;
      const double bound = bounds_.empty() ? largest : bounds_[output].get(i);
      const double slack = tolerance * bound + last_bit * std::abs(wanted) + subnormal;
      if (tolerance == 0 || !std::isfinite(got) || !std::isfinite(wanted) || std::abs(got - wanted) > slack) {
        disagree(trial_,
                 what + ": element " + text(i) + " is " + decimal(got) + ", expected " + decimal(wanted));
      }
    }
  }

  const Trial& trial_;
  Tensors inputs_;
  Tensors expected_, bounds_;  // none if the data is refused
};

// The elements of the largest tensor. Throws Error if the trial is invalid.
int64_t largest_tensor(const Trial& trial) {
  int64_t largest = 0;
  for (const Shape& shape : trial.inputs.shapes) largest = max(largest, checked_count("an input", shape));
  const Instance instance = trial.op->instantiate(trial.attributes);
  instance.check(trial.inputs);
  for (const Shape& shape : instance.output_shapes(trial.inputs))
    largest = max(largest, checked_count("an output", shape));
  return largest;
}

}  // namespace

void disagree(const Trial& trial, const std::string& how) {
  std::fprintf(stderr, "%s\n  %s\n", describe(trial).c_str(), how.c_str());
  std::abort();
}

Tensors run_general(const Trial& trial, const Tensors& inputs) {
  Tensors outputs = blank_outputs(trial, 0x55);
  if (all_empty(outputs)) return outputs;
  const Instance instance = trial.op->instantiate(trial.attributes);
  const std::unique_ptr<Plan> plan(
      instance.plan(trial.inputs, trial.op->kernels.size() - 1, kBaseline, kTuning));
  if (!plan || !run(*plan, inputs, outputs, true)) disagree(trial, "the general kernel declined");
  return outputs;
}

std::vector<size_t> run_trial(const Trial& trial, int64_t most_elements) {
  try {
    if (largest_tensor(trial) > most_elements || trial.cost > 32.0 * static_cast<double>(most_elements))
      return {};
  } catch (const Error&) {
    return {};
  }
  if (all_empty(blank_outputs(trial, 0))) return {};
  const Comparison comparison(trial);
  const Instance instance = trial.op->instantiate(trial.attributes);
  std::vector<size_t> takers;
  const size_t general = trial.op->kernels.size() - 1;
  for (size_t kernel = 0; kernel <= general; ++kernel) {
    if (kernel == general && trial.seed % 4 != 0)
      break;  // it is slow, and differs from itself only by its tasks
    for (int isa = 0; isa <= chosen_isa(); ++isa) {
      const std::unique_ptr<Plan> plan(instance.plan(trial.inputs, kernel, isa, tuning_of(trial.seed, 1)));
      const std::unique_ptr<Plan> twin(instance.plan(trial.inputs, kernel, isa, tuning_of(trial.seed, 5)));
      const std::string name = trial.op->kernels[kernel] + (" on instruction set " + text(isa));
      if (plan && comparison.check(*plan, *twin, name)) takers.push_back(kernel);
    }
  }
  if (trial.check_more) trial.check_more(trial);
  return takers;
}

}  // namespace poolgrad::test
