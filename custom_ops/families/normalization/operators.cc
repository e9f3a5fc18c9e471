// Normalization and NormalizationGrad: batch, group, layer and RMS norms, with the sum and the activation
// that follow, and their forms that write or read Kept. Their signatures, checks and shapes.
#include "core/operator.h"
#include "families/activation/function.h"
#include "families/normalization/problem.h"

namespace poolgrad::normalization {

POOLGRAD_DECLARE_BUILDS(rows, Problem)
POOLGRAD_DECLARE_BUILDS(columns, Problem)
POOLGRAD_DECLARE_BUILDS(rows_backward, Problem)
POOLGRAD_DECLARE_BUILDS(columns_backward, Problem)

namespace {

using activation::Kind;

enum class Over { Batch, Group, Last, Rms };

// What both directions share.
class Norm {
 protected:
  Norm(const Attributes& attributes, Kept kept)
      : over_(static_cast<Over>(attributes.choice("over", {"batch", "group", "last", "rms"}))) {
    if (!attributes.flag("channels_last")) fail("channels_last is 0, expected 1: there is no other kernel");
    fixed_.groups = attributes.integer("groups", 1, INT32_MAX);
    fixed_.centred = over_ != Over::Rms;
    fixed_.function = activation::read_function(attributes);
    fixed_.kept = kept;
    fixed_.marks =
        kept != Kept::None && fixed_.function.kind != Kind::None && fixed_.function.kind <= Kind::LeakyRelu;
  }

  void check_rank(const Shape& x) const {
    const int least = over_ == Over::Batch || over_ == Over::Group ? 2 : 1;
    if (rank_of(x) < least) fail("X has rank ", rank_of(x), ", expected at least ", least);
  }

  // scale and bias follow X among the inputs.
  Problem checked_problem(const Inputs& inputs, int x_index) const {
    const Shape& x = inputs.shapes[x_index];
    check_rank(x);
    const int64_t count = checked_count("X's shape", x);
    Problem problem = fixed_;
    problem.channels = x.back();
    if (over_ != Over::Group) problem.groups = over_ == Over::Batch ? max(1, problem.channels) : 1;
    if (problem.channels % problem.groups != 0) {
      fail("groups is ", problem.groups, ", expected a divisor of X's ", problem.channels, " channels");
    }
    const int64_t statistics = checked_count("the statistics' shape", statistics_shape(x));
    problem.images = statistics / problem.groups;
    problem.cells = count == 0 ? 0 : count / problem.images / problem.channels;
    problem.share = 1 / static_cast<double>(max(1, problem.cells * (problem.channels / problem.groups)));
    problem.has_scale = check_optional("scale", inputs.shapes[x_index + 1], {problem.channels});
    problem.has_bias = check_optional("bias", inputs.shapes[x_index + 2], {problem.channels});
    return problem;
  }

  Shape statistics_shape(const Shape& x) const {
    if (over_ == Over::Batch) return {x.back()};
    if (over_ == Over::Group) return {x.front(), fixed_.groups};
    if (x.size() == 2) return {x.front()};
    const Shape leading(x.begin(), x.end() - 1);
    for (const int64_t size : leading) {
      if (size < 0) return {kUnknown};
    }
    return {checked_count("X's shape", leading)};
  }

  // An RMS norm never reads its mean.
  void check_mean(const char* name, const Shape& mean, const Shape& inverse) const {
    if (fixed_.kept == Kept::Read) return check_shape(name, mean, absent());
    if (fixed_.centred || mean != absent()) check_shape(name, mean, inverse);
  }

  Over over_;
  Problem fixed_{};  // what the attributes decide
};

class Normalization : Norm {
 public:
  Normalization(const Attributes& attributes, Kept kept) : Norm(attributes, kept) {
    fixed_.epsilon = attributes.real("epsilon");
    if (fixed_.epsilon < 0) fail("epsilon is ", decimal(fixed_.epsilon), ", expected at least 0");
  }

  Problem check(const Inputs& inputs) const {
    Problem problem = checked_problem(inputs, 0);
    const Shape& x = inputs.shapes[0];
    problem.has_addend = check_optional("Addend", inputs.shapes[3], x);
    problem.frozen = check_optional("given_inverse", inputs.shapes[5], statistics_shape(x));
    if (problem.kept == Kept::Read) check_shape("given_inverse", inputs.shapes[5], statistics_shape(x));
    check_mean("given_mean", inputs.shapes[4], inputs.shapes[5]);
    return problem;
  }

