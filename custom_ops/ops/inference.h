// Shape inference. A size is given only where it is certain.
#pragma once

#include "ops/signature.h"

namespace poolgrad {

// Throws, with the outputs left unknown, if the attributes are bad or do not fit the input.
void infer_shapes(const OrtApi& api, OrtShapeInferContext* context, const Signature& signature);

}  // namespace poolgrad
