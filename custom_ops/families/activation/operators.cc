// Activation and ActivationGrad: a function of each element, times a gate if there is one.
#include "core/operator.h"
#include "families/activation/function.h"

namespace poolgrad::activation {

POOLGRAD_DECLARE_BUILDS(forward, Problem)
POOLGRAD_DECLARE_BUILDS(backward, Problem)

namespace {

Plan* general_forward(const Problem& problem, const Tuning& tuning) {
  const Split split(problem.count, 8 * problem.count, tuning);
  return plan_of([=](const Call& call) {
    const float *x = call.input<float>(0), *gate = call.input<float>(1);
    call.parallel(split.tasks, [&](int64_t task) {
      for (int64_t i = split.of(task).begin; i < split.of(task).end; ++i) {
        call.output<float>(0)[i] = value_at(problem.function, x[i]) * (problem.gated ? gate[i] : 1);
      }
    });
    return true;
  });
}

Plan* general_backward(const Problem& problem, const Tuning& tuning) {
  const Split split(problem.count, 12 * problem.count, tuning);
  return plan_of([=](const Call& call) {
    call.parallel(split.tasks, [&](int64_t task) {
      for (int64_t i = split.of(task).begin; i < split.of(task).end; ++i) {
        const double dy = call.input<float>(0)[i], x = call.input<float>(1)[i];
        const double gate = problem.gated ? call.input<float>(2)[i] : 1;
        call.output<float>(0)[i] = gradient_at(problem.function, x, dy * gate);
        if (!problem.gated) continue;
        const double value = value_at(problem.function, x);
        call.output<float>(1)[i] = value == 0 ? 0 : dy * value;
      }
    });
    return true;
  });
}

// The inputs end with X and Gate. The gradient has dY before them.
class Activation {
 public:
  explicit Activation(const Attributes& attributes) : function_(read_function(attributes)) {}

  Problem check(const Inputs& inputs) const {
    const Shape& x = inputs.shapes[inputs.shapes.size() - 2];
    if (is_gradient(inputs)) check_shape("dY", inputs.shapes[0], x);
    return {function_, checked_count("X's shape", x), check_optional("Gate", inputs.shapes.back(), x)};
  }

  // onnxruntime shares a buffer only if it sees the same symbols, so each comes from its partner.
  static Shapes output_shapes(const Inputs& inputs) {
    return is_gradient(inputs) ? Shapes{inputs.shapes[0], inputs.shapes[2]} : Shapes{inputs.shapes[0]};
  }

 private:
  static bool is_gradient(const Inputs& inputs) { return inputs.shapes.size() == 3; }

  Function function_;
};

bool define_activations() {
  const Attributes attributes = {{"activation", "none"}, {"alpha", 1.0F}};
  define<Activation, Problem>(
      {"Activation", {{"X"}, {"Gate"}}, {{"Y"}}, {ElementType::Float32}, attributes, {{0, 0}, {1, 0}}},
      {POOLGRAD_BUILDS(forward), {"general", {general_forward}}});
  return define<Activation, Problem>({"ActivationGrad",
                                      {{"dY"}, {"X"}, {"Gate"}},
                                      {{"dX"}, {"dGate"}},
                                      {ElementType::Float32},
                                      {attributes[0], attributes[1], fallback_hint()},
                                      {{0, 0}, {1, 0}, {2, 1}}},
                                     {POOLGRAD_BUILDS(backward), {"general", {general_backward}}});
}

[[maybe_unused]] const bool kDefined = define_activations();

}  // namespace
}  // namespace poolgrad::activation
