// Plain scalar kernels that between them serve every Problem, and that judge the tuned ones in tests.
#pragma once

#include "kernels/plan.h"

namespace poolgrad::general {

Plan* plan_average(const Problem& problem);
Plan* plan_max(const Problem& problem);

// MaxPoolGradFromIndices where each index stays in its own plane, as those of any pooling op do.
Plan* plan_local_indices(const Problem& problem);

// MaxPoolGradFromIndices for any indices, on one thread.
Plan* plan_any_indices(const Problem& problem);

inline constexpr Planner kPlanners[] = {plan_average, plan_max, plan_local_indices, plan_any_indices};

}  // namespace poolgrad::general
