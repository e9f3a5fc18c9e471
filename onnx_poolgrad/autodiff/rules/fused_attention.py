"""onnxruntime's attention operators, as its CPU provider computes them."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import onnx_ir as ir

from onnx_poolgrad.autodiff.registry import Forward
from onnx_poolgrad.autodiff.rules.common import plus
from onnx_poolgrad.autodiff.rules.composite import fused
from onnx_poolgrad.autodiff.rules.quantized_products import scaled_product
from onnx_poolgrad.builder import Builder, Size
from onnx_poolgrad.errors import UnsupportedError
from onnx_poolgrad.graph.attention import (
    after_past,
    by_heads,
    count_to,
    for_each_head,
    heads_joined,
    rotated,
    scaled_scores,
    soft_capped,
)
from onnx_poolgrad.graph.nodes import dtype_of, rank_of

_INT64 = ir.DataType.INT64
_SHARED = ("num_heads", "scale", "unidirectional", "mask_filter_value")


def _parts(b: Builder, x: ir.Value, widths: Sequence[Size]) -> tuple[ir.Value, ...]:
    return b.multi("Split", x, list(widths), outputs=len(widths), axis=-1)


def _scores(b: Builder, n: Forward, query: ir.Value, key: ir.Value) -> ir.Value:
    return scaled_scores(b, query, key, n.attributes.get("scale") or None)


def _lowest(b: Builder, like: ir.Value) -> ir.Value:
    return b.constant_like(dtype_of(like).min, like)


def _unpadded(b: Builder, mask: ir.Value, batch: Size, length: Size) -> ir.Value:
    """Whether each key counts, in a shape that broadcasts against the scores."""
    if rank_of(mask) in (2, 3):
        return b.Unsqueeze(b.Greater(mask, 0), [1, 2][: 4 - rank_of(mask)])
    if rank_of(mask) != 1:
        raise UnsupportedError("its mask must have one to three axes")
    # The rows' ends, and then perhaps their starts.
    bounds = b.Pad(b.cast(mask, _INT64), [0, batch])
    ends, starts = (b.reshape(b.Slice(bounds, [i * batch], [(i + 1) * batch]), [-1, 1, 1, 1]) for i in (0, 1))
    return b.And(b.Less(count_to(b, length), ends), b.GreaterOrEqual(count_to(b, length), starts))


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
    scores, length = _scores(b, n, query, key), b.size(key, 2)
    zero, penalty = b.constant_like(0, scores), None
    if mask is not None:
        filler = b.constant_like(n.attributes.get("mask_filter_value", -10000.0), scores)
        penalty = b.Where(_unpadded(b, mask, b.size(query, 0), length), zero, filler)
    if n.attributes.get("unidirectional"):
        steps, before = b.size(query, 2), b.size(past[0], 2) if past else 0
        rows = b.Unsqueeze(count_to(b, steps), [1])
        # The last query sees every key, even where there are more keys than queries.
        is_earlier = b.Or(b.LessOrEqual(count_to(b, length), b.Add(rows, before)), b.Equal(rows, steps - 1))
        penalty = b.Where(is_earlier, penalty or zero, _lowest(b, scores))
    weights = b.Softmax(plus(b, plus(b, scores, bias), penalty), axis=-1)
    return [heads_joined(b, b.MatMul(weights, value)), key, value]


def _attend_to_itself(
    b: Builder, n: Forward, projected: ir.Value, past: ir.Value | None, *masks: ir.Value | None
) -> list[ir.Value]:
    widths = n.attributes.get("qkv_hidden_sizes") or [b.size(projected, 2) // 3] * 3
    operands = [by_heads(b, part, n.attributes["num_heads"]) for part in _parts(b, projected, widths)]
    y, *present = _attend(b, n, operands, [b.Gather(past, index) for index in (0, 1)] if past else [], *masks)
    if len(n.outputs) == 1 or not n.outputs[1].name:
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
    return _attend(b, n, operands, [x for x in n.inputs[6:8] if x], n.optional(4), n.optional(5))


def _cached(b: Builder, past: ir.Value, new: ir.Value, before: ir.Value, length: Size) -> ir.Value:
    """The first `before` steps of each row's past, then the new ones, then zeros."""
    stored, steps, places = b.size(past, 2), b.size(new, 2), count_to(b, length)
    joined = b.Pad(b.Concat(past, new, axis=2), [0, 0, 0, 0, 0, 0, 1, 0])
    later = b.Add(b.Min(b.Sub(places, before), steps), stored)
    sources = b.Unsqueeze(b.Where(b.Less(places, before), places, later), [2])
    rows = b.GatherND(b.Transpose(joined, perm=[0, 2, 1, 3]), sources, batch_dims=1)
    batch, heads, _, size = b.sizes(new)
    return b.Transpose(b.reshape(rows, [batch, length, heads, size]), perm=[0, 2, 1, 3])


