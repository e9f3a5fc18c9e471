// One node, as onnxruntime shows it to shape inference and to a kernel.
#pragma once

#include "core/runner.h"
#include "host/ort.h"

namespace poolgrad {

inline ONNXTensorElementDataType type_of(const Port& port, ElementType node_type) {
  return static_cast<ONNXTensorElementDataType>(port.type.value_or(node_type));
}

// The first also refuses attributes of the wrong type, and those unknown ones that it can find.
Attributes read_attributes(const OrtApi& api, const OrtKernelInfo* info, const Signature& signature);
Attributes read_attributes(const OrtApi& api, const OrtShapeInferContext* context,
                           const Signature& signature);

// The op and the node's name, to open an error message.
std::string describe_node(const OrtApi& api, const OrtKernelInfo* info, const Operator& op);

// Throws, with the outputs left unknown, if the attributes are bad or do not fit the inputs. onnxruntime
// asks only the `first` definition of a name, whichever of them the node's types fit.
void infer_shapes(const OrtApi& api, OrtShapeInferContext* context, const Operator& first);

struct Node {
  void run(OrtKernelContext* context);  // any number of threads may call this at once

  const OrtApi& api;
  const Operator& op;
  const ElementType type;
  const std::string description;
  Runner runner;
};

}  // namespace poolgrad
