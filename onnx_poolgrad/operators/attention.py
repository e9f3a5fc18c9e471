"""Attention and its gradient, whose kernels never hold the matrix of all queries against all keys.

Q, K and V are [batch, heads, time, width], or have the time second with `time_first`. A score is made in this
order: the scaled product, the soft cap, the bias, the mask, the window. Only BiasedAttention has a bias,
which gets a gradient. What FusedAttention calls Bias is its mask.

A mask is added. With `overwrites` it takes the score's place wherever it is not 0, and with `overwrites_bias`
that of the bias. A query that sees no key gives zeros, or NaN with `plain_softmax`.
Statistics has each row's largest score and sum, from which the gradient computes the scores again.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence

import onnx_ir as ir

from onnx_poolgrad.graph.attention import window_tests
from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.editing import Replacement
from onnx_poolgrad.graph.facts import Fact, input_fact
from onnx_poolgrad.graph.nodes import attributes, is_absent, required_inputs
from onnx_poolgrad.operators.convolution.products import plus
from onnx_poolgrad.operators.dropout import RATIO, dropped, kept_cells
from onnx_poolgrad.operators.registry import PRECISION, Operator, Valid

ATTENTIONS = ("FusedAttention", "BiasedAttention")
SWAP_TIME_AND_HEADS = [0, 2, 1, 3]
_WINDOW = Valid(lambda size: isinstance(size, int) and size >= -1, "at least -1")
_VALID = {
    "ratio": RATIO,
    "softcap": Valid(lambda cap: 0 <= cap < math.inf, "a positive number, or 0 for none"),
    "left_window_size": _WINDOW,
    "right_window_size": _WINDOW,
    **PRECISION,
}
_ATTRIBUTES = ("scale", "causal", "time_first", "overwrites", "plain_softmax", *_VALID)


class _Heads:
    """The products of one node. The queries of all heads that share a key head stand in one matrix."""

    def __init__(self, b: Builder, node: ir.Node, operands: Sequence[ir.Value]) -> None:
        self.b, self.given = b, attributes(node)
        self.q, self.k, self.v = map(self.turned, operands[:3])
        self.ratio, self.scale = self.given.get("ratio", 0.0), self.given.get("scale", 1.0)
        scores, self.level = self.against(b.Mul(self.q, self.scale), self.k), None
        if cap := self.given.get("softcap"):
            self.level = b.Tanh(b.Div(scores, cap))
            scores = b.Mul(self.level, cap)
        mask, self.bias = operands[3], operands[5] if len(operands) > 5 else b.absent(self.q)
        self.is_unmasked = None if is_absent(mask) else b.Equal(mask, 0)
        if self.is_unmasked and self.given.get("overwrites"):
            scores = b.Where(self.is_unmasked, plus(b, scores, self.bias), mask)
        elif self.is_unmasked and self.given.get("overwrites_bias") and not is_absent(self.bias):
            scores = b.Add(scores, b.Where(self.is_unmasked, self.bias, mask))
        else:
            scores = plus(b, plus(b, scores, self.bias), mask)
        queries, keys = (b.arange(b.size(x, 2)) for x in (self.q, self.k))
        if tests := window_tests(b, self.given, b.Unsqueeze(queries, [1]), keys, self.given.get("causal")):
            hidden = b.Where(functools.reduce(b.And, tests), b.constant_like(0, self.q), -math.inf)
            scores = b.Add(scores, hidden)
        self.scores = scores
        self.kept = kept_cells(b, self.scores, operands[4], self.ratio)

    def unless_overwritten(self, gradient: ir.Value, flag: str) -> ir.Value:
        is_on = self.is_unmasked and self.given.get(flag)
        return self.b.Where(self.is_unmasked, gradient, 0) if is_on else gradient

    def turned(self, x: ir.Value) -> ir.Value:
        return self.b.Transpose(x, perm=SWAP_TIME_AND_HEADS) if self.given.get("time_first") else x

    def against(self, rows: ir.Value, keys: ir.Value) -> ir.Value:
        return self.mixed(rows, self.b.Transpose(keys, perm=[0, 1, 3, 2]))

    def mixed(self, weights: ir.Value, values: ir.Value) -> ir.Value:
        b = self.b
        return b.reshape(b.MatMul(self._grouped(weights), values), [*b.sizes(self.q)[:3], b.size(values, 3)])

    def for_each_key(self, weights: ir.Value, rows: ir.Value) -> ir.Value:
        b = self.b
        return b.MatMul(b.Transpose(self._grouped(weights), perm=[0, 1, 3, 2]), self._grouped(rows))

    def _grouped(self, x: ir.Value) -> ir.Value:
        (batch, heads, time, width), groups = self.b.sizes(x), self.b.size(self.k, 1)
        return self.b.reshape(x, [batch, groups, heads // groups * time, width])


def _probabilities(b: Builder, powers: ir.Value, sums: ir.Value) -> ir.Value:
    return b.Div(powers, b.Add(sums, b.cast_like(b.Equal(sums, 0), sums)))


def _forward(b: Builder, node: ir.Node) -> Replacement:
    heads = _Heads(b, node, required_inputs(node, len(node.inputs)))
    largest = b.reduce("ReduceMax", heads.scores, [3], keepdims=True)
    largest = b.Where(b.Equal(largest, -math.inf), 0, largest)
    powers = b.Exp(b.Sub(heads.scores, largest))
    sums = b.reduce("ReduceSum", powers, [3], keepdims=True)
    if heads.given.get("plain_softmax"):
        sums = b.Where(b.Equal(sums, 0), math.nan, sums)
    y = _probabilities(b, heads.mixed(dropped(b, powers, heads.kept, heads.ratio), heads.v), sums)
    return heads.turned(y), b.Concat(largest, sums, axis=3)


def _backward(b: Builder, node: ir.Node) -> Replacement:
    dy, *operands, y, statistics = required_inputs(node, len(node.inputs))
    heads = _Heads(b, node, operands)
    largest, sums = (b.Gather(statistics, [place], axis=3) for place in (0, 1))
    dy = b.Where(b.Equal(sums, 0), 0, heads.turned(dy))
    weights = _probabilities(b, b.Exp(b.Sub(heads.scores, largest)), sums)
    d_weights = dropped(b, heads.against(dy, heads.v), heads.kept, heads.ratio)
    expected = b.reduce("ReduceSum", b.Mul(dy, heads.turned(y)), [3], keepdims=True)
    d_products = d_scores = heads.unless_overwritten(b.Mul(weights, b.Sub(d_weights, expected)), "overwrites")
    if heads.level:
        d_products = b.Mul(d_scores, b.Sub(1, b.Mul(heads.level, heads.level)))
    gradients = (
        b.Mul(heads.mixed(d_products, heads.k), heads.scale),
        b.Mul(heads.for_each_key(d_products, heads.q), heads.scale),
        heads.for_each_key(dropped(b, weights, heads.kept, heads.ratio), dy),
    )
    d_bias = b.absent(dy)
    if not is_absent(heads.bias) and not heads.given.get("frozen_bias"):
        d_bias = _summed_like(b, heads.unless_overwritten(d_scores, "overwrites_bias"), heads.bias)
    return [*map(heads.turned, gradients), d_bias][: len(node.outputs)]


def _summed_like(b: Builder, wide: ir.Value, narrow: ir.Value) -> ir.Value:
    """Parts each axis into [copies, the narrow size], one of which is 1, and sums the copies."""
    for axis, size in enumerate(b.sizes(narrow, 4)):
        sizes = b.sizes(wide, 4)
        parted = b.reshape(wide, [*sizes[:axis], sizes[axis] - size + 1, size, *sizes[axis + 1 :]])
        wide = b.reduce("ReduceSum", parted, [axis])
    return wide


def _forward_shapes(node: ir.Node) -> list[Fact]:
    dtype = input_fact(node, 0).dtype
    q, v = (dims if len(dims := input_fact(node, i).dims or ()) == 4 else [None] * 4 for i in (0, 2))
    rows = [q[0], q[2], q[1]] if attributes(node).get("time_first") else q[:3]
    return [Fact(dtype, [*q[:3], v[3]]), Fact(dtype, [*rows, 2])]


def _backward_shapes(node: ir.Node) -> list[Fact]:
    facts = [input_fact(node, index) for index in (1, 2, 3, 6)]
    return [*facts[:3], Fact(facts[0].dtype, [0])] if attributes(node).get("frozen_bias") else facts


def _records(name: str, operands: tuple[str, ...]) -> Iterator[Operator]:
    has_bias, results = len(operands) > 5, ("Y", "Statistics")
    known = _ATTRIBUTES + ("overwrites_bias",) * has_bias
    yield Operator(name, operands, results, known, _forward_shapes, _forward, _VALID)
    yield Operator(
        f"{name}Grad",
        ("dY", *operands, *results),
        ("dQ", "dK", "dV") + ("dBias",) * has_bias,
        known + ("frozen_bias",) * has_bias,
        _backward_shapes,
        _backward,
        _VALID,
    )


OPERATORS = [
    *_records("FusedAttention", ("Q", "K", "V", "Bias", "key")),
    *_records("BiasedAttention", ("Q", "K", "V", "Mask", "key", "Bias")),
]
