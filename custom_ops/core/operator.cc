#include "core/operator.h"

namespace poolgrad {

std::vector<Operator>& operators() {
  static auto& all = *new std::vector<Operator>;
  return all;
}

const Port& Signature::port(const std::vector<Port>& ports, size_t repeated, size_t index) {
  if (index < ports.size() || repeated == 0) return ports.at(index);
  return ports[ports.size() - repeated + (index - ports.size()) % repeated];
}

int64_t checked_count(const std::string& name, const Shape& shape) {
  int64_t count = 1, bound = 1;
  for (const int64_t size : shape) {
    if (size < 0) fail(name, " is ", shape, ", expected no negative size");
    if (size > kMaxElements / bound) fail(name, " is ", shape, ", expected at most 2^56 elements");
    bound *= max(size, 1);
    count *= size;
  }
  return count;
}

void check_shape(const char* name, const Shape& shape, const Shape& expected) {
  if (shape != expected) fail(name, " has shape ", shape, ", expected ", expected);
}

bool check_optional(const char* name, const Shape& shape, const Shape& expected) {
  if (shape == absent()) return false;
  if (shape != expected) fail(name, " has shape ", shape, ", expected ", expected, ", or [0] if absent");
  return true;
}

}  // namespace poolgrad
