#include "core/attributes.h"

#include <cmath>

#include "core/error.h"
#include "core/window.h"

namespace poolgrad {
namespace {

template <class Value>
const Value& value_of(const Attributes& attributes, const char* name) {
  const Attribute* attribute = attributes.find(name);
  if (!attribute) throw std::logic_error(text(name) + " is not in the signature");
  return std::get<Value>(attribute->value);
}

}  // namespace

const Attribute* Attributes::find(const std::string& name) const {
  for (const Attribute& attribute : *this) {
    if (attribute.name == name) return &attribute;
  }
  return nullptr;
}

bool Attributes::flag(const char* name) const {
  const int64_t value = value_of<int64_t>(*this, name);
  if (value != 0 && value != 1) fail(name, " is ", value, ", expected 0 or 1");
  return value == 1;
}

int64_t Attributes::integer(const char* name, int64_t least, int64_t most) const {
  const int64_t value = value_of<int64_t>(*this, name);
  if (value < least) fail(name, " is ", value, ", expected an integer of at least ", least);
  if (value > most) fail(name, " is ", value, ", expected an integer of at most ", most);
  return value;
}

float Attributes::real(const char* name) const {
  const float value = value_of<float>(*this, name);
  if (!std::isfinite(value)) fail(name, " is ", decimal(value), ", expected a finite number");
  return value;
}

int Attributes::choice(const char* name, std::initializer_list<const char*> options) const {
  const auto& value = value_of<std::string>(*this, name);
  std::string listed;
  for (const auto& option : options) {
    if (value == option) return static_cast<int>(&option - options.begin());
    listed += (listed.empty() ? "" : ", ") + text(option);
  }
  fail(name, " is '", printable(value), "', expected one of ", listed);
}

Integers Attributes::integers(const char* name, int64_t count, int64_t least) const {
  Integers values = value_of<Integers>(*this, name);
  if (values.empty()) values.assign(count, least);
  if (static_cast<int64_t>(values.size()) != count)
    fail(name, " is ", values, ", expected ", count, " values");
  for (const int64_t value : values) {
    if (value < least) fail(name, " is ", values, ", expected values of at least ", least);
    if (value > kMaxAttribute) fail(name, " is ", values, ", expected values of at most ", kMaxAttribute);
  }
  return values;
}

Integers Attributes::spatial_sizes(const char* name) const {
  const auto& values = value_of<Integers>(*this, name);
  if (values.empty()) fail(name, " is required");
  if (values.size() > kMaxAxes) fail(name, " is ", values, ", expected 1 to 3 values");
  return integers(name, static_cast<int64_t>(values.size()), 1);
}

}  // namespace poolgrad
