// The activation functions one number at a time, for the general kernels, and the attributes that name one.
#pragma once

#include "core/attributes.h"
#include "families/activation/problem.h"

namespace poolgrad::activation {

// Reads `activation` and `alpha`.
Function read_function(const Attributes& attributes);

// A gradient node's hint to its fallback in standard operators. The kernels always select, and ignore it.
inline Attribute fallback_hint() { return {"by_product", 0}; }

double value_at(Function function, double x);

// dy times the slope at x. A dead unit gives 0, whatever dy is.
double gradient_at(Function function, double x, double dy);

}  // namespace poolgrad::activation
