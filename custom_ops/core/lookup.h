// Finds the definition that serves a node.
#pragma once

#include <utility>

#include "core/operator.h"

namespace poolgrad {

void check_input_count(const Operator& op, size_t count);

// The definition called `name` that takes inputs of these types, and the node's type under it.
std::pair<const Operator&, ElementType> definition_for(const std::string& name,
                                                       const std::vector<ElementType>& types);

}  // namespace poolgrad
