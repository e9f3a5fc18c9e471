"""Integers that stand for real numbers. Unlike other integers they take a gradient, in float32."""

from __future__ import annotations

import functools

import onnx_ir as ir

from onnx_poolgrad.graph.walking import upstream

_QUANTIZERS = ("DynamicQuantizeLinear", "QuantizeLinear")


@functools.cache
def is_level_type(dtype: ir.DataType | None) -> bool:
    """Whether quantised numbers, or their sums, can have this type. Sizes and indices are int64."""
    if dtype is None or not (dtype.is_integer() or dtype.is_floating_point()):
        return False
    return dtype.bitwidth <= (32 if dtype.is_integer() else 8)


def is_quantized(value: ir.Value | None) -> bool:
    """Whether the graph makes these levels from floats, with nothing but levels in between."""
    if value is None or not is_level_type(value.dtype):
        return False
    makers = (levels.producer() for levels in upstream([value], _level_inputs) if levels.index() == 0)
    return any(node is not None and node.op_type in _QUANTIZERS for node in makers)


def _level_inputs(node: ir.Node) -> list[ir.Value]:
    inputs = node.inputs[:1] if node.op_type.startswith("Gather") else node.inputs
    return [x for x in inputs if x is not None and is_level_type(x.dtype) and node.op_type not in _QUANTIZERS]


def gradient_type(value: ir.Value) -> ir.DataType | None:
    return ir.DataType.FLOAT if is_quantized(value) else value.dtype
