"""ONNX's loss operators."""

from __future__ import annotations

from onnx_poolgrad.autodiff.forward import demand_output
from onnx_poolgrad.autodiff.registry import Backward, Gradients, rule
from onnx_poolgrad.autodiff.rules.activations import softmax_gradient
from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.domains import DOMAIN
from onnx_poolgrad.graph.facts import fact_of
from onnx_poolgrad.operators.cross_entropy import label_shares


@rule("SoftmaxCrossEntropyLoss", settings=[2], all_outputs=True)
def _cross_entropy(b: Builder, n: Backward) -> Gradients:
    log_probabilities = demand_output(n.node, 1, fact_of(n.x))
    d_loss, d_log_probabilities, *_ = (*n.output_gradients, None)
    parts = []
    if d_loss is not None:
        inputs = (d_loss, log_probabilities, n.input(1), n.optional(2) or b.absent(n.x))
        parts.append(b.op("CrossEntropyGrad", *inputs, domain=DOMAIN, **n.attributes))
    if d_log_probabilities is not None:
        parts.append(softmax_gradient(b, "LogSoftmax", d_log_probabilities, log_probabilities, axis=1))
    return parts[0] if len(parts) == 1 else b.Add(*parts)


@rule("NegativeLogLikelihoodLoss", settings=[2])
def _negative_log_likelihood(b: Builder, n: Backward) -> Gradients:
    classes, shares = label_shares(b, b.Neg(n.dy), n.x, n.input(1), n.optional(2), n.attributes)
    places, updates = b.Unsqueeze(classes, [1]), b.Unsqueeze(b.cast_like(shares, n.x), [1])
    return b.ScatterElements(b.zeros(b.shape(n.x), n.x), places, updates, axis=1)
