// Lets an operator run others on its own buffers.
#pragma once

#include "core/runner.h"

namespace poolgrad {

struct Operand {
  Shape shape = absent();
  const void* data = nullptr;
};

// A float32 operator. `types` are those of its first inputs, and `given` may hold attributes that it lacks.
struct PartName {
  const Operator& definition() const;
  Attributes attributes() const;
  PartName with(const Attribute& attribute) const;

  const char* name;
  Attributes given = {};                // NOLINT(readability-redundant-member-init): so it may be left out
  std::vector<ElementType> types = {};  // NOLINT(readability-redundant-member-init)
};

class Part {
 public:
  Part(const PartName& name, const Tuning& tuning)
      : op_(name.definition()), runner_(op_, name.attributes(), tuning.cores) {}

  // Inputs and outputs that are left off the end are absent.
  void operator()(const Call& call, std::vector<Operand> operands, std::vector<float*> outputs) const;

 private:
  const Operator& op_;
  mutable Runner runner_;
};

}  // namespace poolgrad
