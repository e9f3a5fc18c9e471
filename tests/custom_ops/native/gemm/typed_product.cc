// TypedProduct's definitions, one for each typing, and the plain loop that its kernels are held against.
#include "core/operator.h"
#include "problem.h"

namespace poolgrad::typed_product {

POOLGRAD_DECLARE_BUILDS(indirect, Problem)
POOLGRAD_DECLARE_BUILDS(strided, Problem)
POOLGRAD_DECLARE_BUILDS(packed, Problem)

namespace {

class TypedProduct {
 public:
  TypedProduct(const Attributes& attributes, int typing)
      : typing_(typing),
        a_transposed_(attributes.flag("a_transposed")),
        b_transposed_(attributes.flag("b_transposed")) {}

  Problem check(const Inputs& inputs) const {
    const Shape c = output_shapes(inputs)[0];
    const int64_t depth = inputs.shapes[0][a_transposed_ ? 0 : 1];
    check_shape("B", inputs.shapes[1], b_transposed_ ? Shape{c[1], depth} : Shape{depth, c[1]});
    const bool adds = check_optional("Addend", inputs.shapes[2], c);
    return {typing_, c[0], depth, c[1], a_transposed_, b_transposed_, adds};
  }

  Shapes output_shapes(const Inputs& inputs) const {
    const Shape &a = inputs.shapes[0], &b = inputs.shapes[1];
    if (a.size() != 2 || b.size() != 2) fail("A and B have shapes ", a, " and ", b, ", expected matrices");
    return {{a[a_transposed_ ? 1 : 0], b[b_transposed_ ? 0 : 1]}};
  }

 private:
  int typing_;
  bool a_transposed_, b_transposed_;
};

template <class A, class B, class C>
void plain_loop(const Problem& p, const A* a, const B* b, const C* addend, C* c) {
  for (int64_t i = 0; i < p.rows; ++i) {
    for (int64_t j = 0; j < p.columns; ++j) {
      double sum = p.adds ? widen(addend[i * p.columns + j]) : 0;
      for (int64_t k = 0; k < p.depth; ++k) {
        sum += double{widen(a[p.a_transposed ? k * p.rows + i : i * p.depth + k])} *
               widen(b[p.b_transposed ? j * p.depth + k : k * p.columns + j]);
      }
      c[i * p.columns + j] = narrow<C>(static_cast<float>(sum));
    }
  }
}

Plan* general(const Problem& problem, const Tuning& /*tuning*/) {
  return plan_of([=](const Call& call) {
    with_types(problem.typing, [&](auto a, auto b, auto c) {
      plain_loop(problem, call.input<decltype(a)>(0), call.input<decltype(b)>(1), call.input<decltype(c)>(2),
                 call.output<decltype(c)>(0));
    });
    return true;
  });
}

ElementType type_of(float /*zero*/) { return ElementType::Float32; }
ElementType type_of(Float16 /*zero*/) { return ElementType::Float16; }
ElementType type_of(BFloat16 /*zero*/) { return ElementType::BFloat16; }
ElementType type_of(int8_t /*zero*/) { return ElementType::Int8; }

bool define_typings() {
  for (int typing = 0; typing < kTypings; ++typing) {
    const Signature signature = with_types(typing, [](auto a, auto b, auto c) {
      return Signature{"TypedProduct", {{"A", type_of(a)}, {"B", type_of(b)}, {"Addend"}}, {{"C"}},
                       {type_of(c)},   {{"a_transposed", 0}, {"b_transposed", 0}},         {{2, 0}}};
    });
    define<TypedProduct, Problem>(signature,
                                  {POOLGRAD_BUILDS(indirect),
                                   POOLGRAD_BUILDS(strided),
                                   POOLGRAD_BUILDS(packed),
                                   {"general", {general}}},
                                  typing);
  }
  return true;
}

[[maybe_unused]] const bool kDefined = define_typings();

}  // namespace
}  // namespace poolgrad::typed_product
