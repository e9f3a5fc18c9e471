"""Integers that stand for real numbers. Unlike other integers they take a gradient, in float32."""

from __future__ import annotations

import functools

import onnx_ir as ir

from onnx_poolgrad.graph.nodes import optional_input

_QUANTIZERS = ("DynamicQuantizeLinear", "QuantizeLinear")


@functools.cache
def is_level_type(dtype: ir.DataType | None) -> bool:
    """Whether quantised numbers, or their sums, can have this type. Sizes and indices are int64."""
    if dtype is None or not (dtype.is_integer() or dtype.is_floating_point()):
        return False
    return dtype.bitwidth <= (32 if dtype.is_integer() else 8)


def is_quantized(value: ir.Value | None) -> bool:
    """Whether the graph makes these levels from floats, with nothing but levels in between."""
    pending, seen = [value], set()
    while pending:
        current = pending.pop()
        if current is None or not is_level_type(current.dtype) or current in seen:
            continue
        seen.add(current)
        if (node := current.producer()) is None:
            continue
        if node.op_type not in _QUANTIZERS:
            pending.extend([optional_input(node, 0)] if node.op_type.startswith("Gather") else node.inputs)
        elif current is node.outputs[0]:
            return True
    return False


def gradient_type(value: ir.Value) -> ir.DataType | None:
    return ir.DataType.FLOAT if is_quantized(value) else value.dtype
