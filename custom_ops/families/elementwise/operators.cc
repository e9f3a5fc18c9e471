// Elementwise: its shapes, and the general routines.
#include <algorithm>
#include <cmath>

#include "core/operator.h"
#include "families/activation/function.h"
#include "families/elementwise/program.h"

namespace poolgrad::elementwise {

POOLGRAD_DECLARE_BUILDS(tiles, Problem)

namespace {

constexpr const char* kInputNames[kInputs] = {"X0", "X1", "X2", "X3", "X4", "X5", "X6", "X7"};

float value_of(const Step& step, double a, double b, double c) {
  switch (step.operation) {
    case Operation::Constant: return step.function.alpha;
    case Operation::Identity: return a;
    case Operation::Neg: return -a;
    case Operation::Abs: return std::abs(a);
    case Operation::Sign: return a > 0 ? 1 : a < 0 ? -1 : std::abs(a);
    case Operation::Floor: return std::floor(a);
    case Operation::Reciprocal: return 1 / a;
    case Operation::Sqrt: return std::sqrt(a);
    case Operation::Exp: return std::exp(a);
    case Operation::Log: return std::log(a);
    case Operation::Sigmoid: return 1 / (1 + std::exp(-a));
    case Operation::Tanh: return std::tanh(a);
    case Operation::Softplus: return std::max(a, 0.0) + std::log1p(std::exp(-std::abs(a)));
    case Operation::Erf: return std::erf(a);
    case Operation::Activation: return activation::value_at(step.function, a);
    case Operation::Add: return a + b;
    case Operation::Sub: return a - b;
    case Operation::Mul: return a * b;
    case Operation::Div: return a / b;
    case Operation::Max: return b > a || std::isnan(b) ? b : a;
    case Operation::Min: return b < a || std::isnan(b) ? b : a;
    case Operation::Equal: return a == b ? 1 : 0;
    case Operation::Greater: return a > b ? 1 : 0;
    case Operation::GreaterOrEqual: return a >= b ? 1 : 0;
    case Operation::ActivationGrad: return activation::gradient_at(step.function, b, a);
    case Operation::Where: break;
  }
  return a != 0 ? b : c;
}

Plan* general(const Problem& problem, const Tuning& tuning) {
  const auto apply = [](const Step& step, const float* const* operands, float* result, int64_t count) {
    for (int64_t i = 0; i < count; ++i)
      result[i] = value_of(step, operands[0][i], operands[1][i], operands[2][i]);
  };
  const auto spread = [](const float* from, int64_t step, int64_t rows, int64_t columns, float* to) {
    for (int64_t row = 0; row < rows; ++row) std::fill_n(to + row * columns, columns, from[row * step]);
  };
  const auto add_down = [](const float* terms, int64_t rows, int64_t columns, double* sums) {
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t i = 0; i < columns; ++i) sums[i] += terms[row * columns + i];
    }
  };
  const auto add_across = [](const float* terms, int64_t rows, int64_t columns, double* sums) {
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t i = 0; i < columns; ++i) sums[row] += terms[row * columns + i];
    }
  };
  return plan_tiles(problem, {apply, spread, add_down, add_across}, tuning);
}

// The results have the shape to which the inputs broadcast, and sums keep their axes with the size 1.
// Input i may lend output i its buffer, so if there is such an output, it must have that shape itself.
class Elementwise {
 public:
  explicit Elementwise(const Attributes& attributes)
      : program_(read_program(attributes)),
        inputs_(inputs_read(program_)),
        axes_(std::get<Integers>(attributes.find("axes")->value)) {
    if (axes_.empty() != (program_.sums == 0)) fail("sums and axes must be given together");
  }

