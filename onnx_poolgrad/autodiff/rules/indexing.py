"""Gathers and scatters, each the transpose of the other."""

from __future__ import annotations

import onnx_ir as ir

from onnx_poolgrad.autodiff.registry import Backward, Gradients, rule
from onnx_poolgrad.autodiff.rules.common import drop
from onnx_poolgrad.builder import Builder, product
from onnx_poolgrad.errors import UnsupportedError
from onnx_poolgrad.graph.nodes import rank_of
from onnx_poolgrad.schemas import MICROSOFT


@rule("Gather")
def _gather(b: Builder, n: Backward) -> Gradients:
    dy = _embedding_shares(b, n) if n.call.function == "embedding" else n.dy
    return b.op(
        "GatherGrad", b.shape(n.x), n.input(1), dy, domain=MICROSOFT, axis=n.attributes.get("axis", 0)
    )


def _embedding_shares(b: Builder, n: Backward) -> ir.Value:
    """PyTorch's padding row never learns, and a row may get the mean of its gradients for their sum."""
    dy, rows = n.dy, b.cast(n.input(1), ir.DataType.INT64)
    if (padding := n.call.argument(2, "padding_idx", -1)) >= 0:
        dy = drop(b, b.Unsqueeze(b.Equal(rows, padding), [-1]), dy)
    if n.call.argument(3, "scale_grad_by_freq"):
        ones = b.Expand(b.constant_like(1, dy), b.shape(rows))
        counts = b.op("GatherGrad", b.vector([b.size(n.x, 0)]), rows, ones, domain=MICROSOFT, axis=0)
        dy = b.Div(dy, b.Unsqueeze(b.Gather(counts, rows), [-1]))
    return dy


@rule("GatherElements")
def _gather_elements(b: Builder, n: Backward) -> Gradients:
    return _scatter_sum(b, n, n.input(1), n.attributes.get("axis", 0))


@rule("TopK")
def _top_k(b: Builder, n: Backward) -> Gradients:
    return _scatter_sum(b, n, n.outputs[1], n.attributes.get("axis", -1))


def _scatter_sum(b: Builder, n: Backward, indices: ir.Value, axis: int) -> ir.Value:
    return b.op("GatherElementsGrad", n.dy, b.shape(n.x), indices, domain=MICROSOFT, axis=axis)


@rule("GatherND")
def _gather_nd(b: Builder, n: Backward) -> Gradients:
    """As a Gather of rows from a matrix: the same GatherND on row numbers tells which."""
    indices, sizes = n.input(1), b.sizes(n.x)
    if not isinstance(depth := b.size(indices, rank_of(indices) - 1), int):
        raise UnsupportedError("the last size of its indices must be known")
    indexed = n.attributes.get("batch_dims", 0) + depth
    rows, columns = product(sizes[:indexed]), product(sizes[indexed:])
    numbers = b.reshape(b.Range(0, b.scalar(rows), 1), sizes[:indexed])
    picked = b.Reshape(b.GatherND(numbers, indices, **n.attributes), [-1])
    dy = b.reshape(n.dy, [b.size(picked, 0), columns])
    return b.reshape(
        b.op("GatherGrad", b.vector([rows, columns]), picked, dy, domain=MICROSOFT, axis=0), sizes
    )


@rule("ScatterElements", "ScatterND")
def _scatter(b: Builder, n: Backward) -> Gradients:
    scatter, indices, updates = n.node.op_type, n.input(1), n.input(2)
    axis, reduction = n.attributes.get("axis"), n.attributes.get("reduction", "none")
    if reduction not in ("none", "add"):
        raise UnsupportedError(f"its reduction is {reduction}, and only none and add have a rule")
    d_updates = b.op(scatter.replace("Scatter", "Gather"), n.dy, indices, axis=axis)
    if reduction == "add":
        return n.dy, None, d_updates
    return b.op(scatter, n.dy, indices, b.zeros(b.shape(updates), updates), axis=axis), None, d_updates


@rule("Compress")
def _compress(b: Builder, n: Backward) -> Gradients:
    picked, axis = b.Reshape(b.NonZero(n.input(1)), [-1]), n.attributes.get("axis")
    shape = b.Unsqueeze(b.Size(n.x), [0]) if axis is None else b.shape(n.x)
    return b.reshape(b.op("GatherGrad", shape, picked, n.dy, domain=MICROSOFT, axis=axis or 0), b.shape(n.x))
