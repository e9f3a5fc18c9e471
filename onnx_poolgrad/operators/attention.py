"""FusedAttention and its gradient, whose kernels never hold the matrix of all queries against all keys.

Q, K and V are [batch, heads, time, width], or have the time second with `time_first`. Bias gets no gradient.
Statistics has each row's largest score and sum, from which the gradient computes the scores again.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import onnx_ir as ir

from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.editing import Replacement
from onnx_poolgrad.graph.facts import Fact, input_fact
from onnx_poolgrad.graph.nodes import attributes, is_absent, required_inputs
from onnx_poolgrad.graph.shape_rules import like
from onnx_poolgrad.operators.convolution.products import plus
from onnx_poolgrad.operators.dropout import RATIO, dropped, kept_cells
from onnx_poolgrad.operators.registry import Operator

SWAP_TIME_AND_HEADS = [0, 2, 1, 3]
_OPERANDS = ("Q", "K", "V", "Bias", "key")
_ATTRIBUTES = ("scale", "causal", "ratio", "time_first", "overwrites")


class _Heads:
    """The products of one node. The queries of all heads that share a key head stand in one matrix."""

    def __init__(self, b: Builder, node: ir.Node, operands: Sequence[ir.Value]) -> None:
        self.b, self.given = b, attributes(node)
        self.q, self.k, self.v = map(self.turned, operands[:3])
        self.ratio, self.scale = self.given.get("ratio", 0.0), self.given.get("scale", 1.0)
        products, bias = self.against(b.Mul(self.q, self.scale), self.k), operands[3]
        self.stays = b.Equal(bias, 0) if self.given.get("overwrites") and not is_absent(bias) else None
        self.scores = b.Where(self.stays, products, bias) if self.stays else plus(b, products, bias)
        if self.given.get("causal"):
            queries, keys = (b.arange(b.size(x, 2)) for x in (self.q, self.k))
            later = b.Where(b.Greater(keys, b.Unsqueeze(queries, [1])), b.constant_like(-math.inf, self.q), 0)
            self.scores = b.Add(self.scores, later)
        self.kept = kept_cells(b, self.scores, operands[4], self.ratio)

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
    heads = _Heads(b, node, required_inputs(node, 5))
    largest = b.reduce("ReduceMax", heads.scores, [3], keepdims=True)
    largest = b.Where(b.Equal(largest, -math.inf), 0, largest)
    powers = b.Exp(b.Sub(heads.scores, largest))
    sums = b.reduce("ReduceSum", powers, [3], keepdims=True)
    y = _probabilities(b, heads.mixed(dropped(b, powers, heads.kept, heads.ratio), heads.v), sums)
    return heads.turned(y), b.Concat(largest, sums, axis=3)


def _backward(b: Builder, node: ir.Node) -> Replacement:
    dy, *operands, y, statistics = required_inputs(node, 8)
    heads = _Heads(b, node, operands)
    largest, sums = (b.Gather(statistics, [place], axis=3) for place in (0, 1))
    dy = b.Where(b.Equal(sums, 0), 0, heads.turned(dy))
    weights = _probabilities(b, b.Exp(b.Sub(heads.scores, largest)), sums)
    d_weights = dropped(b, heads.against(dy, heads.v), heads.kept, heads.ratio)
    expected = b.reduce("ReduceSum", b.Mul(dy, heads.turned(y)), [3], keepdims=True)
    d_scores = b.Mul(weights, b.Sub(d_weights, expected))
    if heads.stays:
        d_scores = b.Where(heads.stays, d_scores, 0)
    gradients = (
        b.Mul(heads.mixed(d_scores, heads.k), heads.scale),
        b.Mul(heads.for_each_key(d_scores, heads.q), heads.scale),
        heads.for_each_key(dropped(b, weights, heads.kept, heads.ratio), dy),
    )
    return [heads.turned(gradient) for gradient in gradients]


def _forward_shapes(node: ir.Node) -> list[Fact]:
    dtype = input_fact(node, 0).dtype
    q, v = (dims if len(dims := input_fact(node, i).dims or ()) == 4 else [None] * 4 for i in (0, 2))
    rows = [q[0], q[2], q[1]] if attributes(node).get("time_first") else q[:3]
    return [Fact(dtype, [*q[:3], v[3]]), Fact(dtype, [*rows, 2])]


OPERATORS = [
    Operator(
        "FusedAttention",
        _OPERANDS,
        ("Y", "Statistics"),
        _ATTRIBUTES,
        _forward_shapes,
        _forward,
        {"ratio": RATIO},
    ),
    Operator(
        "FusedAttentionGrad",
        ("dY", *_OPERANDS, "Y", "Statistics"),
        ("dQ", "dK", "dV"),
        _ATTRIBUTES,
        like(1, 2, 3),
        _backward,
        {"ratio": RATIO},
    ),
]
