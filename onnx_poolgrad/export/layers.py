"""Finds the stored weight behind a dense or convolutional layer."""

from __future__ import annotations

from collections.abc import Collection

import onnx_ir as ir

from onnx_poolgrad.autodiff.detaching import is_detach
from onnx_poolgrad.graph import traits
from onnx_poolgrad.graph.nodes import attributes, optional_input

_REARRANGING = traits.CASTS | traits.VIEWS | {"Slice", "Split", "Transpose"}


def stored_source(value: ir.Value | None, also_through: Collection[str] = ()) -> ir.Value | None:
    """The stored tensor whose items a value holds, in whatever order or type."""
    while value is not None and (node := value.producer()) is not None:
        is_passed = node.op_type in _REARRANGING or node.op_type in also_through
        value = optional_input(node, 0) if is_passed else None
    return value if value is not None and value.const_value is not None else None


def view_flips(node: ir.Node) -> bool | None:
    """Whether the node transposes a matrix or hands its input on as it lies; None if it does neither."""
    if node.domain or is_detach(node):
        return None
    if node.op_type == "Transpose" and (shape := node.outputs[0].shape) is not None and len(shape) == 2:
        return list(attributes(node).get("perm", (1, 0))) == [1, 0]
    return False if node.op_type in (*traits.CASTS, "Identity") else None


def is_flipped(value: ir.Value) -> bool | None:
    """Whether a value is its stored source transposed; None if it is more than a view of that."""
    flipped = False
    while (node := value.producer()) is not None:
        if (flips := view_flips(node)) is None or node.inputs[0] is None:
            return None
        value, flipped = node.inputs[0], flipped != flips
    return flipped


def weight_inputs(node: ir.Node) -> tuple[int, ...]:
    """The inputs at which one of ONNX's own layers may read its weight."""
    if node.domain or node.op_type not in traits.PRODUCTS:
        return ()
    return (1,) if node.op_type in traits.CONVOLUTIONS else (1, 0)


def output_axis(layer: ir.Node, index: int) -> int:
    """The axis of the layer's input `index`, a weight, along which the layer's outputs lie."""
    if layer.op_type in (*traits.CONVOLUTIONS, "FusedConv"):
        return int(layer.op_type == "ConvTranspose")
    return index ^ int(bool(attributes(layer).get("transB" if index else "transA")))
