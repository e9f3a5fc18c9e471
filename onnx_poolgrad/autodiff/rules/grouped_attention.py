"""onnxruntime's GroupQueryAttention, as its CPU provider computes it.

That kernel takes padding only on the right. Where the graph shows the mask, padding may lie anywhere.
"""

from __future__ import annotations

from typing import NamedTuple

import onnx_ir as ir

from onnx_poolgrad.autodiff.registry import Forward
from onnx_poolgrad.autodiff.rules.common import plus
from onnx_poolgrad.autodiff.rules.composite import fused
from onnx_poolgrad.autodiff.rules.fused_attention import has_present, lowest, parts, scores_of
from onnx_poolgrad.autodiff.rules.fused_layers import rms_norm
from onnx_poolgrad.errors import UnsupportedError
from onnx_poolgrad.graph.attention import for_each_head, heads_joined, rotated, soft_capped
from onnx_poolgrad.graph.builder import Builder, Size
from onnx_poolgrad.graph.domains import DOMAIN
from onnx_poolgrad.graph.facts import dims_of
from onnx_poolgrad.graph.matching import look_through
from onnx_poolgrad.graph.nodes import is_used
from onnx_poolgrad.graph.padding_masks import has_no_padding, padding_last, padding_mask
from onnx_poolgrad.operators.attention import SWAP_TIME_AND_HEADS
from onnx_poolgrad.operators.guards import checked

_INT64 = ir.DataType.INT64


class _Cache(NamedTuple):
    """Where the tokens lie among all keys. Each tensor has a row for each sample."""

    length: Size
    is_prompt: ir.Value
    totals: ir.Value
    """How many keys count."""
    kept: ir.Value
    """How many of them come from the past."""
    places: ir.Value
    """Each new token's place."""
    order: ir.Value | None
    """The new tokens' numbers by place, where padding may have moved them."""


