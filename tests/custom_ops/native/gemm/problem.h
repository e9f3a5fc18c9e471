// TypedProduct, an operator for tests: C = A B + Addend, where A, B and C differ in type.
#pragma once

#include "core/half.h"
#include "core/plan.h"

namespace poolgrad::typed_product {

struct Problem {
  int typing;  // for with_types
  int64_t rows, depth, columns;
  bool a_transposed, b_transposed, adds;
};

// Each operand is narrower than float32 in at least one of them.
constexpr int kTypings = 4;

// Returns visit(A{}, B{}, C{}).
template <class Visit>
POOLGRAD_INLINE auto with_types(int typing, Visit visit) {
  if (typing == 0) return visit(float{}, Float16{}, float{});
  if (typing == 1) return visit(float{}, BFloat16{}, BFloat16{});
  if (typing == 2) return visit(float{}, int8_t{}, float{});
  return visit(BFloat16{}, float{}, Float16{});
}

}  // namespace poolgrad::typed_product
