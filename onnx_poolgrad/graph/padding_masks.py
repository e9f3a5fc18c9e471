"""The attention mask behind a GroupQueryAttention, which itself is told only how many tokens each row has."""

from __future__ import annotations

import onnx_ir as ir

from onnx_poolgrad.graph import traits
from onnx_poolgrad.graph.builder import Builder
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


def padding_last(b: Builder, real: ir.Value) -> tuple[ir.Value, ir.Value]:
    """Where each token goes when a row's padding is moved to its end, and which token each place gets.

    `real` is int64 [batch, time], with 1 for a token and 0 for padding.
    """
    numbers = b.Expand(b.arange(b.size(real, 1)), b.shape(real))
    earlier, count = b.CumSum(real, 1, exclusive=1), b.ReduceSum(real, [1])
    ranks = b.shaped_like(b.Where(b.Equal(real, 1), earlier, b.Add(count, b.Sub(numbers, earlier))), real)
    return ranks, b.ScatterElements(real, ranks, numbers, axis=1)


def without_padding(b: Builder, tokens: ir.Value) -> tuple[ir.Value, ir.Value]:
    """A GroupQueryAttention's `seqlens_k` and `total_sequence_length` for rows in which all tokens count."""
    total = b.cast(b.scalar(b.size(tokens, 1)), ir.DataType.INT32)
    return b.Expand(b.Sub(total, 1), [b.size(tokens, 0)]), total


def has_no_padding(attention: ir.Node) -> bool:
    """Whether each row has as many keys as the longest."""
    found = match(op.Expand(op.Sub("total", 1)), optional_input(attention, 5))
    return found is not None and found["total"] is optional_input(attention, 6)
