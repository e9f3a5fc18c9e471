"""Gathers and scatters, each the transpose of the other."""

from __future__ import annotations

import onnx_ir as ir

from onnx_poolgrad.autodiff.forward import demand_output
from onnx_poolgrad.autodiff.registry import Backward, Forward, Gradients, rule, rules
from onnx_poolgrad.autodiff.rules.common import comparable, drop, keep
from onnx_poolgrad.autodiff.rules.composite import defines
from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.facts import Fact
from onnx_poolgrad.graph.nodes import rank_of
from onnx_poolgrad.operators.indexing import (
    embedding_shares,
    gather_gradient,
    gather_nd_gradient,
    scatter_add,
)


@rule("Gather")
def _gather(b: Builder, n: Backward) -> Gradients:
    dy, indices = n.dy, n.input(1)
    if n.call.function == "embedding":
        padding = n.call.argument(2, "padding_idx", -1)
        by_frequency = n.call.argument(3, "scale_grad_by_freq")
        dy = embedding_shares(b, dy, indices, b.size(n.x, 0), padding if padding >= 0 else None, by_frequency)
    return gather_gradient(b, dy, indices, b.shape(n.x), n.attributes.get("axis", 0))


rules(
    Compress=lambda b, n: _from_picked(b, n, b.Reshape(b.NonZero(n.input(1)), [-1])),
    GatherElements=lambda b, n: scatter_add(b, b.shape(n.x), n.input(1), n.dy, n.attributes.get("axis", 0)),
    GatherND=lambda b, n: gather_nd_gradient(b, b.shape(n.x), n.input(1), n.dy, **n.attributes),
    TopK=lambda b, n: scatter_add(b, b.shape(n.x), n.outputs[1], n.dy, n.attributes.get("axis", -1)),
)


@rule("ScatterElements", "ScatterND")
def _scatter(b: Builder, n: Backward) -> Gradients:
    scatter, indices, updates = n.node.op_type, n.input(1), n.input(2)
    axis, reduction = n.attributes.get("axis"), n.attributes.get("reduction", "none")

    def gathered(cells: ir.Value) -> ir.Value:
        return b.op(scatter.replace("Scatter", "Gather"), cells, indices, axis=axis)

    def scattered(cells: ir.Value, items: ir.Value, how: str | None) -> ir.Value:
        return b.op(scatter, cells, indices, items, axis=axis, reduction=how)

    if reduction == "add":
        return n.dy, None, gathered(n.dy)
    if reduction == "none":
        return scattered(n.dy, b.zeros(b.shape(updates), updates), None), None, gathered(n.dy)
    x, updates, dy = (comparable(b, value) for value in (n.x, updates, n.dy))
    if reduction == "mul":
        # As for ReduceProd: the product of the other factors, found without dividing by a zero.
        own, given = (b.cast_like(b.Equal(value, 0), x) for value in (x, updates))
        x, updates, zeros = b.Add(x, own), b.Add(updates, given), scattered(own, given, "add")
        whole = b.Mul(dy, scattered(x, updates, "mul"))
        dx = keep(b, b.Equal(zeros, own), b.Div(whole, x))
        d_updates = keep(b, b.Equal(gathered(zeros), given), b.Div(gathered(whole), updates))
    else:
        best = scattered(x, updates, reduction)
        own, given = (b.cast_like(b.Equal(*pair), x) for pair in ((x, best), (updates, gathered(best))))
        share = b.Div(dy, scattered(own, given, "add"))
        dx, d_updates = b.Mul(share, own), b.Mul(gathered(share), given)
    return b.cast_like(dx, n.x), None, b.cast_like(d_updates, n.x)


def cache_places(b: Builder, n: Forward, wraps: bool = True) -> tuple[ir.Value, int]:
    """Where a TensorScatter puts each item, and along which axis."""
    update, starts, rank = n.input(1), n.optional(2), rank_of(n.x)
    axis = n.attributes.get("axis", -2) % rank
    places = b.Reshape(b.arange(b.size(update, axis)), [-1, *[1] * (rank - 1 - axis)])
    if starts is not None:
        places = b.Add(places, b.Reshape(starts, [-1, *[1] * (rank - 1)]))
        places = b.Mod(places, b.size(n.x, axis)) if wraps else places
    return b.Expand(places, b.shape(update)), axis


@rule("TensorScatter")
def _cache_update(b: Builder, n: Backward) -> Gradients:
    (places, axis), update = cache_places(b, n), n.input(1)
    d_cache = b.ScatterElements(n.dy, places, b.zeros(b.shape(update), update), axis=axis)
    return d_cache, b.GatherElements(n.dy, places, axis=axis)


@rule("OneHot", inert=[0, 1], settings=[2])
def _one_hot(b: Builder, n: Backward) -> Gradients:
    is_on = b.Greater(b.OneHot(n.x, n.input(1), b.constant([0.0, 1.0]), **n.attributes), 0)
    sums = [b.Reshape(b.ReduceSum(part(b, is_on, n.dy)), [1]) for part in (drop, keep)]
    return None, None, b.Concat(*sums, axis=0)


@rule("Unique")
def _unique(b: Builder, n: Backward) -> Gradients:
    """Of equal items, the first gets the gradient."""
    return _from_picked(b, n, demand_output(n.node, 1, Fact(ir.DataType.INT64, [None])))


@defines("ArrayFeatureExtractor", domain="ai.onnx.ml")
def _features(b: Builder, n: Forward) -> list[ir.Value]:
    picked = b.Gather(n.x, b.Reshape(n.input(1), [-1]), axis=-1)
    return [b.Unsqueeze(picked, [0]) if rank_of(n.x) == 1 else picked]


def _from_picked(b: Builder, n: Backward, picked: ir.Value) -> ir.Value:
    """Without an axis, the indices count through all of X."""
    axis = n.attributes.get("axis")
    shape = b.Unsqueeze(b.Size(n.x), [0]) if axis is None else b.shape(n.x)
    return b.reshape(gather_gradient(b, n.dy, picked, shape, axis or 0), b.shape(n.x))
