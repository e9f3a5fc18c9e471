// LinearCrossEntropy: a head, its loss and their gradients, for a chunk of the rows that count at a time.
//
//   logits = X W + U V + bias, capped to softcap * tanh(logits / softcap)
//   loss = the sum of each row's cross-entropy times its share
//
// W is frozen, and may be quantised. V is trained. Either term may be absent. Other operators' kernels do the
// arithmetic.
#include <algorithm>
#include <numeric>

#include "core/runner.h"
#include "families/convolution/kernels.h"

namespace poolgrad::tokens {
namespace {

enum Input { kX, kW, kScales, kZeros, kCodes, kU, kV, kBias, kLabels, kShares };
enum Output { kLoss, kDX, kDU, kDV, kDBias };

constexpr int64_t kFloatBytes = sizeof(float);
constexpr ElementType kFloat = ElementType::Float32;

struct Tensor {
  Shape shape = absent();
  const void* data = nullptr;
};

// Another operator, as a part of this one.
class Part {
 public:
  // `given` may hold attributes that the operator lacks. `types` are those of its first inputs.
  Part(const std::string& name, const Attributes& given, int64_t cores,
       const std::vector<ElementType>& types = {})
      : op_(definition(name, types)), runner_(op_, attributes_for(op_, given), cores) {}

  static const Operator& definition(const std::string& name, const std::vector<ElementType>& types) {
    return *std::find_if(operators().begin(), operators().end(), [&](const Operator& op) {
      const auto fits = [](ElementType type, const Port& port) { return port.type.value_or(kFloat) == type; };
      return op.name == name && std::equal(types.begin(), types.end(), op.inputs.begin(), fits);
    });
  }

  static Attributes attributes_for(const Operator& op, const Attributes& given) {
    Attributes all = op.attributes;
    for (Attribute& attribute : all) {
      if (const Attribute* own = given.find(attribute.name)) attribute = *own;
    }
    return all;
  }

  // Inputs and outputs that are left off the end are absent.
  void operator()(const Call& call, std::vector<Tensor> tensors, std::vector<float*> outputs) const {
    tensors.resize(op_.inputs.size());
    outputs.resize(op_.outputs.size());
    Inputs inputs{kFloat, {}, Shapes(tensors.size())};
    std::vector<const void*> data;
    for (const Tensor& tensor : tensors) {
      inputs.shapes.push_back(tensor.shape);
      data.push_back(tensor.data);
    }
    runner_.run(inputs, data.data(), [&](size_t i, const Shape&) { return outputs[i]; }, call.executor);
  }

 private:
  const Operator& op_;
  mutable Runner runner_;
};

// X W or U V.
struct Term {
  Input source, weights;
  const char* product;
  std::vector<ElementType> types;  // of the product's inputs
  Attributes attributes;
  int64_t width;  // of the source; 0 if the term is absent
};

struct Head {
  Shapes shapes;
  Term frozen, trained;
  int64_t rows, classes;
  float softcap;
};

Attributes with(Attributes attributes, const Attribute& first) {
  attributes.insert(attributes.begin(), first);
  return attributes;
}

// A term's product, and the one for its source's gradient.
class Products {
 public:
  Products(const Term& term, const Shapes& shapes, int64_t cores)
      : term_(term),
        shapes_(shapes),
        forward_(term.product, term.attributes, cores, term.types),
        backward_(term.product, with(term.attributes, {"transposed", !term.attributes.flag("transposed")}),
                  cores, term.types) {}

  // Also copies the listed rows of the source to `chunk`.
  void forward(const Call& call, const int64_t* rows, int64_t count, float* chunk, const Tensor& addend,
               float* logits) const {
    const int64_t width = term_.width;
    for (int64_t i = 0; i < count; ++i)
      std::copy_n(call.input<float>(term_.source) + rows[i] * width, width, chunk + i * width);
    forward_(call, operands(call, {{count, width}, chunk}, addend), {logits});
  }

  void backward(const Call& call, const int64_t* rows, const Tensor& d_logits, float* chunk,
                float* to) const {
    backward_(call, operands(call, d_logits, {}), {chunk});
    for (int64_t i = 0; i < d_logits.shape[0]; ++i)
      std::copy_n(chunk + i * term_.width, term_.width, to + rows[i] * term_.width);
  }

 private:
  std::vector<Tensor> operands(const Call& call, const Tensor& x, const Tensor& addend) const {
    const auto input = [&](Input i) { return Tensor{shapes_[i], call.inputs[i]}; };
    return {x, input(term_.weights), addend, input(kScales), input(kZeros), input(kCodes)};
  }

