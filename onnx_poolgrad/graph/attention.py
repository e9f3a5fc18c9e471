"""ONNX's Attention and RotaryEmbedding in simpler ops, and the steps that onnxruntime's own ops share.

The function bodies and the kernels for these two differ from release to release, so we use neither.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import onnx_ir as ir

from onnx_poolgrad.errors import ModelError
from onnx_poolgrad.graph.builder import Builder, Size
from onnx_poolgrad.graph.facts import Fact, fact_of
from onnx_poolgrad.graph.nodes import attributes, dtype_of, optional_input, rank_of, required_inputs
from onnx_poolgrad.graph.shape_inference import assume

_OPSET_OF_SHORT_MASKS = 24
_FARTHEST = 2**30  # WebGPU counts in 32 bits.


def by_heads(b: Builder, x: ir.Value, heads: Size) -> ir.Value:
    """From [batch, time, heads * size] to [batch, heads, time, size]."""
    batch, time, width = b.sizes(x, 3)
    return b.Transpose(b.reshape(x, [batch, time, heads, width // heads]), perm=[0, 2, 1, 3])


def heads_joined(b: Builder, x: ir.Value) -> ir.Value:
    return b.Reshape(b.Transpose(x, perm=[0, 2, 1, 3]), [0, 0, b.size(x, 1) * b.size(x, 3)])


def for_each_head(b: Builder, x: ir.Value, copies: Size) -> ir.Value:
    """Repeats each head of keys or values for the queries' heads that share it."""
    if copies == 1:
        return x
    batch, heads, length, size = b.sizes(x, 4)
    repeated = b.Expand(b.Unsqueeze(x, [2]), [batch, heads, copies, length, size])
    return b.reshape(repeated, [batch, heads * copies, length, size])


def scaled_scores(b: Builder, query: ir.Value, key: ir.Value, scale: float | None) -> ir.Value:
    """The keys take the scale, as the unscaled product may overflow float16."""
    size = b.size(query, 3)
    default = size**-0.5 if isinstance(size, int) else b.Div(1, b.Sqrt(b.scalar(size, query)))
    columns = b.Transpose(key, perm=[0, 1, 3, 2])
    return b.MatMul(query, b.shaped_like(b.Mul(columns, default if scale is None else scale), columns))


def soft_capped(b: Builder, scores: ir.Value, cap: float) -> ir.Value:
    return b.Mul(b.Tanh(b.Div(scores, cap)), cap) if cap > 0 else scores


def after_past(
    b: Builder, past: Sequence[ir.Value | None], key: ir.Value, value: ir.Value
) -> tuple[ir.Value, ir.Value]:
    if not (stored := list(filter(None, past))):
        return key, value
    if len(stored) != 2:
        raise ModelError("it needs both past keys and past values, or neither")
    return b.Concat(stored[0], key, axis=2), b.Concat(stored[1], value, axis=2)


def attention(b: Builder, node: ir.Node, opset: int) -> list[ir.Value]:
    """All four outputs of an Attention of this opset."""
    given, operands = attributes(node), required_inputs(node, 3)
    if is_flat := rank_of(operands[0]) == 3:
        if not given.get("q_num_heads") or not given.get("kv_num_heads"):
            raise ModelError("its inputs have three axes, so it needs q_num_heads and kv_num_heads")
        counts = given["q_num_heads"], given["kv_num_heads"], given["kv_num_heads"]
        operands = tuple(by_heads(b, x, count) for x, count in zip(operands, counts, strict=True))
    query, key, value = operands
    key, value = after_past(b, node.inputs[4:6], key, value)
    copies = b.size(query, 1) // b.size(key, 1)
    scores = scaled_scores(b, query, for_each_head(b, key, copies), given.get("scale"))
    capped = soft_capped(b, scores, given.get("softcap", 0))
    bias = attention_bias(b, node, opset, query, b.size(key, 2))

    def plus(term: ir.Value | None) -> ir.Value:
        return capped if term is None else b.shaped_like(b.Add(capped, term), capped)

    is_blind = None
    if bias is not None and _may_hide_rows(node):
        is_blind = b.Equal(b.reduce("ReduceMax", b.widened(bias), [-1], True), -math.inf)

    def unless_blind(x: ir.Value) -> ir.Value:
        """A query that sees no key gives zeros. Its softmax runs without the mask, which would make NaN."""
        return x if is_blind is None else b.shaped_like(b.Where(is_blind, 0, x), x)

    precision = ir.DataType(given.get("softmax_precision") or dtype_of(query))
    weights = b.cast_like(b.Softmax(b.cast(plus(bias and unless_blind(bias)), precision), axis=-1), query)
    y = unless_blind(b.MatMul(weights, for_each_head(b, b.cast_like(value, query), copies)))
    assume(y, Fact(None, [*(fact_of(query).dims or [None] * 4)[:3], None]))
    mode = given.get("qk_matmul_output_mode", 0)
    shown = (
        scores if mode == 0 else capped if mode == 1 else plus(bias) if mode == 2 else unless_blind(weights)
    )
    return [heads_joined(b, y) if is_flat else y, key, value, shown]


def _may_hide_rows(node: ir.Node) -> bool:
    has_window = attributes(node).get("left_window_size", -1) >= 0
    return has_window or any(optional_input(node, index) is not None for index in (3, 6))


