#include "core/part.h"

#include <algorithm>

namespace poolgrad {

const Operator& PartName::definition() const {
  const auto fits = [](ElementType type, const Port& port) {
    return port.type.value_or(ElementType::Float32) == type;
  };
  return *std::find_if(operators().begin(), operators().end(), [&](const Operator& op) {
    return text(op.name) == name && std::equal(types.begin(), types.end(), op.inputs.begin(), fits);
  });
}

Attributes PartName::attributes() const {
  Attributes all = definition().attributes;
  for (Attribute& attribute : all) {
    if (const Attribute* own = given.find(attribute.name)) attribute = *own;
  }
  return all;
}

PartName PartName::with(const Attribute& attribute) const {
  PartName changed = *this;
  changed.given.insert(changed.given.begin(), attribute);
  return changed;
}

void Part::operator()(const Call& call, std::vector<Operand> operands, std::vector<float*> outputs) const {
  operands.resize(op_.inputs.size());
  outputs.resize(op_.outputs.size());
  Inputs inputs{ElementType::Float32, {}, Shapes(operands.size())};
  std::vector<const void*> data;
  for (const Operand& operand : operands) {
    inputs.shapes.push_back(operand.shape);
    data.push_back(operand.data);
  }
  runner_.run(inputs, data.data(), [&](size_t i, const Shape&) { return outputs[i]; }, call.executor);
}

}  // namespace poolgrad