  Term term_;
  Shapes shapes_;
  Part forward_, backward_;
};

Attributes program(const char* steps, const Integers& operands, int64_t result) {
  return {{"steps", steps}, {"operands", operands}, {"results", Integers{result}}};
}

class Chunks final : public Plan {
 public:
  Chunks(const Head& head, const Tuning& tuning)
      : head_(head),
        most_rows_(most_rows(head, tuning)),
        frozen_(head.frozen, head.shapes, tuning.cores),
        trained_(head.trained, head.shapes, tuning.cores),
        weight_grad_("MatrixProductWeightGrad",
                     with(head.trained.attributes, {"with_bias", head.shapes[kBias] != absent()}),
                     tuning.cores, {kFloat, kFloat}),
        cross_entropy_("CrossEntropy", {}, tuning.cores),
        cap_("Elementwise", program("Div Tanh Mul", {0, 1, 8, 9, 1}, 10), tuning.cores),
        uncap_("Elementwise", program("Div Mul Mul Sub", {1, 2, 8, 8, 0, 9, 0, 10}, 11), tuning.cores),
        add_("Elementwise", program("Add", {0, 1}, 8), tuning.cores) {}

  bool run(const Call& call) const override {
    const std::vector<int64_t> rows = counted_rows(call);
    const auto count = static_cast<int64_t>(rows.size()), chunks = ceil_div(count, most_rows_);
    std::fill_n(call.output<float>(kDX), head_.rows * head_.frozen.width, 0.0F);
    std::fill_n(call.output<float>(kDU), head_.rows * head_.trained.width, 0.0F);
    if (count == 0) {
      std::fill_n(call.output<float>(kDV), head_.trained.width * head_.classes, 0.0F);
      std::fill_n(call.output<float>(kDBias), head_.trained.width > 0 ? head_.shapes[kBias][0] : 0, 0.0F);
    }
    double loss = 0;
    for (int64_t i = 0; i < chunks; ++i) {
      const int64_t first = count * i / chunks;
      loss += run_chunk(call, rows.data() + first, count * (i + 1) / chunks - first, i == 0);
    }
    *call.output<float>(kLoss) = static_cast<float>(loss);
    return true;
  }

 private:
  // Each chunk reads all the weights again, so it needs some rows. For V it also adds up all of dV.
  static int64_t most_rows(const Head& head, const Tuning& tuning) {
    const int64_t fitting = 128 * tuning.block_bytes / (max(1, head.classes) * kFloatBytes);
    return max(max(fitting, max(1, tuning.tile_bytes / 96)), 2 * head.trained.width);
  }

  std::vector<int64_t> counted_rows(const Call& call) const {
    std::vector<int64_t> rows;
    for (int64_t row = 0; row < head_.rows; ++row) {
      if (call.input<float>(kShares)[row] == 0) continue;
      if (const int64_t label = call.input<int64_t>(kLabels)[row]; label < 0 || label >= head_.classes)
        fail("labels holds ", label, " in row ", row, ", which is out of range: expected 0 to ",
             head_.classes - 1);
      rows.push_back(row);
    }
    return rows;
  }

  double run_chunk(const Call& call, const int64_t* rows, int64_t count, bool is_first) const {
    const Scratch scratch(count * (head_.classes + head_.frozen.width + head_.trained.width) * kFloatBytes);
    float *const logits = scratch.as<float>(), *const x = logits + count * head_.classes,
                 *const u = x + count * head_.frozen.width;
    const Tensor all = {{count, head_.classes}, logits}, bias = {head_.shapes[kBias], call.inputs[kBias]};
    const bool has_x = head_.frozen.width > 0, has_u = head_.trained.width > 0;
    if (has_x) frozen_.forward(call, rows, count, x, bias, logits);
    if (has_u) trained_.forward(call, rows, count, u, has_x ? all : bias, logits);
    const double loss = to_gradient(call, rows, all.shape, logits);
    if (has_x) frozen_.backward(call, rows, all, x, call.output<float>(kDX));
    if (has_u) {
      add_weight_grad(call, all, {{count, head_.trained.width}, u}, is_first);
      trained_.backward(call, rows, all, u, call.output<float>(kDU));
    }
    return loss;
  }

  // Returns the loss, and leaves its gradient in the logits' place.
  double to_gradient(const Call& call, const int64_t* rows, const Shape& shape, float* logits) const {
    const int64_t count = shape[0];
    std::vector<int64_t> labels(count);
    std::vector<float> shares(count), losses(count);
    for (int64_t i = 0; i < count; ++i) {
      labels[i] = call.input<int64_t>(kLabels)[rows[i]];
      shares[i] = call.input<float>(kShares)[rows[i]];
    }
    const bool is_capped = head_.softcap > 0;
    const Scratch scratch(is_capped ? count * head_.classes * kFloatBytes : 0);
    const Tensor own = {shape, logits}, cap = {{1}, &head_.softcap};
    const Tensor capped = is_capped ? Tensor{shape, scratch.as<float>()} : own;
    if (is_capped) cap_(call, {own, cap}, {scratch.as<float>()});
    cross_entropy_(call, {capped, {{count}, labels.data()}, {{count}, shares.data()}},
                   {losses.data(), logits});
    if (is_capped) uncap_(call, {own, capped, cap}, {logits});
    return std::inner_product(losses.begin(), losses.end(), shares.begin(), 0.0);
  }

