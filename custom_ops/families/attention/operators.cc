// FusedAttention and FusedAttentionGrad: their signatures, checks and shapes.
#include "families/attention/problem.h"
#include "families/dropout/settings.h"

namespace poolgrad::attention {

POOLGRAD_DECLARE_BUILDS(blocks, Problem)
POOLGRAD_DECLARE_BUILDS(blocks_backward, Problem)

namespace {

// The gradient has dY before the inputs that both share, and Y and Statistics after them.
class Attention {
 public:
  Attention(const Attributes& attributes, bool is_gradient)
      : first_(is_gradient ? 1 : 0), time_(attributes.flag("time_first") ? 1 : 2), head_(3 - time_) {
    fixed_.scale = attributes.real("scale");
    fixed_.causal = attributes.flag("causal");
    fixed_.overwrites = attributes.flag("overwrites");
    fixed_.ratio = dropout::read_ratio(attributes);
  }

  Problem check(const Inputs& inputs) const {
    const Shape &q = inputs.shapes[first_], &k = inputs.shapes[first_ + 1], &v = inputs.shapes[first_ + 2];
    Problem problem = fixed_;
    problem.q = checked_steps("Q", q);
    problem.k = checked_steps("K", k);
    problem.v = checked_steps("V", v);
    problem.batch = q[0];
    problem.heads = q[head_];
    problem.groups = k[head_];
    problem.queries = q[time_];
    problem.keys = k[time_];
    problem.key_width = q[3];
    problem.value_width = v[3];
    check_shape("K", k, {q[0], k[1], k[2], q[3]});
    check_shape("V", v, {k[0], k[1], k[2], v[3]});
    if (problem.groups == 0 || problem.heads % problem.groups != 0) {
      fail("K has ", problem.groups, " heads, expected a divisor of Q's ", problem.heads);
    }
    check_bias(inputs.shapes[first_ + 3], problem);
    dropout::check_key(inputs.shapes[first_ + 4], problem.ratio);

    const Shapes results = forward_shapes(q, v);
    problem.y = checked_steps("Y", results[0]);
    if (first_ == 0) return problem;
    check_shape("dY", inputs.shapes[0], results[0]);
    check_shape("Y", inputs.shapes[6], results[0]);
    check_shape("Statistics", inputs.shapes[7], results[1]);
    return problem;
  }

  Shapes output_shapes(const Inputs& inputs) const {
    if (first_ == 1) return {inputs.shapes[1], inputs.shapes[2], inputs.shapes[3]};
    check_rank("Q", inputs.shapes[0]);
    check_rank("V", inputs.shapes[2]);
    return forward_shapes(inputs.shapes[0], inputs.shapes[2]);
  }

 private:
  Shapes forward_shapes(const Shape& q, const Shape& v) const {
    return {{q[0], q[1], q[2], v[3]}, {q[0], q[head_], q[time_], 2}};
  }

  void check_rank(const char* name, const Shape& shape) const {
    if (shape.size() == 4) return;
    fail(name, " has rank ", rank_of(shape), ", expected 4: batch, ",
         time_ == 1 ? "time, heads" : "heads, time", " and width");
  }

  Steps checked_steps(const char* name, const Shape& shape) const {
    check_rank(name, shape);
    checked_count(text(name) + "'s shape", shape);
    if (shape[3] == 0) fail(name, " has shape ", shape, ", expected a width of at least 1");
    const int64_t steps[] = {shape[1] * shape[2] * shape[3], shape[2] * shape[3], shape[3]};
    return {steps[0], steps[head_], steps[time_]};
  }

  static void check_bias(const Shape& bias, Problem& problem) {
    const Shape scores = {problem.batch, problem.heads, problem.queries, problem.keys};
    checked_count("the scores' shape", scores);
    problem.has_bias = bias != absent();
    problem.overwrites &= problem.has_bias;
    if (!problem.has_bias) return;
    int64_t steps[4] = {}, step = 1;
    for (int axis = 3; axis >= 0; --axis) {
      if (bias.size() != 4 || (bias[axis] != 1 && bias[axis] != scores[axis])) {
        fail("Bias has shape ", bias, ", expected 4 axes that broadcast to ", scores, ", or [0] if absent");
      }
      steps[axis] = bias[axis] == 1 ? 0 : step;
      step *= bias[axis];
    }
    problem.bias = {steps[0], steps[1], steps[2]};
    problem.bias_key_step = steps[3];
  }

  int first_;        // Q's place among the inputs
  int time_, head_;  // axes
  Problem fixed_{};  // what the attributes decide
};

bool define_attention() {
  const Attributes attributes = {
      {"scale", 1.0F}, {"causal", 0}, {"ratio", 0.0F}, {"time_first", 0}, {"overwrites", 0}};
  const Port q{"Q"}, k{"K"}, v{"V"}, bias{"Bias"}, key{"key", ElementType::Int64}, y{"Y"},
      statistics{"Statistics"};
  define<Attention, Problem>(
      {"FusedAttention", {q, k, v, bias, key}, {y, statistics}, {ElementType::Float32}, attributes, {{0, 0}}},
      {POOLGRAD_BUILDS(blocks), {"general", {general_forward}}}, false);
  return define<Attention, Problem>({"FusedAttentionGrad",
                                     {{"dY"}, q, k, v, bias, key, y, statistics},
                                     {{"dQ"}, {"dK"}, {"dV"}},
                                     {ElementType::Float32},
                                     attributes,
                                     {{1, 0}, {2, 1}, {3, 2}}},
                                    {POOLGRAD_BUILDS(blocks_backward), {"general", {general_backward}}},
                                    true);
}

[[maybe_unused]] const bool kDefined = define_attention();

}  // namespace
}  // namespace poolgrad::attention
