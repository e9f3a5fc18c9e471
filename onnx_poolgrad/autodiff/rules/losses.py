"""ONNX's loss operators."""

from __future__ import annotations

from onnx_poolgrad.autodiff.forward import demand_output
from onnx_poolgrad.autodiff.registry import Backward, Gradients, rule
from onnx_poolgrad.builder import Builder
from onnx_poolgrad.graph.shape_rules import fact_of
from onnx_poolgrad.schemas import MICROSOFT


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
