// A node's attributes.
#pragma once

#include <initializer_list>
#include <string>
#include <variant>
#include <vector>

#include "core/basics.h"

namespace poolgrad {

using Integers = std::vector<int64_t>;

// In a signature, the value is the default and gives the type. An empty list stands for "not given".
struct Attribute {
  Attribute(const char* name, int value) : name(name), value(int64_t{value}) {}
  Attribute(const char* name, float value) : name(name), value(value) {}
  Attribute(const char* name, const char* value) : name(name), value(std::string(value)) {}
  Attribute(const char* name, const Integers& value) : name(name), value(value) {}

  std::string name;
  std::variant<int64_t, float, std::string, Integers> value;
};

// Every getter throws Error for a value that it does not allow.
struct Attributes : std::vector<Attribute> {
  using std::vector<Attribute>::vector;

  const Attribute* find(const std::string& name) const;

  bool flag(const char* name) const;
  int64_t integer(const char* name, int64_t least, int64_t most = INT64_MAX) const;
  float real(const char* name) const;                                              // finite
  int choice(const char* name, std::initializer_list<const char*> options) const;  // the option's number

  // Lists of `count` values from `least` to 2^31 - 1. One that is not given is all `least`.
  Integers integers(const char* name, int64_t count, int64_t least) const;

  // A required list of positive values, one for each of 1 to 3 spatial axes.
  Integers spatial_sizes(const char* name) const;
};

}  // namespace poolgrad