  Problem check(const Inputs& inputs) const {
    const Shape whole = whole_shape(inputs), summed = summed_shape(whole);
    checked_count("the results' shape", whole);
    for (int i = 0; i < program_.outputs; ++i) {
      if (reads(i)) check_shape(kInputNames[i], inputs.shapes[i], whole);
    }
    Problem problem{program_, {}, 0, inputs_};
    for (int axis = 0; axis < rank_of(whole); ++axis) {
      if (whole[axis] == 1) continue;
      Loop loop{whole[axis], 0, summed[axis] == 1};
      for (int i = 0; i < kInputs; ++i) {
        if (reads(i) && size_along(inputs.shapes[i], rank_of(whole) - axis) != 1) loop.inputs |= 1U << i;
      }
      Loop* const last = problem.depth > 0 ? &problem.loops[problem.depth - 1] : nullptr;
      if (last && last->inputs == loop.inputs && last->is_summed == loop.is_summed) {
        last->size *= loop.size;
      } else {
        problem.loops[problem.depth++] = loop;
      }
    }
    for (; problem.depth < 2; ++problem.depth) {
      problem.loops[1] = problem.loops[0];
      problem.loops[0] = {1, inputs_, false};
    }
    return problem;
  }

  // onnxruntime shares a buffer only if it sees the same symbols, so each comes from its partner.
  Shapes output_shapes(const Inputs& inputs) const {
    const Shape whole = whole_shape(inputs);
    Shapes shapes(kOutputs, absent());
    for (int i = 0; i < program_.outputs; ++i) {
      shapes[i] = reads(i) ? inputs.shapes[i] : reads(0) ? inputs.shapes[0] : whole;
      if (i >= program_.outputs - program_.sums) shapes[i] = summed_shape(shapes[i]);
    }
    return shapes;
  }

 private:
  bool reads(int input) const { return (inputs_ >> input & 1) != 0; }

  // The last axis has the place 1.
  static int64_t size_along(const Shape& shape, int place) {
    return place > rank_of(shape) ? 1 : shape[rank_of(shape) - place];
  }

  // Scalars are refused because shape inference could not tell them from tensors of unknown rank.
  Shape whole_shape(const Inputs& inputs) const {
    Shape whole;
    for (int i = 0; i < kInputs; ++i) {
      if (!reads(i)) continue;
      const Shape& shape = inputs.shapes[i];
      if (shape.empty() || rank_of(shape) > kMostAxes)
        fail(kInputNames[i], " has rank ", rank_of(shape), ", expected 1 to ", kMostAxes);
      whole.insert(whole.begin(), max(0, rank_of(shape) - rank_of(whole)), 1);
      for (int place = 1; place <= rank_of(shape); ++place) {
        int64_t& size = whole[rank_of(whole) - place];
        const int64_t own = size_along(shape, place);
        if (own == 1 || own == size) continue;
        if (size >= 0 && size != 1 && own >= 0)
          fail(kInputNames[i], " has shape ", shape, ", expected one that broadcasts with ", whole);
        size = size == 1 ? own : max(max(size, own), kUnknown);
      }
    }
    return whole;
  }

  Shape summed_shape(Shape shape) const {
    for (const int64_t axis : axes_) {
      if (axis < 0 || axis >= rank_of(shape))
        fail("axes holds ", axis, ", expected 0 to ", rank_of(shape) - 1);
      shape[axis] = 1;
    }
    return shape;
  }

  Program program_;
  unsigned inputs_;
  Integers axes_;
};

bool define_elementwise() {
  Signature signature{
      "Elementwise",
      {},
      {{"Y0"}, {"Y1"}, {"Y2"}, {"Y3"}},
      {ElementType::Float32},
      {{"steps", ""}, {"operands", Integers{}}, {"results", Integers{}}, {"sums", 0}, {"axes", Integers{}}}};
  for (const char* name : kInputNames) signature.inputs.push_back({name});
  for (int i = 0; i < kOutputs; ++i) signature.in_place.push_back({i, i});
  return define<Elementwise, Problem>(signature, {POOLGRAD_BUILDS(tiles), {"general", {general}}});
}

[[maybe_unused]] const bool kDefined = define_elementwise();

}  // namespace
}  // namespace poolgrad::elementwise
