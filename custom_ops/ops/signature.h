// The inputs and outputs of each op.
#pragma once

#include <cstddef>

#include "kernels/problem.h"
#include "ops/ort_abi.h"

namespace poolgrad {

enum class Role { X, XShape, Y, DY, DX, Positions, Indices };

struct Signature {
  Op op;
  size_t input_count;
  Role inputs[3];
  size_t output_count;
  Role outputs[2];
};

inline constexpr Signature kSignatures[] = {
    {Op::AveragePoolGrad, 2, {Role::DY, Role::XShape}, 1, {Role::DX}},
    {Op::MaxPoolGrad, 2, {Role::DY, Role::X}, 1, {Role::DX}},
    {Op::MaxPoolGradFromIndices, 3, {Role::DY, Role::Indices, Role::XShape}, 1, {Role::DX}},
    {Op::MaxPoolWithPositions, 1, {Role::X}, 2, {Role::Y, Role::Positions}},
    {Op::MaxPoolGradFromPositions, 3, {Role::DY, Role::Positions, Role::XShape}, 1, {Role::DX}},
    {Op::AdaptiveAveragePool, 1, {Role::X}, 1, {Role::Y}},
    {Op::AdaptiveAveragePoolGrad, 2, {Role::DY, Role::XShape}, 1, {Role::DX}},
    {Op::AdaptiveMaxPool, 1, {Role::X}, 2, {Role::Y, Role::Indices}},
};

// The element type of a tensor, in a node that computes in `real`.
inline ONNXTensorElementDataType type_of(Role role, ONNXTensorElementDataType real) {
  if (role == Role::XShape || role == Role::Indices) return ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64;
  return role == Role::Positions ? ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8 : real;
}

}  // namespace poolgrad
