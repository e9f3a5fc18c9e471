// FusedAttention, BiasedAttention and their gradients: their signatures, checks and shapes.
//
// BiasedAttention has a Mask, and a Bias that may be trained. What FusedAttention calls Bias is its mask.
#include <cfloat>

#include "families/attention/problem.h"
#include "families/dropout/settings.h"

namespace poolgrad::attention {

POOLGRAD_DECLARE_BUILDS(blocks, Problem)
POOLGRAD_DECLARE_BUILDS(blocks_backward, Problem)

namespace {

// The gradient has dY before the inputs that both share, and Y and Statistics after them.
class Attention {
 public:
  Attention(const Attributes& attributes, bool is_gradient, bool is_biased)
      : first_(is_gradient ? 1 : 0),
        time_(attributes.flag("time_first") ? 1 : 2),
        head_(3 - time_),
        is_biased_(is_biased) {
    const auto reach = [&](const char* name) {
      const int64_t size = attributes.integer(name, -1);
      return size < 0 ? kMaxElements : min(size, kMaxElements);
    };
    fixed_.behind = reach("left_window_size");
    fixed_.ahead = min(reach("right_window_size"), attributes.flag("causal") ? 0 : kMaxElements);
    fixed_.scale = attributes.real("scale");
    fixed_.softcap = attributes.real("softcap");
    if (fixed_.softcap != 0 && fixed_.softcap < FLT_MIN)
      fail("softcap is negative or denormal, expected a positive number, or 0 for none");
    fixed_.overwrites = attributes.flag("overwrites");
    fixed_.overwrites_bias = is_biased && attributes.flag("overwrites_bias");
    if (fixed_.overwrites && fixed_.overwrites_bias)
      fail("overwrites and overwrites_bias are both 1, expected at most one");
    fixed_.plain_softmax = attributes.flag("plain_softmax");
    fixed_.trains_bias = is_gradient && is_biased && !attributes.flag("frozen_bias");
    fixed_.ratio = dropout::read_ratio(attributes);
    fixed_.first = first_;
    fixed_.results = is_biased ? 7 : 6;
    fixed_.is_mixed = attributes.choice("precision", {"float32", "mixed"}) == 1;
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
    const Shape scores = {problem.batch, problem.heads, problem.queries, problem.keys};
    checked_count("the scores' shape", scores);
    problem.mask = checked_term(is_biased_ ? "Mask" : "Bias", inputs.shapes[first_ + 3], scores);
    if (is_biased_) problem.bias = checked_term("Bias", inputs.shapes[first_ + 5], scores);
    problem.overwrites &= problem.mask.count > 0;
    problem.overwrites_bias &= problem.mask.count > 0 && problem.bias.count > 0;
    problem.trains_bias &= problem.bias.count > 0;
    dropout::check_key(inputs.shapes[first_ + 4], problem.ratio);

    const Shapes results = forward_shapes(q, v);
    problem.y = checked_steps("Y", results[0]);
    if (first_ == 0) return problem;
    check_shape("dY", inputs.shapes[0], results[0]);
    check_shape("Y", inputs.shapes[problem.results], results[0]);
    check_shape("Statistics", inputs.shapes[problem.results + 1], results[1]);
    return problem;
  }

  Shapes output_shapes(const Inputs& inputs) const {
    if (first_ == 1) {
      Shapes shapes = {inputs.shapes[1], inputs.shapes[2], inputs.shapes[3]};
      if (is_biased_) shapes.push_back(fixed_.trains_bias ? inputs.shapes[6] : absent());
      return shapes;
    }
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

  static Term checked_term(const char* name, const Shape& shape, const Shape& scores) {
    if (shape == absent()) return {};
    int64_t steps[4] = {}, count = 1;
    for (int axis = 3; axis >= 0; --axis) {
      if (shape.size() != 4 || (shape[axis] != 1 && shape[axis] != scores[axis])) {
        fail(name, " has shape ", shape, ", expected 4 axes that broadcast to ", scores,
             ", or [0] if absent");
      }
      steps[axis] = shape[axis] == 1 ? 0 : count;
      count *= shape[axis];
    }
    return {{steps[0], steps[1], steps[2]}, steps[3], count};
  }

  int first_;        // Q's place among the inputs
  int time_, head_;  // axes
  bool is_biased_;
  Problem fixed_{};  // what the attributes decide
};

bool define_attention(const char* name, const char* gradient_name, bool is_biased) {
  Attributes attributes = {
      {"scale", 1.0F},      {"causal", 0},           {"ratio", 0.0F},          {"time_first", 0},
      {"overwrites", 0},    {"softcap", 0.0F},       {"left_window_size", -1}, {"right_window_size", -1},
      {"plain_softmax", 0}, {"precision", "float32"}};
  const std::vector<Port> results = {{"Y"}, {"Statistics"}};
  std::vector<Port> inputs = {
      {"Q"}, {"K"}, {"V"}, {is_biased ? "Mask" : "Bias"}, {"key", ElementType::Int64}};
  if (is_biased) {
    inputs.push_back({"Bias"});
    attributes.emplace_back("overwrites_bias", 0);
  }
  define<Attention, Problem>({name, inputs, results, {ElementType::Float32}, attributes, {{0, 0}}},
                             {POOLGRAD_BUILDS(blocks), {"general", {general_forward}}}, false, is_biased);

  inputs.insert(inputs.begin(), {"dY"});
  inputs.insert(inputs.end(), results.begin(), results.end());
  std::vector<Port> gradients = {{"dQ"}, {"dK"}, {"dV"}};
  if (is_biased) {
    gradients.push_back({"dBias"});
    attributes.emplace_back("frozen_bias", 0);
  }
  return define<Attention, Problem>(
      {gradient_name, inputs, gradients, {ElementType::Float32}, attributes, {{1, 0}, {2, 1}, {3, 2}}},
      {POOLGRAD_BUILDS(blocks_backward), {"general", {general_backward}}}, true, is_biased);
}

[[maybe_unused]] const bool kDefined = define_attention("FusedAttention", "FusedAttentionGrad", false) &&
                                       define_attention("BiasedAttention", "BiasedAttentionGrad", true);

}  // namespace
}  // namespace poolgrad::attention
