// AdamWUpdate and SgdUpdate take one step for one weight. AdamWUpdates and SgdUpdates hold those ports once
// for each of many weights, after `is_taken`, without which they change nothing, and a `factor` on the
// gradients. L2Norm gives the norm of all its inputs together.
// AdamWTableUpdate and SgdTableUpdate update one matrix, of whose gradient they get only some `rows`.
#include <cmath>

#include "core/operator.h"
#include "families/updates/sharing.h"

namespace poolgrad::updates {

POOLGRAD_DECLARE_BUILDS(adamw, Problem)
POOLGRAD_DECLARE_BUILDS(sgd, Problem)
POOLGRAD_DECLARE_BUILDS(l2_norm, Problem)

namespace {

float gradient(const Weight& weight, int64_t i) {
  return (weight.inputs[1] ? weight.inputs[1][i] : 0) * weight.factor;
}

void adamw_step(const Weight& weight, Range items) {
  const AdamW rule(weight);
  for (int64_t i = items.begin; i < items.end; ++i) {
    const float w = weight.inputs[0][i], g = gradient(weight, i);
    const float mean = weight.inputs[2][i] * (1 - rule.mean_rate) + g * rule.mean_rate;
    const float square = weight.inputs[3][i] * (1 - rule.square_rate) + g * rule.square_rate * g;
    weight.outputs[0][i] = w * rule.retained - mean / (std::sqrt(square) + rule.eps) * rule.step_size;
    weight.outputs[1][i] = mean;
    weight.outputs[2][i] = square;
  }
}

void sgd_step(const Weight& weight, Range items) {
  const Sgd rule(weight);
  for (int64_t i = items.begin; i < items.end; ++i) {
    const float w = weight.inputs[0][i];
    float g = gradient(weight, i) + rule.weight_decay * w;
    if (weight.has_moments) weight.outputs[1][i] = g = rule.momentum * weight.inputs[2][i] + g;
    weight.outputs[0][i] = w - rule.learning_rate * g;
  }
}

template <Step kStep>
Plan* general_update(const Problem& problem, const Tuning& tuning) {
  return plan_update(problem, tuning, kStep);
}

Plan* general_norm(const Problem& problem, const Tuning& tuning) {
  return plan_norm(problem, tuning, [](const float* x, Range items) {
    double sum = 0;
    for (int64_t i = items.begin; i < items.end; ++i) sum += double{x[i]} * x[i];
    return sum;
  });
}

// A weight's inputs are W, dW, its moments and scalars. Its outputs are the next W and moments.
class Update {
 public:
  Update(const Attributes& /*attributes*/, const Signature& signature, int leading)
      : signature_(signature),
        layout_{{},
                leading,
                static_cast<int>(signature.inputs.size()) - leading,
                static_cast<int>(signature.outputs.size())} {}

  Problem check(const Inputs& inputs) const {
    Problem problem = layout_;
    for (int i = 0; i < min(layout_.leading, 2); ++i)
      check_shape(signature_.inputs[i].name, inputs.shapes[i], {});
    for (size_t first = layout_.leading; first < inputs.shapes.size(); first += layout_.inputs) {
      const Shape& w = inputs.shapes[first];
      Problem::Tensor tensor{checked_count("W's shape", w), true};
      for (int i = 1; i < layout_.inputs; ++i) {
        const char* name = signature_.input(first + i).name;
        if (name == text("Velocity")) {
          tensor.has_moments = check_optional(name, inputs.shapes[first + i], w);
        } else if (i == 1 && layout_.leading == 3) {
          const Shape& rows = inputs.shapes[2];
          if (w.size() != 2) fail("W has shape ", w, ", expected a matrix");
          if (rows.size() != 1) fail("rows has shape ", rows, ", expected a vector");
          check_shape(name, inputs.shapes[first + i], {rows[0], w[1]});
          checked_count("dW's shape", inputs.shapes[first + i]);
          problem.rows = rows[0];
          problem.width = w[1];
        } else {
          check_shape(name, inputs.shapes[first + i], i <= layout_.outputs ? w : Shape{});
        }
      }
      problem.tensors.push_back(tensor);
    }
    return problem;
  }

  Shapes output_shapes(const Inputs& inputs) const {
    Shapes shapes;
    for (size_t first = layout_.leading; first < inputs.shapes.size(); first += layout_.inputs) {
      for (int i = 0; i < layout_.outputs; ++i) shapes.push_back(inputs.shapes[first + (i == 0 ? 0 : i + 1)]);
    }
    return shapes;
  }

 private:
  Signature signature_;
  Problem layout_;
};

struct L2Norm {
  explicit L2Norm(const Attributes& /*attributes*/) {}

  static Problem check(const Inputs& inputs) {
    Problem problem;
    for (const Shape& x : inputs.shapes) problem.tensors.push_back({checked_count("X's shape", x), false});
    return problem;
  }
  static Shapes output_shapes(const Inputs& /*inputs*/) { return {Shape{1}}; }
};

void define_update(const Signature& one, const char* plural, const char* for_table,
                   const std::vector<Kernel<Problem>>& kernels) {
  define<Update, Problem>(one, kernels, one, 0);
  Signature many{plural, {{"is_taken", ElementType::Bool}, {"factor"}}, one.outputs, one.types, {}};
  many.inputs.insert(many.inputs.end(), one.inputs.begin(), one.inputs.end());
  many.repeats = {one.inputs.size(), one.outputs.size()};
  define<Update, Problem>(many, kernels, many, 2);
  Signature table{for_table, many.inputs, one.outputs, one.types, {}};
  table.inputs.insert(table.inputs.begin() + 2, {"rows", ElementType::Int64});
  define<Update, Problem>(table, kernels, table, 3);
}

bool define_updates() {
  const std::vector<ElementType> types = {ElementType::Float32};
  const std::vector<Port> adamw_inputs = {{"W"},        {"dW"},        {"Mean"},
                                          {"Square"},   {"mean_rate"}, {"square_rate"},
                                          {"retained"}, {"step_size"}, {"eps"}};
  const std::vector<Port> adamw_outputs = {{"next_W"}, {"next_Mean"}, {"next_Square"}};
  define_update({"AdamWUpdate", adamw_inputs, adamw_outputs, types, {}, {{0, 0}, {2, 1}, {3, 2}}},
                "AdamWUpdates", "AdamWTableUpdate",
                {POOLGRAD_BUILDS(adamw), {"general", {general_update<adamw_step>}}});

  const std::vector<Port> sgd_inputs = {{"W"},        {"dW"},          {"Velocity"}, {"learning_rate"},
                                        {"momentum"}, {"weight_decay"}};
  define_update({"SgdUpdate", sgd_inputs, {{"next_W"}, {"next_Velocity"}}, types, {}, {{0, 0}, {2, 1}}},
                "SgdUpdates", "SgdTableUpdate",
                {POOLGRAD_BUILDS(sgd), {"general", {general_update<sgd_step>}}});

  return define<L2Norm, Problem>({"L2Norm", {{"X"}}, {{"Y"}}, types, {}, {}, {1, 0}},
                                 {POOLGRAD_BUILDS(l2_norm), {"general", {general_norm}}});
}

[[maybe_unused]] const bool kDefined = define_updates();

}  // namespace
}  // namespace poolgrad::updates
