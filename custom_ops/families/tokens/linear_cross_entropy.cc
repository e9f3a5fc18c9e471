// LinearCrossEntropy: a head, its loss and their gradients.
//
//   logits = X W + U V + bias, capped to softcap * tanh(logits / softcap)
//   loss = the sum of each row's cross-entropy times its share
//
// W is frozen, and may be quantised. V is trained. Either term may be absent.
// With only_scores it gives no gradients, but `hits`: 1 for each row that counts and whose label scores
// highest.
#include "families/convolution/kernels.h"
#include "families/tokens/head.h"

namespace poolgrad::tokens {

POOLGRAD_DECLARE_BUILDS(head_chunks, Head)

namespace {

constexpr ElementType kFloat = ElementType::Float32;

class LinearCrossEntropy {
 public:
  LinearCrossEntropy(const Attributes& attributes, ElementType levels, ElementType zeros)
      : frozen_{kX, kW, {"MatrixProduct", attributes}},
        trained_{kU, kV, frozen_.product.with({"transposed", attributes.flag("v_transposed")})},
        softcap_(attributes.real("softcap")),
        only_scores_(attributes.flag("only_scores")) {
    if (softcap_ < 0) fail("softcap is ", decimal(softcap_), ", expected at least 0");
    if (levels != kFloat)
      frozen_.product = {"QuantizedProduct", attributes, {kFloat, levels, kFloat, kFloat, zeros}};
    product_of(frozen_);
  }

  Head check(const Inputs& inputs) const {
    const Shapes& shapes = inputs.shapes;
    const Shape& labels = shapes[kLabels];
    if (labels.size() != 1) fail("labels has rank ", rank_of(labels), ", expected 1");
    check_shape("shares", shapes[kShares], labels);
    Head head{shapes, frozen_, trained_, labels[0], kUnknown, softcap_, only_scores_};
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

  Shapes output_shapes(const Inputs& inputs) const {
    const Shapes& shapes = inputs.shapes;
    if (only_scores_) return {{}, absent(), absent(), absent(), absent(), shapes[kLabels]};
    return {{},      shapes[kX], shapes[kU], shapes[kV], shapes[kV] == absent() ? absent() : shapes[kBias],
            absent()};
  }

 private:
  static Instance product_of(const Term& term) {
    return term.product.definition().instantiate(term.product.attributes());
  }

  Term frozen_, trained_;
  float softcap_;
  bool only_scores_;
};

bool define_for(ElementType levels, ElementType zeros) {
  const auto general = [](const Head& head, const Tuning& tuning) {
    return plan_head(head, tuning, write_softmax);
  };
  return define<LinearCrossEntropy, Head>({"LinearCrossEntropy",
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
                                           {{"loss"}, {"dX"}, {"dU"}, {"dV"}, {"dB"}, {"hits"}},
                                           {kFloat},
                                           convolution::level_attributes_and({{"transposed", 0},
                                                                              {"v_transposed", 0},
                                                                              {"softcap", 0.0F},
                                                                              {"only_scores", 0},
                                                                              convolution::precision()})},
                                          {POOLGRAD_BUILDS(head_chunks), {"general", {general}}}, levels,
                                          zeros);
}

bool define_all() {
  for (const auto& [levels, zeros] : convolution::kQuantizedTypes) define_for(levels, zeros);
  return define_for(kFloat, kFloat);
}

[[maybe_unused]] const bool kDefined = define_all();

}  // namespace
}  // namespace poolgrad::tokens
