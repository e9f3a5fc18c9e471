"""CrossEntropyGrad, the gradient of SoftmaxCrossEntropyLoss, and CrossEntropy, which fuses the two."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import onnx_ir as ir

from onnx_poolgrad.errors import ModelError
from onnx_poolgrad.graph.builder import Builder, Size
from onnx_poolgrad.graph.editing import Replacement
from onnx_poolgrad.graph.facts import Fact, input_fact
from onnx_poolgrad.graph.nodes import attributes, is_absent, optional_input, rank_of, required_inputs
from onnx_poolgrad.graph.shape_rules import like
from onnx_poolgrad.operators.guards import checked, range_faults
from onnx_poolgrad.operators.registry import Operator, never

_NO_LABEL = -(2**31)


def label_shares(
    b: Builder,
    d_loss: ir.Value,
    scores: ir.Value,
    labels: ir.Value,
    table: ir.Value | None,
    given: Mapping[str, Any],
) -> tuple[ir.Value, ir.Value]:
    """Each sample's class, and its share of dLoss. `table` has the classes' weights."""
    if (reduction := given.get("reduction", "mean")) not in ("mean", "sum", "none"):
        raise ModelError(f"reduction is {reduction!r}, expected mean, sum or none")
    wide, labels = b.accumulator_type(scores), b.cast(labels, ir.DataType.INT64)
    # The forward node counts a negative label from the end. This also makes an ignored one safe to look up.
    classes = b.Mod(labels, b.size(scores, 1))
    if table is None or is_absent(table):
        weights = b.Expand(b.constant(1, wide), b.shape(labels))
    else:
        weights = b.Gather(b.cast(table, wide), classes)
    shares = b.Mul(weights, b.cast(d_loss, wide))
    if (ignored := given.get("ignore_index")) is not None:
        is_ignored = b.Equal(labels, ignored)
        weights, shares = b.Where(is_ignored, 0, weights), b.Where(is_ignored, 0, shares)
    if reduction == "mean":
        total = b.ReduceSum(weights, keepdims=0)
        shares = b.Div(shares, b.Where(b.Equal(total, 0), 1, total))
    return classes, shares


def labels_and_shares(
    b: Builder, loss: ir.Node, labels: ir.Value, classes: Size
) -> tuple[ir.Value, ir.Value]:
    """CrossEntropy's inputs, for a float32 SoftmaxCrossEntropyLoss that gives a mean or a sum."""
    table, given, labels = optional_input(loss, 2), attributes(loss), b.cast(labels, ir.DataType.INT64)
    counts = b.Not(b.Equal(labels, given.get("ignore_index", _NO_LABEL)))
    shares = b.cast(counts, ir.DataType.FLOAT)
    if table is not None:
        shares = b.Mul(shares, b.Gather(table, b.Where(counts, labels, 0)))
    if given.get("reduction", "mean") == "mean":
        total = b.ReduceSum(shares, keepdims=0)
        shares = b.Div(shares, b.Where(b.Equal(total, 0), 1, total))
    # The stock node counts a negative label from the end.
    return b.Where(b.Less(labels, 0), b.Add(labels, classes), labels), shares


def logits_gradient(b: Builder, log_prob: ir.Value, classes: ir.Value, shares: ir.Value) -> ir.Value:
    """(softmax - one_hot(class)) times each sample's share."""
    count = b.size(log_prob, 1)
    each_class = b.reshape(b.Range(0, count, 1), [count, *[1] * (rank_of(log_prob) - 2)])
    one_hot = b.cast_like(b.Equal(b.Unsqueeze(classes, [1]), each_class), shares)
    d_logits = b.Mul(b.Sub(b.Exp(b.cast_like(log_prob, shares)), one_hot), b.Unsqueeze(shares, [1]))
    return b.cast_like(d_logits, log_prob)


def _standard_gradient(b: Builder, node: ir.Node) -> ir.Value:
    d_loss, log_prob, labels, table = required_inputs(node, 4)
    return logits_gradient(b, log_prob, *label_shares(b, d_loss, log_prob, labels, table, attributes(node)))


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


def _loss_shapes(node: ir.Node) -> list[Fact]:
    logits = input_fact(node, 0)
    return [Fact(logits.dtype, [(logits.dims or [None])[0]]), logits]


# CrossEntropy's dLogits is each row's gradient times its share. A row whose share is 0 is not read, and has
# no loss.
OPERATORS = [
    Operator(
        "CrossEntropy",
        ("Logits", "labels", "shares"),
        ("losses", "dLogits"),
        (),
        _loss_shapes,
        _cross_entropy,
    ),
    Operator(
        "CrossEntropyGrad",
        ("dLoss", "LogProb", "labels", "weights"),
        ("dLogits",),
        ("reduction", "ignore_index"),
        like(1),
        _standard_gradient,
        has_kernel=never,
    ),
]
