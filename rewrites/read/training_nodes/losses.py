"""Softmax cross-entropy."""

from __future__ import annotations

import onnx_ir as ir

from onnx_poolgrad.errors import UnsupportedError
from onnx_poolgrad.graph.builder import Builder, product
from onnx_poolgrad.graph.domains import DOMAIN
from onnx_poolgrad.graph.editing import Form, Replacement
from onnx_poolgrad.graph.known_values import constant_list
from onnx_poolgrad.graph.nodes import attributes, optional_input, required_inputs
from onnx_poolgrad.operators.cross_entropy import label_shares, logits_gradient


def cross_entropy_grad(b: Builder, node: ir.Node) -> ir.Value:
    (d_loss, log_prob, labels), bias = required_inputs(node, 3), optional_input(node, 5)
    inputs = d_loss, log_prob, labels, optional_input(node, 3) or b.absent(log_prob)
    if (ignored := optional_input(node, 4)) is None:
        d_logits = b.op("CrossEntropyGrad", *inputs, domain=DOMAIN, **attributes(node))
    else:
        given = attributes(node) | {"ignore_index": ignored}
        d_logits = logits_gradient(b, log_prob, *label_shares(b, *inputs, given))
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


RULES: dict[str, Form] = {
    "SparseSoftmaxCrossEntropy": older_cross_entropy,
    "SparseSoftmaxCrossEntropyGrad": older_cross_entropy_grad,
    "NegativeLogLikelihoodLossInternal": cross_entropy_internal,
    "NegativeLogLikelihoodLossInternal2": cross_entropy_internal,
    "SoftmaxCrossEntropy": older_cross_entropy,
    "SoftmaxCrossEntropyGrad": older_cross_entropy_grad,
    "SoftmaxCrossEntropyLossGrad": cross_entropy_grad,
    "SoftmaxCrossEntropyLossInternal": cross_entropy_internal,
    "SoftmaxCrossEntropyLossInternalGrad": cross_entropy_grad,
}
