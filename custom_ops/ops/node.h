// One node of a session: checks its tensors and hands them to the kernels.
#pragma once

#include <string>

#include "kernels/geometry.h"
#include "kernels/runner.h"
#include "ops/signature.h"

namespace poolgrad {

// The op and the node's name, to open an error message.
std::string describe_node(const OrtApi& api, const OrtKernelInfo* info, Op op);

class Node {
 public:
  Node(const OrtApi& api, const OrtKernelInfo* info, const Signature& signature, ElementType type,
       std::string description);

  // Any number of threads may call this at once.
  OrtStatus* compute(OrtKernelContext* context) noexcept;

 private:
  Problem read_inputs(const OrtKernelContext* context, Tensors& tensors) const;
  void make_outputs(OrtKernelContext* context, const Problem& problem, Tensors& tensors) const;

  const OrtApi& api_;
  const Signature& signature_;
  const ElementType type_;
  const std::string description_;
  const Geometry geometry_;
  Runner runner_;
};

}  // namespace poolgrad
