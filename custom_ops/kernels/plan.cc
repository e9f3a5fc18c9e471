#include "kernels/plan.h"

namespace poolgrad {

Plan::Plan() = default;
Plan::~Plan() = default;

}  // namespace poolgrad
