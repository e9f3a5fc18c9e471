"""Tensors that hold one known number throughout."""

from __future__ import annotations

import onnx_ir as ir

from onnx_poolgrad.graph.known_values import constant
from onnx_poolgrad.graph.nodes import optional_input

_KEEPING_ITEMS = ("Expand", "Identity", "Reshape", "Squeeze", "Tile", "Unsqueeze")


def fill_of(value: ir.Value | None) -> float | None:
    """The number, whatever the tensor's size; None if it is not known to hold just one."""
    while value is not None:
        if (known := constant(value)) is not None:
            return float(known.flat[0]) if known.size and (known == known.flat[0]).all() else None
        if (node := value.producer()) is None or node.domain:
            return None
        if node.op_type == "ConstantOfShape":
            fill = node.attributes.get_tensor("value")
            return 0.0 if fill is None else float(fill.numpy().item())
        is_float_cast = node.op_type.startswith("Cast") and value.dtype and value.dtype.is_floating_point()
        value = optional_input(node, 0) if is_float_cast or node.op_type in _KEEPING_ITEMS else None
    return None
