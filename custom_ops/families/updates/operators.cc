// AdamWUpdate and SgdUpdate, which take one step for one weight, and L2Norm for a gradient's norm.
#include <cmath>

#include "core/operator.h"
#include "families/updates/problem.h"

namespace poolgrad::updates {

POOLGRAD_DECLARE_BUILDS(adamw, Problem)
POOLGRAD_DECLARE_BUILDS(sgd, Problem)
POOLGRAD_DECLARE_BUILDS(l2_norm, Problem)

namespace {

void adamw_step(const Problem& /*problem*/, const Call& call, Range range) {
  const AdamW rule(call);
  for (int64_t i = range.begin; i < range.end; ++i) {
    const float w = call.input<float>(0)[i], g = call.input<float>(1)[i];
    const float mean = call.input<float>(2)[i] * (1 - rule.mean_rate) + g * rule.mean_rate;
    const float square = call.input<float>(3)[i] * (1 - rule.square_rate) + g * rule.square_rate * g;
    call.output<float>(0)[i] = w * rule.retained - mean / (std::sqrt(square) + rule.eps) * rule.step_size;
    call.output<float>(1)[i] = mean;
    call.output<float>(2)[i] = square;
  }
}

void sgd_step(const Problem& problem, const Call& call, Range range) {
  const Sgd rule(call);
  for (int64_t i = range.begin; i < range.end; ++i) {
    const float w = call.input<float>(0)[i];
    float g = call.input<float>(1)[i] + rule.weight_decay * w;
    if (problem.has_velocity) call.output<float>(1)[i] = g = rule.momentum * call.input<float>(2)[i] + g;
    call.output<float>(0)[i] = w - rule.learning_rate * g;
  }
}

template <void (*Step)(const Problem&, const Call&, Range)>
Plan* general_update(const Problem& problem, const Tuning& tuning) {
  const Split split(problem.count, 16 * problem.count, tuning);
  return plan_of([=](const Call& call) {
    call.parallel(split.tasks, [&](int64_t task) { Step(problem, call, split.of(task)); });
    return true;
  });
}

Plan* general_norm(const Problem& problem, const Tuning& /*tuning*/) {
  return plan_of([=](const Call& call) {
    const float* x = call.input<float>(0);
    double sum = 0;
    for (int64_t i = 0; i < problem.count; ++i) sum += double{x[i]} * x[i];
    *call.output<float>(0) = static_cast<float>(std::sqrt(sum));
    return true;
  });
}

// The inputs are W, dW, `moments` more tensors, and scalars.
class Update {
 public:
  Update(const Attributes& /*attributes*/, const std::vector<Port>& ports, size_t moments)
      : ports_(ports), moments_(moments) {}

  Problem check(const Inputs& inputs) const {
    const Shape& w = inputs.shapes[0];
    Problem problem{checked_count("W's shape", w), false};
    for (size_t i = 1; i < ports_.size(); ++i) {
      if (ports_[i].name == text("Velocity")) {
        problem.has_velocity = check_optional(ports_[i].name, inputs.shapes[i], w);
      } else {
        check_shape(ports_[i].name, inputs.shapes[i], i < 2 + moments_ ? w : Shape{});
      }
    }
    return problem;
  }

  Shapes output_shapes(const Inputs& inputs) const {
    Shapes shapes = {inputs.shapes[0]};
    for (size_t i = 0; i < moments_; ++i) shapes.push_back(inputs.shapes[2 + i]);
    return shapes;
  }

 private:
  std::vector<Port> ports_;
  size_t moments_;
};

struct L2Norm {
  explicit L2Norm(const Attributes& /*attributes*/) {}

  static Problem check(const Inputs& inputs) { return {checked_count("X's shape", inputs.shapes[0]), false}; }
  static Shapes output_shapes(const Inputs& /*inputs*/) { return {Shape{1}}; }
};

bool define_updates() {
  const std::vector<ElementType> types = {ElementType::Float32};
  const std::vector<Port> adamw_inputs = {{"W"},        {"dW"},        {"Mean"},
                                          {"Square"},   {"mean_rate"}, {"square_rate"},
                                          {"retained"}, {"step_size"}, {"eps"}};
  const std::vector<Port> adamw_outputs = {{"next_W"}, {"next_Mean"}, {"next_Square"}};
  define<Update, Problem>({"AdamWUpdate", adamw_inputs, adamw_outputs, types, {}, {{0, 0}, {2, 1}, {3, 2}}},
                          {POOLGRAD_BUILDS(adamw), {"general", {general_update<adamw_step>}}}, adamw_inputs,
                          2U);

  const std::vector<Port> sgd_inputs = {{"W"},        {"dW"},          {"Velocity"}, {"learning_rate"},
                                        {"momentum"}, {"weight_decay"}};
  define<Update, Problem>(
      {"SgdUpdate", sgd_inputs, {{"next_W"}, {"next_Velocity"}}, types, {}, {{0, 0}, {2, 1}}},
      {POOLGRAD_BUILDS(sgd), {"general", {general_update<sgd_step>}}}, sgd_inputs, 1U);

  return define<L2Norm, Problem>({"L2Norm", {{"X"}}, {{"Y"}}, types, {}},
                                       {POOLGRAD_BUILDS(l2_norm), {"general", {general_norm}}});
}

[[maybe_unused]] const bool kDefined = define_updates();

}  // namespace
}  // namespace poolgrad::updates
