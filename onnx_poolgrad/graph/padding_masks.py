"""The attention mask behind a GroupQueryAttention, which itself is told only how many tokens each row has."""

from __future__ import annotations

import onnx_ir as ir

from onnx_poolgrad.graph import traits
from onnx_poolgrad.graph.domains import MICROSOFT
from onnx_poolgrad.graph.facts import dims_of, reduced_axes
from onnx_poolgrad.graph.matching import match, op, past
from onnx_poolgrad.graph.nodes import optional_input

GROUPED_ATTENTION = (MICROSOFT, "GroupQueryAttention")
_RETYPED = op(traits.VIEWS | {"Cast"}, "x")
_TOTAL = past(_RETYPED, op.ReduceSum("mask").named("total"))
_LAST_PLACE = past(_RETYPED, op.Sub(_TOTAL, 1) | op.Add(_TOTAL, -1))


def padding_mask(attention: ir.Node) -> ir.Value | None:
    """The [batch, time] mask, where the node's `seqlens_k` is the sum of its rows less one."""
    if not (found := match(_LAST_PLACE, optional_input(attention, 5))):
        return None
    mask = found["mask"]
    return mask if len(dims_of(mask)) == 2 and reduced_axes(found.node("total")) == [1] else None
