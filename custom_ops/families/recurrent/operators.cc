// Recurrence and RecurrenceGrad: their signatures, checks and shapes.
#include "core/operator.h"
#include "families/recurrent/problem.h"

namespace poolgrad::recurrent {

POOLGRAD_DECLARE_BUILDS(panels, Problem)

namespace {

Curve read_curve(const Attributes& attributes, const std::string& role, float clip) {
  const int kind =
      attributes.choice(role.c_str(), {"Sigmoid", "Tanh", "Relu", "Affine", "LeakyRelu", "ThresholdedRelu",
                                       "ScaledTanh", "HardSigmoid", "Elu", "Softsign", "Softplus"});
  return {static_cast<Kind>(kind), attributes.real((role + "_alpha").c_str()),
          attributes.real((role + "_beta").c_str()), clip};
}

class Recurrence {
 public:
  Recurrence(const Attributes& attributes, bool is_gradient) {
    const float clip = attributes.real("clip");
    if (clip < 0) fail("clip is ", decimal(clip), ", expected at least 0");
    fixed_.cell = static_cast<Cell>(attributes.choice("cell", {"rnn", "gru", "lstm"}));
    fixed_.gates = fixed_.cell == Cell::Rnn ? 1 : fixed_.cell == Cell::Gru ? 3 : 4;
    fixed_.f = read_curve(attributes, "f", clip);
    fixed_.g = read_curve(attributes, "g", clip);
    fixed_.h = read_curve(attributes, "h", 0);
    fixed_.is_gradient = is_gradient;
    fixed_.reverse = attributes.flag("reverse");
    fixed_.input_forget = attributes.flag("input_forget");
  }

  Problem check(const Inputs& inputs) const {
    const bool is_gradient = fixed_.is_gradient;
    const auto shape = [&](int forward, int backward) {
      return inputs.shapes[is_gradient ? backward : forward];
    };
    const char* const x_name = is_gradient ? "Sums" : "X";
    const auto [x, r] = ranked(inputs);
    checked_count(text(x_name) + "'s shape", x);
    checked_count("R's shape", r);
    Problem problem = fixed_;
    problem.time = x[0];
    problem.batch = x[1];
    problem.hidden = r[1];
    const Shape state = {x[1], r[1]}, steps = {x[0], x[1], r[1]};
    check_shape("R", r, {problem.gates * r[1], r[1]});
    check_shape(x_name, x, {x[0], x[1], r[0]});
    problem.has_v =
        check_optional("V", shape(In::kV, GradIn::kV), fixed_.cell == Cell::Rnn ? absent() : Shape{3 * r[1]});
    problem.has_lengths = check_optional("lengths", shape(In::kLengths, GradIn::kLengths), {x[1]});
    problem.has_h = check_optional(is_gradient ? "d_last_h" : "first_h", shape(In::kH, GradIn::kH), state);
    problem.has_c =
        check_optional(is_gradient ? "d_last_c" : "first_c", shape(In::kC, GradIn::kC), if_lstm(state));
    if (!is_gradient) return problem;
    problem.has_dy = check_optional("dY", inputs.shapes[GradIn::kDy], steps);
    check_shape("Previous", inputs.shapes[GradIn::kPrevious], steps);
    check_shape("Kept", inputs.shapes[GradIn::kKept], if_gated(steps));
    return problem;
  }

  Shapes output_shapes(const Inputs& inputs) const {
    const auto [x, r] = ranked(inputs);
    const Shape state = {x[1], r[1]}, steps = {x[0], x[1], r[1]};
    if (!fixed_.is_gradient) return {steps, state, if_lstm(state), x, steps, if_gated(steps)};
    const Shape& v = inputs.shapes[GradIn::kV];
    if (v.size() != 1) fail("V has rank ", rank_of(v), ", expected 1");
    return {x, v == absent() ? v : Shape{x[0], x[1], v[0]}, state, if_lstm(state)};
  }

 private:
  // The shapes of X, or of the sums, and of R.
  std::pair<Shape, Shape> ranked(const Inputs& inputs) const {
    const Shape& x = inputs.shapes[fixed_.is_gradient ? GradIn::kSums : In::kX];
    const Shape& r = inputs.shapes[fixed_.is_gradient ? GradIn::kR : In::kR];
    if (x.size() != 3)
      fail(fixed_.is_gradient ? "Sums" : "X", " has rank ", rank_of(x),
           ", expected 3: time, batch and gates");
    if (r.size() != 2) fail("R has rank ", rank_of(r), ", expected 2");
    return {x, r};
  }

  Shape if_lstm(const Shape& shape) const { return fixed_.cell == Cell::Lstm ? shape : absent(); }
  Shape if_gated(const Shape& shape) const { return fixed_.cell == Cell::Rnn ? absent() : shape; }

  Problem fixed_{};  // what the attributes decide
};

bool define_recurrence() {
  const Attributes attributes = {{"cell", "rnn"},   {"reverse", 0},    {"clip", 0.0F},   {"input_forget", 0},
                                 {"f", "Sigmoid"},  {"f_alpha", 0.0F}, {"f_beta", 0.0F}, {"g", "Tanh"},
                                 {"g_alpha", 0.0F}, {"g_beta", 0.0F},  {"h", "Tanh"},    {"h_alpha", 0.0F},
                                 {"h_beta", 0.0F}};
  const std::vector<Kernel<Problem>> kernels = {POOLGRAD_BUILDS(panels), {"general", {general}}};
  const Port r{"R"}, v{"V"}, lengths{"lengths", ElementType::Int64}, sums{"Sums"}, previous{"Previous"},
      kept{"Kept"};
  define<Recurrence>({"Recurrence",
                      {{"X"}, r, v, lengths, {"first_h"}, {"first_c"}},
                      {{"Y"}, {"last_h"}, {"last_c"}, sums, previous, kept},
                      {ElementType::Float32},
                      attributes,
                      {{In::kX, Out::kSums}}},
                     kernels, false);
  return define<Recurrence>({"RecurrenceGrad",
                             {{"dY"}, {"d_last_h"}, {"d_last_c"}, r, v, lengths, sums, previous, kept},
                             {{"dX"}, {"dV_terms"}, {"d_first_h"}, {"d_first_c"}},
                             {ElementType::Float32},
                             attributes,
                             {{GradIn::kSums, GradOut::kDx}}},
                            kernels, true);
}

[[maybe_unused]] const bool kDefined = define_recurrence();

}  // namespace
}  // namespace poolgrad::recurrent
