"""CrossEntropy, which gives its gradient along with its losses, and EmbeddingGrad."""

from __future__ import annotations

import onnx_ir as ir

from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.editing import Replacement
from onnx_poolgrad.graph.facts import Fact, input_fact, listed_dims
from onnx_poolgrad.graph.nodes import required_inputs
from onnx_poolgrad.operators.guards import checked, range_faults
from onnx_poolgrad.operators.registry import Operator, in_float32


def _cross_entropy(b: Builder, node: ir.Node) -> Replacement:
    logits, labels, shares = required_inputs(node, 3)
    is_skipped, classes = b.Equal(shares, 0), b.size(logits, 1)
    labels = b.Where(is_skipped, 0, labels)
    if b.engine.kernels is None:
        labels = checked(b, labels, range_faults(b, labels, classes), "labels_do_not_fit")
    else:  # A device cannot fail a run, so a row whose label is no class becomes NaN.
        is_class = b.And(b.GreaterOrEqual(labels, 0), b.Less(labels, classes))
        labels = b.Where(is_class, labels, 0)
        logits = b.Where(b.Unsqueeze(is_class, [1]), logits, float("nan"))
    places, shares = b.Unsqueeze(labels, [1]), b.Unsqueeze(shares, [1])
    logs = b.LogSoftmax(logits, axis=1)
    losses = b.Where(is_skipped, 0, b.Neg(b.Squeeze(b.GatherElements(logs, places, axis=1), [1])))
    gradient = b.Mul(b.Exp(logs), shares)
    labelled = b.Sub(b.GatherElements(gradient, places, axis=1), shares)
    gradient = b.ScatterElements(gradient, places, labelled, axis=1)
    return losses, b.Where(b.Unsqueeze(is_skipped, [1]), 0, gradient)


def _embedding_gradient(b: Builder, node: ir.Node) -> Replacement:
    dy, indices, x_shape = required_inputs(node, 3)
    rows = b.Flatten(dy, axis=-1)
    places = b.Expand(b.Reshape(indices, [-1, 1]), b.shape(rows))
    return b.ScatterElements(b.zeros(x_shape, dy), places, rows, axis=0, reduction="add")


def _loss_shapes(node: ir.Node) -> list[Fact]:
    logits = input_fact(node, 0)
    return [Fact(logits.dtype, [(logits.dims or [None])[0]]), logits]


def _table_shape(node: ir.Node) -> list[Fact]:
    return [Fact(input_fact(node, 0).dtype, listed_dims(node.inputs[2]) or [None, None])]


def _table_ranks(node: ir.Node) -> list[Fact]:
    dy, indices = input_fact(node, 0), input_fact(node, 1)
    ranks = [Fact(fact.dtype, [None] * len(fact.dims or ())) for fact in (dy, indices)]
    return [*ranks, Fact(ir.DataType.INT64, [None, None])]


# dLogits is each row's gradient times its share. A row whose share is 0 is not read, and has no loss.
OPERATORS = [
    Operator(
        "CrossEntropy",
        ("Logits", "labels", "shares"),
        ("losses", "dLogits"),
        (),
        _loss_shapes,
        _cross_entropy,
        integers={"labels": ir.DataType.INT64},
        has_kernel=in_float32,
    ),
    Operator(
        "EmbeddingGrad",
        ("dY", "indices", "x_shape"),
        ("dX",),
        (),
        _table_shape,
        _embedding_gradient,
        integers={"indices": ir.DataType.INT64, "x_shape": ir.DataType.INT64},
        has_kernel=in_float32,
        assumed=_table_ranks,
    ),
]
