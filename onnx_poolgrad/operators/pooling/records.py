"""The eight pooling operators."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from numbers import Integral
from typing import Any

import onnx_ir as ir

from onnx_poolgrad.errors import GeometryError
from onnx_poolgrad.graph.facts import Fact
from onnx_poolgrad.graph.shape_rules import like, pooled, shaped_by
from onnx_poolgrad.graph.window import NO_POSITION, WINDOW_ATTRIBUTES, Window, adaptive_output_size, flag
from onnx_poolgrad.operators.pooling import forms
from onnx_poolgrad.operators.pooling.operands import INTEGER_TYPES, element_type, tensor_rank
from onnx_poolgrad.operators.registry import SCHEMAS, Operator

_WINDOWED = (*WINDOW_ATTRIBUTES, "channels_last")
_ADAPTIVE = ("output_size", "channels_last")


def _check(name: str, attributes: Mapping[str, Any], where: str) -> None:
    for setting in ("channels_last", "count_include_pad", "storage_order"):
        flag(where, setting, attributes.get(setting))
    divisor = attributes.get("divisor_override", 0)
    if not isinstance(divisor, Integral) or int(divisor) < 0:
        raise GeometryError(f"{where}: divisor_override is {divisor!r}, expected an integer of at least 0")
    if "output_size" in SCHEMAS[name].attributes:
        adaptive_output_size(attributes, where)
    if "kernel_shape" in SCHEMAS[name].attributes:
        taps = Window.from_attributes(attributes, where).taps
        if "Positions" in name and taps > NO_POSITION:
            raise GeometryError(f"{where}: the window has {taps} taps, expected at most {NO_POSITION}")


def _assumed(node: ir.Node) -> list[Fact]:
    """Only the type and rank, so that a fallback stays right if someone changes the model's input sizes."""
    dtype, dims = element_type(node), [None] * tensor_rank(node)
    return [Fact(INTEGER_TYPES.get(name, dtype), dims) for name in SCHEMAS[node.op_type].inputs]


def _pool(name: str, inputs: str, outputs: str, *rest: Any) -> Operator:
    names = tuple(inputs.split()), tuple(outputs.split())
    check = functools.partial(_check, name)
    return Operator(name, *names, *rest, check=check, integers=INTEGER_TYPES, assumed=_assumed)  # type: ignore[misc]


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