def attention_bias(b: Builder, node: ir.Node, opset: int, query: ir.Value, length: Size) -> ir.Value | None:
    """What is added to the scores: -inf for each key that a query does not see."""
    tests, bias = _key_tests(b, node, b.size(query, 2), length), None
    if (mask := optional_input(node, 3)) is not None:
        if mask.dtype == ir.DataType.BOOL:
            mask = b.Where(mask, b.constant_like(0, query), -math.inf)
        bias = _padded(b, b.cast_like(mask, query), length, opset)
    if not tests:
        return bias
    return b.Where(functools.reduce(b.And, tests), bias or b.constant_like(0, query), -math.inf)


def _padded(b: Builder, mask: ir.Value, length: Size, opset: int) -> ir.Value:
    """A short mask hides the keys beyond it. At opset 23 one of a single column is broadcast."""
    if not rank_of(mask):
        return b.Unsqueeze(mask, [0])
    columns = b.size(mask, -1)
    missing = length - columns
    if opset < _OPSET_OF_SHORT_MASKS:
        missing = missing * b.minimum(columns - 1, 1)
    return mask if missing == 0 else b.Pad(mask, [*[0] * (2 * rank_of(mask) - 1), missing], -math.inf)


def _key_tests(b: Builder, node: ir.Node, steps: Size, length: Size) -> list[ir.Value]:
    """What a key must pass, by its place and the query's, to be seen."""
    given, keys, tests = attributes(node), b.arange(length), []
    places = b.Unsqueeze(b.arange(steps), [1])
    past, filled = optional_input(node, 4), optional_input(node, 6)
    if filled is not None:
        filled = b.Reshape(filled, [-1, 1, 1, 1])
        tests.append(b.Less(keys, filled))
    if past is not None:
        places = b.Add(places, b.size(past, 2))
    elif filled is not None:
        places = b.Add(places, b.Sub(filled, steps))
    return tests + window_tests(b, given, places, keys, given.get("is_causal"))


def window_tests(
    b: Builder, given: Mapping[str, Any], places: ir.Value, keys: ir.Value, is_causal: object
) -> list[ir.Value]:
    tests = []
    if (ahead := 0 if is_causal else given.get("right_window_size", -1)) >= 0:
        tests.append(b.Less(keys, b.Add(places, min(ahead, _FARTHEST) + 1)))
    if (behind := given.get("left_window_size", -1)) >= 0:
        tests.append(b.Greater(keys, b.Sub(places, min(behind, _FARTHEST) + 1)))
    return tests


def changes_with_opset(node: ir.Node) -> bool:
    """Whether an Attention has something that its other versions lack, or read otherwise."""
    mask, given = fact_of(optional_input(node, 3)).dims, attributes(node)
    has_window = any(given.get(f"{side}_window_size", -1) >= 0 for side in ("left", "right"))
    return has_window or optional_input(node, 6) is not None or list(mask or ())[-1:] == [1]


def rotated(b: Builder, x: ir.Value, angles: Sequence[ir.Value], interleaved: bool) -> ir.Value:
    """Turns pairs in each head of [batch, heads, time, size], by cosines and sines of [..., time, pairs]."""
    half, size = b.size(angles[0], -1), b.size(x, 3)
    cos, sin = (b.Unsqueeze(part, [-3]) for part in angles)
    cuts = ((0, 2 * half, 2), (1, 2 * half, 2)) if interleaved else ((0, half, 1), (half, 2 * half, 1))
    first, second = (b.Slice(x, [start], [end], [3], [step]) for start, end, step in cuts)

    def times(part: ir.Value, factor: ir.Value) -> ir.Value:
        return b.shaped_like(b.Mul(part, factor), b.shaped_like(part, first))

    turned = [b.Sub(times(first, cos), times(second, sin)), b.Add(times(second, cos), times(first, sin))]
    if interleaved:
        pairs = b.Concat(*(b.Unsqueeze(part, [4]) for part in turned), axis=4)
        turned = [b.reshape(pairs, [*b.sizes(x, 3), 2 * half])]
    if not isinstance(size, int) or size != 2 * half:
        turned.append(b.Slice(x, [2 * half], [size], [3]))
    return b.shaped_like(b.Concat(*turned, axis=3), x)


def rotary_embedding(b: Builder, node: ir.Node, opset: int) -> list[ir.Value]:
    given, (x, *angles) = attributes(node), required_inputs(node, 3)
    if rank_of(x) == 3 and not given.get("num_heads"):
        raise ModelError("its input has three axes, so it needs num_heads")
    heads = by_heads(b, x, given["num_heads"]) if rank_of(x) == 3 else x
    if (places := optional_input(node, 3)) is not None:
        angles = [b.Gather(table, places) for table in angles]
    pairs = (given.get("rotary_embedding_dim") or b.size(heads, 3)) // 2
    if isinstance(pairs, int) and isinstance(width := b.size(angles[0], -1), int) and width != pairs:
        raise ModelError(f"it turns {pairs} pairs, but its tables have {width} columns")
    angles = [b.reshape(part, [*b.sizes(part)[:-1], pairs]) for part in angles]
    y = rotated(b, heads, angles, bool(given.get("interleaved")))
    return [y if heads is x else b.shaped_like(heads_joined(b, y), x)]
