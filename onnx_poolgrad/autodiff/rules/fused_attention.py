"""onnxruntime's Attention and MultiHeadAttention, as its CPU provider computes them."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import onnx_ir as ir

from onnx_poolgrad.autodiff.registry import Forward
from onnx_poolgrad.autodiff.rules.common import plus
from onnx_poolgrad.autodiff.rules.composite import fused
from onnx_poolgrad.autodiff.rules.quantized_products import scaled_product
from onnx_poolgrad.errors import UnsupportedError
from onnx_poolgrad.graph.attention import after_past, by_heads, heads_joined, scaled_scores
from onnx_poolgrad.graph.builder import Builder, Size
from onnx_poolgrad.graph.nodes import dtype_of, rank_of
from onnx_poolgrad.operators.guards import checked

_INT64 = ir.DataType.INT64
_SHARED = ("num_heads", "scale", "unidirectional", "mask_filter_value")


def parts(b: Builder, x: ir.Value, widths: Sequence[Size]) -> tuple[ir.Value, ...]:
    return b.multi("Split", x, list(widths), outputs=len(widths), axis=-1)


def scores_of(b: Builder, n: Forward, query: ir.Value, key: ir.Value) -> ir.Value:
    return scaled_scores(b, query, key, n.attributes.get("scale") or None)


def has_present(n: Forward) -> bool:
    """Without that output the kernels have nowhere to join a past to the new keys, and read stray memory."""
    return len(n.outputs) > 1 and bool(n.outputs[1].name)


def lowest(b: Builder, like: ir.Value) -> ir.Value:
    return b.constant_like(dtype_of(like).min, like)


def _unpadded(b: Builder, mask: ir.Value, batch: Size, length: Size) -> ir.Value:
    """Whether each key counts, in a shape that broadcasts against the scores."""
    if rank_of(mask) in (2, 3):
        return b.Unsqueeze(b.Greater(mask, 0), [1, 2][: 4 - rank_of(mask)])
    if rank_of(mask) != 1:
        raise UnsupportedError("its mask must have one to three axes")
    # The rows' ends, and then perhaps their starts. Of a longer mask, meant for CUDA, only the ends are read.
    has_starts = b.Equal(b.scalar(b.size(mask, 0)), b.scalar(2 * batch))
    bounds = b.Pad(b.cast(mask, _INT64), [0, batch])
    ends, starts = (b.reshape(b.Slice(bounds, [i * batch], [(i + 1) * batch]), [-1, 1, 1, 1]) for i in (0, 1))
    keys = b.arange(length)
    return b.And(b.Less(keys, ends), b.Not(b.Less(keys, b.Where(has_starts, starts, 0))))


def _attend(
    b: Builder,
    n: Forward,
    operands: Sequence[ir.Value],
    past: Sequence[ir.Value],
    mask: ir.Value | None,
    bias: ir.Value | None,
) -> list[ir.Value]:
    """The result, and all keys and values. The operands are [batch, heads, time, size]."""
    query, key, value = operands
    key, value = after_past(b, past, key, value)
    scores, length = scores_of(b, n, query, key), b.size(key, 2)
    zero, penalty = b.constant_like(0, scores), None
    if mask is not None:
        filler = b.constant_like(n.attributes.get("mask_filter_value", -10000.0), scores)
        penalty = b.Where(_unpadded(b, mask, b.size(query, 0), length), zero, filler)
    if n.attributes.get("unidirectional") == 1:
        steps, before = b.size(query, 2), b.size(past[0], 2) if past else 0
        rows = b.Unsqueeze(b.arange(steps), [1])
        # The last query sees every key, even where there are more keys than queries.
        is_earlier = b.Or(b.Less(b.arange(length), b.Add(rows, before + 1)), b.Equal(rows, steps - 1))
        penalty = b.Where(is_earlier, penalty or zero, lowest(b, scores))
    weights = b.Softmax(plus(b, plus(b, scores, bias), penalty), axis=-1)
    return [heads_joined(b, b.MatMul(weights, value)), key, value]


def _attend_to_itself(
    b: Builder, n: Forward, projected: ir.Value, past: ir.Value | None, *masks: ir.Value | None
) -> list[ir.Value]:
    widths = n.attributes.get("qkv_hidden_sizes") or [b.size(projected, 2) // 3] * 3
    operands = [by_heads(b, part, n.attributes["num_heads"]) for part in parts(b, projected, widths)]
    y, *present = _attend(b, n, operands, [b.Gather(past, index) for index in (0, 1)] if past else [], *masks)
    if not has_present(n) or len(set(n.attributes.get("qkv_hidden_sizes", ()))) > 1:
        return [y]
    return [y, b.Concat(*(b.Unsqueeze(part, [0]) for part in present), axis=0)]


@fused("Attention", inputs=6, attributes=(*_SHARED, "qkv_hidden_sizes"))
def _attention(b: Builder, n: Forward) -> list[ir.Value]:
    projected = plus(b, b.MatMul(n.x, n.input(1)), n.optional(2))
    return _attend_to_itself(b, n, projected, n.optional(4), n.optional(3), n.optional(5))


@fused("QAttention", inputs=9, attributes=_SHARED, settings=[3, 4], takes_levels=True)
def _quantized_attention(b: Builder, n: Forward) -> list[ir.Value]:
    scale = b.Mul(n.input(3), n.input(4))
    projected = plus(b, scaled_product(b, n.x, n.input(1), scale, n.optional(6), n.optional(7)), n.input(2))
    return _attend_to_itself(b, n, projected, n.optional(8), n.optional(5), None)


@fused("MultiHeadAttention", inputs=8, attributes=_SHARED)
def _multi_head(b: Builder, n: Forward) -> list[ir.Value]:
    heads, bias, given = n.attributes["num_heads"], n.optional(3), [x for x in n.inputs[:3] if x]
    if len(given) < 3:
        raise UnsupportedError("it has a rule only for a query, a key and a value that are not packed")
    width = b.size(n.x, 2)
    cuts = itertools.pairwise([0, width, 2 * width, 2**62])
    # Keys and values that come in heads are an earlier step's, and have their bias already.
    operands = [
        x if rank_of(x) == 4 else by_heads(b, plus(b, x, bias and b.Slice(bias, [start], [end])), heads)
        for x, (start, end) in zip(given, cuts, strict=True)
    ]
    past = [x for x in n.inputs[6:8] if x]
    if past and (rank_of(given[1]) == 4 or not has_present(n)) and (stored := b.size(past[0], 2)) != 0:
        if isinstance(stored, int):
            raise UnsupportedError(
                "onnxruntime reads its past only with present outputs, and keys of three axes"
            )
        operands[0] = b.shaped_like(
            checked(b, operands[0], [b.vector([stored])], "past_must_be_empty"), operands[0]
        )
    return _attend(b, n, operands, past, n.optional(4), n.optional(5))
