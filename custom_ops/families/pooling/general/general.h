// Plain scalar kernels that between them serve every Problem, and that judge the tuned ones in tests.
#pragma once

#include "families/pooling/problem.h"

namespace poolgrad::pooling::general {

Plan* plan_average(const Problem& problem, const Tuning& tuning);
Plan* plan_max(const Problem& problem, const Tuning& tuning);

// MaxPoolGradFromIndices where each index stays in its own plane, as those of any pooling op do.
Plan* plan_local_indices(const Problem& problem, const Tuning& tuning);

// MaxPoolGradFromIndices for any indices, on one thread.
Plan* plan_any_indices(const Problem& problem, const Tuning& tuning);

}  // namespace poolgrad::pooling::general
