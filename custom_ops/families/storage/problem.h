// A conversion between float32 and bfloat16, as the vector builds see it.
#pragma once

#include "core/plan.h"

namespace poolgrad::storage {

struct Problem {
  int64_t count;
  bool narrows;
};

}  // namespace poolgrad::storage
