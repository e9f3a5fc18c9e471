"""Makes one vector for each sample from an encoder's result."""

from __future__ import annotations

import re
from collections.abc import Sequence

import onnx_ir as ir

from onnx_poolgrad.errors import UnsupportedError
from onnx_poolgrad.export.losses.axes import batch_axis
from onnx_poolgrad.export.losses.class_axes import last_layers_axis
from onnx_poolgrad.format.interface import name_of
from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.facts import dims_of, is_float, may_equal
from onnx_poolgrad.graph.nodes import dtype_of
from onnx_poolgrad.graph.walking import upstream

_KEEPING_MASK = re.compile(r"((\w*_)?(attention|attn|att|input|token)_?)?masks?", re.IGNORECASE)
_PADDING_MASK = re.compile(r"\w*key_padding_mask", re.IGNORECASE)
_LENGTHS = re.compile(r"(\w*_)?len(gth)?s?", re.IGNORECASE)


def preferred_embedding(candidates: Sequence[ir.Value]) -> ir.Value:
    """The vector that a model was trained to give, such as `sentence_embedding`, or else its first result."""
    pooled = (y for y in candidates if len(dims_of(y)) == 2 and "embed" in name_of(y).lower())
    return next(pooled, candidates[0])


def feature_axis(graph: ir.Graph, result: ir.Value) -> int:
    rank, batch = len(dims_of(result)), batch_axis(data_of(result), result)
    if rank < 2:
        raise UnsupportedError(
            f"{result.name!r} is not shown to hold a vector for each sample; name one with --prediction"
        )
    if rank == 2:
        return 1 - batch
    axis = last_layers_axis(graph, result)
    return axis if axis is not None and axis != batch else 2 if rank == 3 else 1


def mean_pooled(b: Builder, result: ir.Value, axis: int) -> ir.Value:
    """[batch, features] in at least float32: the mean over the pixels, or the tokens that are no padding."""
    data, rank = data_of(result), len(dims_of(result))
    batch = batch_axis(data, result)
    others = [other for other in range(rank) if other not in (batch, axis)]
    if rank != 3:
        return b.transpose(
            b.reduce("ReduceMean", b.widened(result), others), [0, 1] if batch < axis else [1, 0]
        )
    x = b.transpose(b.widened(result), [batch, *others, axis])
    if (counts := _tokens_that_count(b, data, result, x)) is None:
        return b.reduce("ReduceMean", x, [1])
    shares = b.Unsqueeze(b.cast(counts, dtype_of(x)), [2])
    return b.Div(b.reduce("ReduceSum", b.Mul(x, shares), [1]), b.Max(b.reduce("ReduceSum", shares, [1]), 1))


def data_of(result: ir.Value) -> list[ir.Value]:
    assert result.graph is not None
    read = set(upstream([result]))
    return [value for value in result.graph.inputs if value in read and not value.is_initializer()]


def _tokens_that_count(
    b: Builder, data: Sequence[ir.Value], result: ir.Value, x: ir.Value
) -> ir.Value | None:
    """Truth values [batch, time], if the net is told of padding. `x` is its result, with the batch first."""
    assert result.graph is not None
    # A net that takes each token alone has no use for its mask, but the mean has.
    unread = [value for value in result.graph.inputs if not value.uses() and not value.is_initializer()]
    masks = [value for value in data if "mask" in name_of(value).lower()]
    masks = masks or [value for value in unread if _KEEPING_MASK.fullmatch(name_of(value))]
    lengths = [v for v in data if _LENGTHS.fullmatch(name_of(v)) and len(dims_of(v)) == 1 and not is_float(v)]
    if not (found := masks or lengths):
        return None
    given, name, time = found[0], name_of(found[0]), dims_of(x)[1]
    # A net for sound has fewer frames in its result than the mask or the lengths speak of.
    sequences = [value for value in data if value is not given and len(dims_of(value)) > 1]
    is_aligned = any(time in dims_of(v)[:2] or not is_float(v) for v in sequences) and len(found) == 1
    if is_aligned and not masks:
        return b.Less(b.arange(b.size(x, 1)), b.Unsqueeze(b.cast(given, ir.DataType.INT64), [1]))
    if is_aligned and may_equal(dims_of(given), dims_of(x)[:2]):
        is_zero = b.Not(b.cast(given, ir.DataType.BOOL))
        if _PADDING_MASK.fullmatch(name):
            return is_zero
        if _KEEPING_MASK.fullmatch(name):
            return b.Not(is_zero)
    raise UnsupportedError(
        f"the graph does not show which items of {result.name!r} its input {name!r} marks as padding; "
        "pool it in the model, and name the result with --prediction"
    )
