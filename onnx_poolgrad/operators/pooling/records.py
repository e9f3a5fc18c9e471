"""The eight pooling operators."""

from __future__ import annotations

from numbers import Integral
from typing import Any

import onnx_ir as ir

from onnx_poolgrad.graph.facts import Fact
from onnx_poolgrad.graph.shape_rules import like, pooled, shaped_by
from onnx_poolgrad.graph.window import WINDOW_ATTRIBUTES
from onnx_poolgrad.operators.pooling import forms
from onnx_poolgrad.operators.pooling.operands import element_type, tensor_rank
from onnx_poolgrad.operators.registry import INTEGER_TYPES, SCHEMAS, Operator, Valid, in_any_type

_WINDOWED = (*WINDOW_ATTRIBUTES, "channels_last")
_ADAPTIVE = ("output_size", "channels_last")
_FLAG = Valid(lambda flag: flag is None or (isinstance(flag, Integral) and int(flag) in (0, 1)), "0 or 1")
_VALID = {
    **dict.fromkeys(("channels_last", "count_include_pad", "storage_order"), _FLAG),
    "divisor_override": Valid(lambda n: isinstance(n, Integral) and int(n) >= 0, "an integer of at least 0"),
}


def _assumed(node: ir.Node) -> list[Fact]:
    """Only the type and rank, so that a fallback stays right if someone changes the model's input sizes."""
    dtype, dims = element_type(node), [None] * tensor_rank(node)
    return [Fact(INTEGER_TYPES.get(name, dtype), dims) for name in SCHEMAS[node.op_type].inputs]


def _pool(name: str, inputs: str, outputs: str, *rest: Any) -> Operator:
    names = tuple(inputs.split()), tuple(outputs.split())
    return Operator(name, *names, *rest, valid=_VALID, has_kernel=in_any_type, assumed=_assumed)  # type: ignore[misc]


OPERATORS = [
    _pool(
        "AveragePoolGrad",
        "dY x_shape",
        "dX",
        (*_WINDOWED, "count_include_pad", "divisor_override"),
        shaped_by(1),
        forms.average_pool_grad,
    ),
    _pool("MaxPoolGrad", "dY X", "dX", _WINDOWED, like(1), forms.max_pool_grad),
    _pool(
        "MaxPoolGradFromIndices",
        "dY Indices x_shape",
        "dX",
        ("storage_order", "channels_last"),
        shaped_by(2),
        forms.max_pool_grad_from_indices,
    ),
    _pool(
        "MaxPoolWithPositions",
        "X",
        "Y Positions",
        _WINDOWED,
        pooled(ir.DataType.UINT8),
        forms.max_pool_with_positions,
    ),
    _pool(
        "MaxPoolGradFromPositions",
        "dY Positions x_shape",
        "dX",
        _WINDOWED,
        shaped_by(2),
        forms.max_pool_grad_from_positions,
    ),
    _pool("AdaptiveAveragePool", "X", "Y", _ADAPTIVE, pooled(), forms.adaptive_average_pool),
    _pool(
        "AdaptiveAveragePoolGrad",
        "dY x_shape",
        "dX",
        ("channels_last",),
        shaped_by(1),
        forms.adaptive_average_pool_grad,
    ),
    _pool("AdaptiveMaxPool", "X", "Y Indices", _ADAPTIVE, pooled(ir.DataType.INT64), forms.adaptive_max_pool),
]
