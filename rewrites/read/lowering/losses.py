"""Softmax cross-entropy."""

from __future__ import annotations

import onnx_ir as ir

from onnx_poolgrad.errors import ModelError, UnsupportedError
from onnx_poolgrad.graph.builder import Builder, product
from onnx_poolgrad.graph.domains import MICROSOFT
from onnx_poolgrad.graph.editing import Replacement, Rule
from onnx_poolgrad.graph.known_values import constant_list
from onnx_poolgrad.graph.nodes import OpKey, attributes, optional_input, rank_of, required_inputs


def cross_entropy_grad(b: Builder, node: ir.Node) -> ir.Value:
    """(softmax - one_hot(label)) times each sample's share of dLoss."""
    d_loss, log_prob, labels = required_inputs(node, 3)
    class_weights, bias = optional_input(node, 3), optional_input(node, 5)
    ignored = optional_input(node, 4) or attributes(node).get("ignore_index")
    reduction = attributes(node).get("reduction", "mean")
    if reduction not in ("mean", "sum", "none"):
        raise ModelError(f"reduction is {reduction!r}, expected mean, sum or none")

    wide, classes = b.accumulator_type(log_prob), b.size(log_prob, 1)
    labels = b.cast(labels, ir.DataType.INT64)
    # The forward node counts a negative label from the end. This also makes an ignored one safe to look up.
    wrapped = b.Mod(labels, classes)
    if class_weights is None:
        weights = b.Expand(b.constant(1, wide), b.shape(labels))
    else:
        weights = b.Gather(b.cast(class_weights, wide), wrapped)
    if ignored is not None:
        weights = b.Where(b.Equal(labels, ignored), 0, weights)
    share = b.Mul(weights, b.cast(d_loss, wide))
    if reduction == "mean":
        total = b.ReduceSum(weights, keepdims=0)
        share = b.Div(share, b.Where(b.Equal(total, 0), 1, total))

    each_class = b.reshape(b.Range(0, classes, 1), [classes, *[1] * (rank_of(log_prob) - 2)])
    one_hot = b.cast(b.Equal(b.Unsqueeze(wrapped, [1]), each_class), wide)
    d_logits = b.Mul(b.Sub(b.Exp(b.cast(log_prob, wide)), one_hot), b.Unsqueeze(share, [1]))
    d_logits = b.cast_like(d_logits, log_prob)
    return d_logits if bias is None else b.Add(d_logits, bias)


def cross_entropy_internal(b: Builder, node: ir.Node) -> Replacement:
    """The standard loss, but for an ignore_index that comes as an input."""
    listed = optional_input(node, 3)
    ignored = constant_list(listed)
    if listed is not None and ignored is None:
        raise UnsupportedError("its ignore_index is known only at run time")
    return b.multi(
        node.op_type.partition("Internal")[0],
        *node.inputs[:3],
        outputs=len(node.outputs),
        reduction=attributes(node).get("reduction"),
        ignore_index=ignored[0] if ignored else None,
    )


def _shares(b: Builder, node: ir.Node, scores: ir.Value, index: int) -> ir.Value:
    """What each log-probability counts for in the older losses, which have their classes on the last axis."""
    labels, weights = required_inputs(node, index + 1)[index], optional_input(node, index + 1)
    reduction = attributes(node).get("reduction", "mean")
    if reduction not in ("mean", "sum"):
        raise UnsupportedError(f"its reduction is {reduction!r}, expected mean or sum")
    *rows, classes = b.sizes(scores)
    total = b.scalar(product(rows), scores)
    if node.op_type.startswith("Sparse"):
        chosen = b.Unsqueeze(b.cast(labels, ir.DataType.INT64), [-1])
        labels = b.cast_like(b.Equal(chosen, b.Range(0, b.scalar(classes), 1)), scores)
        if weights is not None:
            labels, total = b.Mul(labels, b.Unsqueeze(weights, [-1])), b.ReduceSum(weights, keepdims=0)
    return b.Div(labels, total) if reduction == "mean" else labels


def older_cross_entropy(b: Builder, node: ir.Node) -> Replacement:
    log_prob = b.LogSoftmax(*required_inputs(node, 1), axis=-1)
    shares = _shares(b, node, log_prob, 1)
    terms = b.Where(b.Equal(shares, 0), 0, b.Mul(shares, log_prob))  # A masked class is at minus infinity.
    return b.Neg(b.ReduceSum(terms, keepdims=0)), log_prob


def older_cross_entropy_grad(b: Builder, node: ir.Node) -> ir.Value:
    d_loss, log_prob = required_inputs(node, 2)
    shares = _shares(b, node, log_prob, 2)
    expected = b.Mul(b.Exp(log_prob), b.reduce("ReduceSum", shares, [-1], keepdims=True))
    return b.Mul(b.Sub(expected, shares), b.reshape(d_loss, []))


RULES: dict[OpKey, Rule] = {
    ("", "SparseSoftmaxCrossEntropy"): older_cross_entropy,
    ("", "SparseSoftmaxCrossEntropyGrad"): older_cross_entropy_grad,
    (MICROSOFT, "NegativeLogLikelihoodLossInternal"): cross_entropy_internal,
    (MICROSOFT, "NegativeLogLikelihoodLossInternal2"): cross_entropy_internal,
    (MICROSOFT, "SoftmaxCrossEntropy"): older_cross_entropy,
    (MICROSOFT, "SoftmaxCrossEntropyGrad"): older_cross_entropy_grad,
    (MICROSOFT, "SoftmaxCrossEntropyLossGrad"): cross_entropy_grad,
    (MICROSOFT, "SoftmaxCrossEntropyLossInternal"): cross_entropy_internal,
    (MICROSOFT, "SoftmaxCrossEntropyLossInternalGrad"): cross_entropy_grad,
}