  void add_weight_grad(const Call& call, const Tensor& d_logits, const Tensor& u, bool is_first) const {
    float *const dv = call.output<float>(kDV), *const db = call.output<float>(kDBias);
    if (is_first) return weight_grad_(call, {d_logits, u}, {dv, db});
    const Shape weights = {head_.trained.width * head_.classes}, &biases = head_.shapes[kBias];
    const Scratch scratch((weights[0] + biases[0]) * kFloatBytes);
    auto* const part = scratch.as<float>();
    weight_grad_(call, {d_logits, u}, {part, part + weights[0]});
    add_(call, {{weights, dv}, {weights, part}}, {dv});
    add_(call, {{biases, db}, {biases, part + weights[0]}}, {db});
  }

  Head head_;
  int64_t most_rows_;
  Products frozen_, trained_;
  Part weight_grad_, cross_entropy_, cap_, uncap_, add_;
};

class LinearCrossEntropy {
 public:
  LinearCrossEntropy(const Attributes& attributes, ElementType levels, ElementType zeros)
      : frozen_{kX, kW, "MatrixProduct", {}, attributes, 0},
        trained_{
            kU, kV, "MatrixProduct", {}, with(attributes, {"transposed", attributes.flag("v_transposed")}),
            0},
        softcap_(attributes.real("softcap")) {
    if (softcap_ < 0) fail("softcap is ", decimal(softcap_), ", expected at least 0");
    if (levels != kFloat) {
      frozen_.product = "QuantizedProduct";
      frozen_.types = {kFloat, levels, kFloat, kFloat, zeros};
    }
    product_of(frozen_);
  }

  Head check(const Inputs& inputs) const {
    const Shapes& shapes = inputs.shapes;
    const Shape& labels = shapes[kLabels];
    if (labels.size() != 1) fail("labels has rank ", rank_of(labels), ", expected 1");
    check_shape("shares", shapes[kShares], labels);
    Head head{shapes, frozen_, trained_, labels[0], kUnknown, softcap_};
    for (Term* term : {&head.frozen, &head.trained}) {
      const Shape& source = shapes[term->source];
      if (source == absent() && shapes[term->weights] == absent()) continue;
      if (source.size() != 2 || source[0] != head.rows || source[1] == 0)
        fail(term->source == kX ? "X" : "U", " has shape ", source, ", expected a row for each of ",
             head.rows, " labels");
      const Inputs operands = {
          kFloat,
          {source, shapes[term->weights], absent(), shapes[kScales], shapes[kZeros], shapes[kCodes]},
          {}};
      const Instance product = product_of(*term);
      product.check(operands);
      const int64_t classes = product.output_shapes(operands)[0][1];
      if (head.classes >= 0 && classes != head.classes)
        fail("V gives ", classes, " classes, expected W's ", head.classes);
      head.classes = classes;
      term->width = source[1];
    }
    if (head.classes < 0) fail("X and U are both absent, expected one of them");
    check_optional("bias", shapes[kBias], {head.classes});
    return head;
  }

  static Shapes output_shapes(const Inputs& inputs) {
    const Shapes& shapes = inputs.shapes;
    return {{}, shapes[kX], shapes[kU], shapes[kV], shapes[kV] == absent() ? absent() : shapes[kBias]};
  }

 private:
  static Instance product_of(const Term& term) {
    const Operator& op = Part::definition(term.product, term.types);
    return op.instantiate(Part::attributes_for(op, term.attributes));
  }

  Term frozen_, trained_;
  float softcap_;
};

bool define_for(ElementType levels, ElementType zeros) {
  const auto plan = [](const Head& head, const Tuning& tuning) -> Plan* { return new Chunks(head, tuning); };
  return define<LinearCrossEntropy, Head>(
      {"LinearCrossEntropy",
       {{"X"},
        {"W", levels},
        {"scales"},
        {"zeros", zeros},
        {"codes"},
        {"U"},
        {"V"},
        {"bias"},
        {"labels", ElementType::Int64},
        {"shares"}},
       {{"loss"}, {"dX"}, {"dU"}, {"dV"}, {"dB"}},
       {kFloat},
       convolution::level_attributes_and(
           {{"transposed", 0}, {"v_transposed", 0}, {"softcap", 0.0F}, convolution::precision()})},
      {{"general", {plan}}}, levels, zeros);
}

bool define_all() {
  for (const auto& [levels, zeros] : convolution::kQuantizedTypes) define_for(levels, zeros);
  return define_for(kFloat, kFloat);
}

[[maybe_unused]] const bool kDefined = define_all();

}  // namespace
}  // namespace poolgrad::tokens
