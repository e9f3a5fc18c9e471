"""Softmax cross-entropy."""

from __future__ import annotations

import onnx_ir as ir

from onnx_poolgrad.builder import Builder
from onnx_poolgrad.errors import ModelError, UnsupportedError
from onnx_poolgrad.graph.editing import Replacement, Rule
from onnx_poolgrad.graph.known_values import constant_list
from onnx_poolgrad.graph.nodes import OpKey, attributes, optional_input, rank_of, required_inputs
from onnx_poolgrad.schemas import MICROSOFT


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
        "SoftmaxCrossEntropyLoss",
        *node.inputs[:3],
        outputs=len(node.outputs),
        reduction=attributes(node).get("reduction"),
        ignore_index=ignored[0] if ignored else None,
    )


RULES: dict[OpKey, Rule] = {
    (MICROSOFT, "SoftmaxCrossEntropyLossGrad"): cross_entropy_grad,
    (MICROSOFT, "SoftmaxCrossEntropyLossInternal"): cross_entropy_internal,
    (MICROSOFT, "SoftmaxCrossEntropyLossInternalGrad"): cross_entropy_grad,
}
