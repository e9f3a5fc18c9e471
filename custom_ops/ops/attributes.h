// Reads a node's attributes, which onnxruntime shows in one way to a kernel and in another to shape
// inference.
#pragma once

#include "kernels/geometry.h"
#include "ops/ort_abi.h"

namespace poolgrad {

// Also refuses attributes of the wrong type, and those unknown ones that it can find.
Attributes read_attributes(const OrtApi& api, const OrtKernelInfo* info, Op op);

Attributes read_attributes(const OrtApi& api, const OrtShapeInferContext* context, Op op);

}  // namespace poolgrad
