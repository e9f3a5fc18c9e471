"""ONNX's loss operators."""

from __future__ import annotations

import onnx_ir as ir

from onnx_poolgrad.autodiff.forward import demand_output
from onnx_poolgrad.autodiff.registry import Backward, Gradients, rule
from onnx_poolgrad.autodiff.rules.common import drop
from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.domains import MICROSOFT
from onnx_poolgrad.graph.facts import fact_of


@rule("SoftmaxCrossEntropyLoss", settings=[2], all_outputs=True)
def _cross_entropy(b: Builder, n: Backward) -> Gradients:
    log_probabilities = demand_output(n.node, 1, fact_of(n.x))
    d_loss, d_log_probabilities, *_ = (*n.output_gradients, None)
    parts = []
    if d_loss is not None:
        inputs = (d_loss, log_probabilities, n.input(1), n.optional(2))
        parts.append(b.op("SoftmaxCrossEntropyLossGrad", *inputs, domain=MICROSOFT, **n.attributes))
    if d_log_probabilities is not None:
        parts.append(
            b.op("LogSoftmaxGrad_13", d_log_probabilities, log_probabilities, domain=MICROSOFT, axis=1)
        )
    return parts[0] if len(parts) == 1 else b.Add(*parts)


@rule("NegativeLogLikelihoodLoss", settings=[2])
def _negative_log_likelihood(b: Builder, n: Backward) -> Gradients:
    labels, class_weights = b.cast(n.input(1), ir.DataType.INT64), n.optional(2)
    wide = b.accumulator_type(n.x)
    # An ignored label need not be a class.
    classes = b.Mod(labels, b.size(n.x, 1))
    if class_weights is None:
        weights = b.Expand(b.constant(1, wide), b.shape(labels))
    else:
        weights = b.Gather(b.cast(class_weights, wide), classes)
    shares = b.Mul(weights, b.Neg(b.cast(n.dy, wide)))
    if (ignored := n.attributes.get("ignore_index")) is not None:
        is_ignored = b.Equal(labels, ignored)
        weights, shares = drop(b, is_ignored, weights), drop(b, is_ignored, shares)
    if n.attributes.get("reduction", "mean") == "mean":
        total = b.ReduceSum(weights, keepdims=0)
        shares = b.Div(shares, b.Where(b.Equal(total, 0), 1, total))
    places, updates = b.Unsqueeze(classes, [1]), b.Unsqueeze(b.cast_like(shares, n.x), [1])
    return b.ScatterElements(b.zeros(b.shape(n.x), n.x), places, updates, axis=1)