@fused(
    "GroupQueryAttention",
    inputs=12,
    attributes=(
        *("num_heads", "kv_num_heads", "scale", "causal", "local_window_size", "softcap", "smooth_softmax"),
        *("do_rotary", "rotary_interleaved", "qk_norm_epsilon"),
    ),
    settings=[7, 8],
)
def _grouped(b: Builder, n: Forward) -> list[ir.Value]:
    heads, shared = n.attributes["num_heads"], n.attributes["kv_num_heads"]
    counts, given = (heads, shared, shared), [x for x in n.inputs[:3] if x]
    if len(given) == 1:
        given = list(_parts(b, n.x, [b.size(n.x, 2) // sum(counts) * count for count in counts]))
    query, key, value = (by_heads(b, x, count) for x, count in zip(given, counts, strict=True))
    steps, (longest,) = b.size(query, 2), b.unpack(b.Reshape(b.cast(n.input(6), _INT64), [1]), 1)
    totals = b.Reshape(b.Add(b.cast(n.input(5), _INT64), 1), [-1, 1])
    is_prompt = b.Equal(b.scalar(longest), b.scalar(steps))
    before = b.Where(is_prompt, 0, b.Sub(totals, steps))
    places = b.Add(before, count_to(b, steps))
    if n.attributes.get("do_rotary"):
        turns = places
        if (listed := n.optional(9)) is not None:
            first = b.Gather(b.Reshape(listed, [-1]), 0)
            turns = b.Where(is_prompt, b.Add(places, first), listed)
        angles = [b.Gather(n.input(index), turns) for index in (7, 8)]
        query, key = (
            rotated(b, x, angles, n.attributes.get("rotary_interleaved") == 1) for x in (query, key)
        )
    if (past := n.optional(3)) is not None:
        length = b.maximum(longest, b.size(past, 2))
        key, value = _cached(b, past, key, before, length), _cached(b, n.input(4), value, before, length)
    scores = _scores(b, n, query, for_each_head(b, key, heads // shared))
    weights = _grouped_weights(b, n, scores, b.Unsqueeze(places, [1, 3]), b.Unsqueeze(totals, [2, 3]))
    return [heads_joined(b, b.MatMul(weights, for_each_head(b, value, heads // shared))), key, value]


def _grouped_weights(
    b: Builder, n: Forward, scores: ir.Value, places: ir.Value, totals: ir.Value
) -> ir.Value:
    batch, heads, steps, length = b.sizes(scores)
    scores = soft_capped(b, scores, n.attributes.get("softcap", 0))
    if (bias := n.optional(10)) is not None:
        scores = plus(b, scores, b.Pad(bias, [0] * 7 + [length - b.size(bias, 3)]))
    keys = count_to(b, length)
    seen = b.Less(keys, totals)
    if n.attributes.get("causal", 1):
        seen = b.And(seen, b.LessOrEqual(keys, places))
    if (window := n.attributes.get("local_window_size", -1)) >= 0:
        seen = b.And(seen, b.Greater(keys, b.Sub(b.Min(places, b.Sub(totals, 1)), window)))
    scores = plus(b, scores, b.Where(seen, 0, _lowest(b, scores)))
    sink = n.optional(11)
    if sink is None and n.attributes.get("smooth_softmax") != 1:
        return b.Softmax(scores, axis=-1)
    extra = b.constant_like(0, scores) if sink is None else b.Reshape(sink, [-1, 1, 1])
    widened = b.Softmax(b.Concat(scores, b.Expand(extra, [batch, heads, steps, 1]), axis=3), axis=-1)
    return b.shaped_like(b.Slice(widened, [0], [-1], [3]), scores)
