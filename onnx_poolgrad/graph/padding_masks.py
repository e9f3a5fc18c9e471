"""The attention mask behind a GroupQueryAttention, which itself is told only how many tokens each row has."""

from __future__ import annotations

import onnx_ir as ir

from onnx_poolgrad.graph.domains import MICROSOFT
from onnx_poolgrad.graph.known_values import constant_list
from onnx_poolgrad.graph.nodes import attributes, op_key, optional_input

GROUPED_ATTENTION = (MICROSOFT, "GroupQueryAttention")
_KEEP_THE_NUMBERS = {("", op) for op in ("Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")}
_MINUS_ONE = {("", "Sub"): [1], ("", "Add"): [-1]}


def padding_mask(attention: ir.Node) -> ir.Value | None:
    """The [batch, time] mask, where the node's `seqlens_k` is the sum of its rows less one."""
    less = _maker(optional_input(attention, 5))
    if (
        less is None
        or op_key(less) not in _MINUS_ONE
        or constant_list(less.inputs[1]) != _MINUS_ONE[op_key(less)]
    ):
        return None
    total = _maker(less.inputs[0])
    if total is None or op_key(total) != ("", "ReduceSum"):
        return None
    mask, axes = total.inputs[0], constant_list(optional_input(total, 1)) or attributes(total).get("axes", ())
    is_matrix = mask is not None and mask.shape is not None and len(mask.shape) == 2
    return mask if is_matrix and list(axes) in ([1], [-1]) else None


def _maker(value: ir.Value | None) -> ir.Node | None:
    node = value.producer() if value else None
    return _maker(node.inputs[0]) if node is not None and op_key(node) in _KEEP_THE_NUMBERS else node