@fused(
    "GroupQueryAttention",
    inputs=16,
    attributes=(
        *("num_heads", "kv_num_heads", "scale", "causal", "local_window_size", "softcap", "smooth_softmax"),
        *("do_rotary", "rotary_interleaved", "qk_norm_epsilon"),
    ),
    settings=[7, 8, 12, 13],
)
def _grouped(b: Builder, n: Forward) -> list[ir.Value]:
    heads, shared = n.attributes["num_heads"], n.attributes["kv_num_heads"]
    counts, given = (heads, shared, shared), [x for x in n.inputs[:3] if x]
    if len(given) == 1:
        given = list(parts(b, n.x, [b.size(n.x, 2) // sum(counts) * count for count in counts]))
    if n.optional(12) is not None or n.optional(13) is not None:
        raise UnsupportedError("its cache is quantised")
    query, key, value = (_in_heads(b, x, count) for x, count in zip(given, counts, strict=True))
    if n.optional(14) is not None:
        epsilon = n.attributes.get("qk_norm_epsilon", 1e-6)
        query, key = (rms_norm(b, x, n.input(index), epsilon)[0] for x, index in ((query, 14), (key, 15)))
    if _is_plain_prompt(n, query):
        return [_on_prompt(b, n, query, key, value)]
    query, key, value = (b.transpose(x, SWAP_TIME_AND_HEADS) for x in (query, key, value))
    cache = _lay_out(b, n, b.size(query, 2), b.size(key, 2))
    if n.attributes.get("do_rotary") == 1:
        turns = _turns(b, n, cache)
        query = _turned(b, n, query, turns)
        key = _turned(b, n, key, b.Slice(turns, [0], [b.size(key, 2)], [1]))
    if n.optional(3) is not None:
        key, value = _cached(b, cache, n.input(3), key), _cached(b, cache, n.input(4), value)
    elif cache.order is not None:
        key, value = _picked(b, key, 2, cache.order), _picked(b, value, 2, cache.order)
    weights = _weights(b, n, scores_of(b, n, query, for_each_head(b, key, heads // shared)), cache)
    return [heads_joined(b, b.MatMul(weights, for_each_head(b, value, heads // shared))), key, value]


def _in_heads(b: Builder, x: ir.Value, heads: int) -> ir.Value:
    """[batch, time, heads, size]"""
    return b.Reshape(x, [0, 0, heads, b.size(x, 2) // heads])


def _is_plain_prompt(n: Forward, query: ir.Value) -> bool:
    """Whether it is causal attention among the new tokens alone, with no padding before any."""
    given = n.attributes
    has_extras = (
        any(n.optional(index) is not None for index in (3, 9, 10, 11)) or given.get("smooth_softmax") == 1
    )
    is_causal = given.get("causal", 1) and given.get("local_window_size") != 0
    is_simple = is_causal and not has_extras and not any(map(is_used, n.outputs[1:]))
    return is_simple and has_no_padding(n.node) and isinstance(dims_of(query)[3], int)


def _on_prompt(b: Builder, n: Forward, *operands: ir.Value) -> ir.Value:
    query, key, value = map(b.widened, operands)
    size, window = dims_of(query)[3], n.attributes.get("local_window_size", -1)
    assert isinstance(size, int)
    if n.attributes.get("do_rotary") == 1:
        # From what all layers read, so that they can share their tables.
        places = b.Range(0, b.Reshape(b.cast(look_through(n.input(6), ["Cast"]), _INT64), b.vector([])), 1)
        cos, sin = (b.widened(b.Gather(n.input(index), places)) for index in (7, 8))
        is_interleaved = n.attributes.get("rotary_interleaved") == 1
        if is_interleaved or dims_of(cos)[1] != size / 2:
            turned = (
                rotated(b, b.transpose(x, SWAP_TIME_AND_HEADS), [cos, sin], is_interleaved)
                for x in (query, key)
            )
            query, key = (b.transpose(x, SWAP_TIME_AND_HEADS) for x in turned)
        else:
            tables = [
                b.Unsqueeze(b.Concat(*halves, axis=1), [0, 2])
                for halves in ((cos, cos), (b.Mul(sin, -1), sin))
            ]
            query, key = (b.op("Rotation", x, *tables, domain=DOMAIN) for x in (query, key))
    y, _ = b.multi(
        "FusedAttention",
        *(query, key, value, b.absent(query), b.constant([])),
        outputs=2,
        domain=DOMAIN,
        scale=float(n.attributes.get("scale") or size**-0.5),
        softcap=max(n.attributes.get("softcap", 0.0), 0.0) or None,
        causal=1,
        left_window_size=window - 1 if window > 0 else None,
        time_first=1,
    )
    return b.cast_like(b.Reshape(y, [0, 0, n.attributes["num_heads"] * size]), operands[0])


def _lay_out(b: Builder, n: Forward, steps: Size, new_keys: Size) -> _Cache:
    longest = b.as_size(n.input(6))
    totals = b.Reshape(b.Add(b.cast(n.input(5), _INT64), 1), [-1, 1])
    ranks, order = b.arange(steps), None
    if (mask := padding_mask(n.node)) is not None:
        # Some graphs give the longest row's length here, which is less where all rows are padded.
        longest = b.maximum(longest, steps)
        ranks, order = padding_last(b, _real_tokens(b, mask, steps))
    is_prompt = b.Equal(b.scalar(longest), b.scalar(steps))
    before = b.Where(is_prompt, 0, b.Sub(totals, steps))
    # A layer without keys of its own reads those of another layer, which come whole as its past.
    kept = b.Where(b.Equal(b.scalar(new_keys), 0), totals, before)
    stored = 0 if (past := n.optional(3)) is None else b.size(past, 2)

    is_ragged = b.Not(b.Equal(totals, b.ReduceMax(totals)))
    faults = (
        b.Less(before, 0),
        b.Greater(kept, stored if has_present(n) else 0),
        # Then the lengths do not tell whether the padding is in the cache or in the new tokens.
        b.And(is_ragged, b.And(b.Not(is_prompt), b.Greater(b.scalar(steps), 1))),
    )
    counted = [b.ReduceSum(b.Reshape(b.cast(fault, _INT64), [-1])) for fault in faults]
    before = checked(b, before, counted, "lengths_do_not_fit_the_cache")
    length = steps if past is None else b.maximum(longest, stored)
    return _Cache(length, is_prompt, totals, kept, b.Add(before, ranks), order)


def _real_tokens(b: Builder, mask: ir.Value, steps: Size) -> ir.Value:
    """1 for a token and 0 for padding, as int64 [batch, steps].

    A mask of another width covers a cache too, and does not show where the new tokens lie. All count then.
    """
    flags = b.Slice(
        b.Pad(b.cast(b.cast(mask, ir.DataType.BOOL), _INT64), [0, 0, 0, steps]), [0], [steps], [1]
    )
    is_whole = b.Equal(b.scalar(b.size(mask, 1)), b.scalar(steps))
    return b.reshape(b.Where(is_whole, flags, 1), [b.size(mask, 0), steps])


def _turns(b: Builder, n: Forward, cache: _Cache) -> ir.Value:
    """The rows of the rotary tables. A prompt counts on from the first of the position ids."""
    if (listed := n.optional(9)) is None:
        return cache.places
    batch, steps = b.sizes(cache.places, 2)
    own = b.Where(cache.is_prompt, 0, b.reshape(b.arange(batch * steps), [batch, steps]))
    return b.Add(b.Gather(b.Reshape(listed, [-1]), own), b.Where(cache.is_prompt, cache.places, 0))


def _turned(b: Builder, n: Forward, x: ir.Value, turns: ir.Value) -> ir.Value:
    angles = [b.Gather(n.input(index), turns) for index in (7, 8)]
    return rotated(b, x, angles, n.attributes.get("rotary_interleaved") == 1)


def _picked(b: Builder, x: ir.Value, axis: int, sources: ir.Value) -> ir.Value:
    """Each sample's own choice of places along an axis."""
    order, sizes = [0, 1, 2, 3], b.sizes(x, 4)
    order[1], order[axis] = axis, 1
    sizes[axis] = b.size(sources, 1)
    rows = b.GatherND(b.Transpose(x, perm=order), b.Unsqueeze(sources, [2]), batch_dims=1)
    return b.Transpose(b.reshape(rows, [sizes[place] for place in order]), perm=order)


def _cached(b: Builder, cache: _Cache, past: ir.Value, new: ir.Value) -> ir.Value:
    """The steps of each row's past that are kept, then the new ones, then zeros."""
    stored, steps, places = b.size(past, 2), b.size(new, 2), b.arange(cache.length)
    joined = b.Pad(b.Concat(past, new, axis=2), [0, 0, 0, 0, 0, 0, 1, 0])
    later = b.Max(b.Sub(places, cache.kept), 0)
    if cache.order is not None:
        later = _reordered(b, cache.order, later)
    sources = b.Where(b.Less(places, cache.kept), places, b.Add(b.Min(later, steps), stored))
    return _picked(b, joined, 2, b.reshape(sources, [b.size(new, 0), cache.length]))


def _reordered(b: Builder, order: ir.Value, places: ir.Value) -> ir.Value:
    """The token that each place gets. Places beyond the new tokens stay."""
    last = b.size(order, 1) - 1
    return b.Where(b.Greater(places, last), places, b.GatherElements(order, b.Min(places, last), axis=1))


def _weights(b: Builder, n: Forward, scores: ir.Value, cache: _Cache) -> ir.Value:
    batch, heads, steps, length = b.sizes(scores)
    places, totals = b.Unsqueeze(cache.places, [1, 3]), b.Unsqueeze(cache.totals, [2, 3])
    keys, scores = b.arange(length), soft_capped(b, scores, n.attributes.get("softcap", 0))
    if (bias := n.optional(10)) is not None:
        bias = b.Pad(bias, [0] * 7 + [length - b.size(bias, 3)])
        if cache.order is not None:
            columns = _reordered(b, cache.order, b.Expand(keys, [batch, 1]))
            bias = _picked(b, b.Expand(bias, [batch, 1, 1, 1]), 3, columns)
        scores = plus(b, scores, bias)
    seen = b.Less(keys, totals)
    if n.attributes.get("causal", 1):
        seen = b.And(seen, b.Less(keys, b.Add(places, 1)))
    if (window := n.attributes.get("local_window_size", -1)) >= 0:
        seen = b.And(seen, b.Greater(keys, b.Sub(b.Min(places, b.Sub(totals, 1)), window)))
    scores = plus(b, scores, b.Where(seen, 0, lowest(b, scores)))
    sink = n.optional(11)
    if sink is None and n.attributes.get("smooth_softmax") != 1:
        weights = b.Softmax(scores, axis=-1)
    else:
        extra = b.constant_like(0, scores) if sink is None else b.Reshape(sink, [-1, 1, 1])
        widened = b.Softmax(b.Concat(scores, b.Expand(extra, [batch, heads, steps, 1]), axis=3), axis=-1)
        weights = b.shaped_like(b.Slice(widened, [0], [-1], [3]), scores)
    return weights if window else b.Mul(weights, 0)
