#include "core/lookup.h"

namespace poolgrad {

void check_input_count(const Operator& op, size_t count) {
  const auto least = static_cast<int64_t>(op.inputs.size()), more = static_cast<int64_t>(op.repeats.inputs);
  const int64_t further = static_cast<int64_t>(count) - least;
  if (further == 0 || (further > 0 && more > 0 && further % more == 0)) return;
  fail("the node has ", least + further, " inputs, expected ", least, " and then groups of ", more);
}

std::pair<const Operator&, ElementType> definition_for(const std::string& name,
                                                       const std::vector<ElementType>& types) {
  for (const Operator& op : operators()) {
    if (op.name != name) continue;
    check_input_count(op, types.size());
    for (const ElementType node_type : op.types) {
      size_t fitting = 0;
      while (fitting < types.size() && op.input(fitting).type.value_or(node_type) == types[fitting])
        ++fitting;
      if (fitting == types.size()) return {op, node_type};
    }
  }
  fail("no kernel takes inputs of these types");
}

}  // namespace poolgrad
