"""Tensors that hold one known number throughout."""

from __future__ import annotations

import operator
from collections.abc import Callable

import onnx_ir as ir

from onnx_poolgrad.graph import traits
from onnx_poolgrad.graph.facts import is_float
from onnx_poolgrad.graph.known_values import constant
from onnx_poolgrad.graph.nodes import optional_input

_ARITHMETIC: dict[str, Callable[[float, float], float]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Sub": operator.sub,
}
# The other moving operators would lead to whole weights, which are slow to compare.
_KEEPING_ITEMS = traits.VIEWS | traits.REPEATING


def fill_of(value: ir.Value | None, is_fixed: bool = False, depth: int = 3) -> float | None:
    """The number, whatever the tensor's size; None if it is not known to hold just one.

    If the value `is_fixed`, as one is that no gradient reaches, any stored tensor counts as known.
    """
    while value is not None:
        stored = value.const_value if is_fixed else None
        if (known := constant(value) if stored is None else stored.numpy()) is not None:
            return float(known.flat[0]) if known.size and (known == known.flat[0]).all() else None
        if (node := value.producer()) is None or node.domain:
            return None
        if node.op_type == "ConstantOfShape":
            fill = node.attributes.get_tensor("value")
            return 0.0 if fill is None else float(fill.numpy().item())
        if node.op_type in _ARITHMETIC and depth:
            first, second = (fill_of(operand, is_fixed, depth - 1) for operand in node.inputs)
            return None if first is None or second is None else _ARITHMETIC[node.op_type](first, second)
        is_float_cast = node.op_type in traits.CASTS and is_float(value)
        value = optional_input(node, 0) if is_float_cast or node.op_type in _KEEPING_ITEMS else None
    return None