  Shapes output_shapes(const Inputs& inputs) const {
    const Shape &x = inputs.shapes[0], &given = inputs.shapes[5];
    check_rank(x);
    Shape statistics = given == absent() ? statistics_shape(x) : absent();
    // Inference cannot tell whether these are absent.
    if (given.empty() || (given.size() == 1 && given[0] < 0)) statistics.clear();
    Shapes shapes = {x, statistics, statistics, statistics};
    if (fixed_.kept == Kept::Written) shapes.push_back(x);
    return shapes;
  }
};

class NormalizationGrad : Norm {
 public:
  NormalizationGrad(const Attributes& attributes, Kept kept) : Norm(attributes, kept) {
    fixed_.frozen = attributes.flag("frozen");
    fixed_.with_sum = attributes.flag("with_sum");
  }

  Problem check(const Inputs& inputs) const {
    Problem problem = checked_problem(inputs, 1);
    const Shape& x = inputs.shapes[1];
    check_shape("dY", inputs.shapes[0], x);
    if (problem.kept == Kept::Read) check_shape("Y", inputs.shapes[4], absent());
    problem.has_y = check_optional("Y", inputs.shapes[4], x);
    if (problem.has_y && problem.function.kind > Kind::LeakyRelu) {
      fail("Y is present, expected [0]: only relu, relu6 and leaky_relu can be judged from their result");
    }
    check_shape("inverse", inputs.shapes[6], statistics_shape(x));
    check_mean("mean", inputs.shapes[5], inputs.shapes[6]);
    problem.has_addend = check_optional("Addend", inputs.shapes[7], x);
    return problem;
  }

  // onnxruntime shares a buffer only if it sees the same symbols, so each comes from its partner if it can.
  Shapes output_shapes(const Inputs& inputs) const {
    const Shape &dy = inputs.shapes[0], &x = inputs.shapes[1], &y = inputs.shapes[4];
    const Shape& dx = dy.empty() ? x : dy;
    check_rank(dx);
    const Shape channels = {dx.back() < 0 && !x.empty() ? x.back() : dx.back()};
    const Shape& d_sum = y.empty() || y == absent() ? dx : y;
    return {dx, channels, channels, fixed_.with_sum ? d_sum : absent()};
  }
};

Attributes attributes_and(const Attributes& more) {
  Attributes all = {
      {"over", "batch"}, {"groups", 1}, {"activation", "none"}, {"alpha", 1.0F}, {"channels_last", 1}};
  for (const Attribute& attribute : more) all.push_back(attribute);
  return all;
}

bool define_forward() {
  const std::vector<Kernel<Problem>> kernels = {
      POOLGRAD_BUILDS(rows), POOLGRAD_BUILDS(columns), {"general", {general_forward}}};
  const Signature plain = {"Normalization",
                           {{"X"}, {"scale"}, {"bias"}, {"Addend"}, {"given_mean"}, {"given_inverse"}},
                           {{"Y"}, {"mean"}, {"inverse"}, {"variance"}},
                           {ElementType::Float32},
                           attributes_and({{"epsilon", 1e-5F}}),
                           {{0, 0}, {3, 0}}};
  Signature writing = plain, reading = plain;
  writing.name = "KeepingNormalization";
  writing.outputs.push_back({"Kept", ElementType::BFloat16});
  reading.name = "NormalizationFromKept";
  reading.inputs[0].type = ElementType::BFloat16;
  reading.in_place = {{3, 0}};
  return define<Normalization>(plain, kernels, Kept::None) &&
         define<Normalization>(writing, kernels, Kept::Written) &&
         define<Normalization>(reading, kernels, Kept::Read);
}

bool define_backward() {
  const std::vector<Kernel<Problem>> kernels = {
      POOLGRAD_BUILDS(rows_backward), POOLGRAD_BUILDS(columns_backward), {"general", {general_backward}}};
  const Signature plain = {"NormalizationGrad",
                           {{"dY"}, {"X"}, {"scale"}, {"bias"}, {"Y"}, {"mean"}, {"inverse"}, {"Addend"}},
                           {{"dX"}, {"dScale"}, {"dBias"}, {"dSum"}},
                           {ElementType::Float32},
                           attributes_and({{"frozen", 0}, {"with_sum", 0}, activation::fallback_hint()}),
                           {{0, 0}, {4, 3}}};
  Signature reading = plain;
  reading.name = "NormalizationGradFromKept";
  reading.inputs[1].type = ElementType::BFloat16;
  reading.in_place = {{0, 0}};
  return define<NormalizationGrad>(plain, kernels, Kept::None) &&
         define<NormalizationGrad>(reading, kernels, Kept::Read);
}

[[maybe_unused]] const bool kDefined = define_forward() && define_backward();

}  // namespace
}  // namespace poolgrad::normalization
