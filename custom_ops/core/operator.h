// How an operator is defined. One file under families/ holds a class and passes it to `define`:
//
//   explicit Definition(const Attributes&);      checks and keeps the attributes
//   Problem check(const Inputs&) const;          checks the shapes, and returns plain data for the kernels
//   Shapes output_shapes(const Inputs&) const;   serves both a run, after `check`, and shape inference
//
// All three throw Error for bad input.
#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "core/attributes.h"
#include "core/error.h"
#include "core/plan.h"

namespace poolgrad {

using Shape = Integers;
using Shapes = std::vector<Shape>;

inline int rank_of(const Shape& shape) { return static_cast<int>(shape.size()); }

// In shape inference a size that is not known is negative. Copying one keeps its symbol, and kUnknown has
// none. A tensor of unknown rank looks like a scalar there: throw, and the outputs stay unknown.
constexpr int64_t kUnknown = -1;

struct Inputs {
  ElementType type;  // the node's
  Shapes shapes;
  Shapes sizes;  // what each input that `holds_sizes` holds; empty for the others, and in shape inference
};

struct Port {
  const char* name;
  std::optional<ElementType> type = std::nullopt;  // by default the node's
  bool holds_sizes = false;                        // a 1-D int64 input whose values decide the plan
};

// An output that may be given an input's buffer, if their shapes agree and nothing else reads the input. An
// input may stand in one pair only. Each kernel must allow for it, and may not give up once it has written.
struct InPlace {
  int input, output;
};

// So many ports at the end of each list, which a node may hold any number of times, but at least once.
struct Repeats {
  size_t inputs = 0, outputs = 0;
};

struct Signature {
  const Port& input(size_t index) const { return port(inputs, repeats.inputs, index); }
  const Port& output(size_t index) const { return port(outputs, repeats.outputs, index); }
  static const Port& port(const std::vector<Port>& ports, size_t repeated, size_t index);

  const char* name;
  std::vector<Port> inputs, outputs;
  std::vector<ElementType> types;  // those that a node may have
  Attributes attributes;
  std::vector<InPlace> in_place = {};  // NOLINT(readability-redundant-member-init): so it may be left out
  Repeats repeats = {};
};

inline std::vector<ElementType> real_types() {
  return {ElementType::Float32, ElementType::Float64, ElementType::Float16, ElementType::BFloat16};
}

enum Isa { kBaseline, kAvx2, kAvx512, kIsaCount };

// Each build returns a plan made with `new`, or null to decline; a narrower build is asked next, and then the
// next kernel. None is asked if every output is empty. A portable kernel is {"name", {function}}.
template <class Problem>
struct Kernel {
  const char* name;
  Plan* (*builds[kIsaCount])(const Problem&, const Tuning&);
};

// The Kernel whose function a file in the family's simd/ folder defines, in namespace POOLGRAD_ISA.
// POOLGRAD_DECLARE_BUILDS must come first, in the family's own namespace.
// clang-format off
#define POOLGRAD_DECLARE_BUILDS(function, Problem)                     \
  namespace baseline { Plan* function(const Problem&, const Tuning&); } \
  namespace avx2 { Plan* function(const Problem&, const Tuning&); }     \
  namespace avx512 { Plan* function(const Problem&, const Tuning&); }
#if defined(POOLGRAD_HAS_AVX)
#define POOLGRAD_BUILDS(function) {#function, {baseline::function, avx2::function, avx512::function}}
#elif defined(POOLGRAD_HAS_VECTORS)
#define POOLGRAD_BUILDS(function) {#function, {baseline::function}}
#else
#define POOLGRAD_BUILDS(function) {#function, {}}
#endif
// clang-format on

// An operator with one node's checked attributes.
struct Instance {
  std::function<void(const Inputs&)> check;
  std::function<Shapes(const Inputs&)> output_shapes;
  std::function<Plan*(const Inputs&, size_t kernel, int isa, const Tuning&)> plan;
};

struct Operator : Signature {
  std::vector<const char*> kernels;
  std::function<Instance(const Attributes&)> instantiate;
};

// Filled while the library loads, and never freed: sessions may outlive static destructors.
std::vector<Operator>& operators();

// `kernels` is in order of preference. The last is the general one, which never declines. `arguments` follow
// the attributes into the constructor, for a class that serves several operators.
//
// A name may be defined more than once, with ports of other types and kernels for those. Each node takes the
// definition that fits the types of its inputs, so no two may fit the same.
template <class Definition, class Problem, class... Arguments>
bool define(const Signature& signature, const std::vector<Kernel<Problem>>& kernels,
            const Arguments&... arguments) {
  Operator& op = operators().emplace_back(Operator{signature, {}, {}});
  for (const Kernel<Problem>& kernel : kernels) op.kernels.push_back(kernel.name);
  op.instantiate = [=](const Attributes& attributes) {
    const Definition definition(attributes, arguments...);
    return Instance{[=](const Inputs& inputs) { definition.check(inputs); },
                    [=](const Inputs& inputs) { return definition.output_shapes(inputs); },
                    [=](const Inputs& inputs, size_t kernel, int isa, const Tuning& tuning) {
                      const auto build = kernels[kernel].builds[isa];
                      return build ? build(definition.check(inputs), tuning) : nullptr;
                    }};
  };
  return true;
}

// With element counts up to this, no offset overflows 64 bits.
constexpr int64_t kMaxElements = int64_t{1} << 56;

// The number of elements. Refuses negative sizes, and too many elements even if a size is 0.
int64_t checked_count(const std::string& name, const Shape& shape);

// Refuses a tensor of any other shape.
void check_shape(const char* name, const Shape& shape, const Shape& expected);

// No port is optional: a tensor of shape [0] stands for an absent one.
inline Shape absent() { return {0}; }

// Whether the tensor is present. Refuses one that is neither absent nor of the expected shape.
bool check_optional(const char* name, const Shape& shape, const Shape& expected);

}  // namespace poolgrad
