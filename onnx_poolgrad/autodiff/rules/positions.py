"""Our rotary embedding, and the product with a table of relative positions."""

from __future__ import annotations

from onnx_poolgrad.autodiff.registry import Backward, Gradients, rule
from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.domains import DOMAIN
from onnx_poolgrad.operators.positions import halves_swapped


@rule("Rotation", domain=DOMAIN, settings=[1, 2])
def _rotation(b: Builder, n: Backward) -> Gradients:
    return b.op("Rotation", n.dy, n.input(1), halves_swapped(b, n.input(2)), domain=DOMAIN)


@rule("GatheredProduct", domain=DOMAIN)
def _gathered_product(b: Builder, n: Backward) -> Gradients:
    return b.multi("GatheredProductGrad", *n.inputs, n.dy, outputs=2, domain=DOMAIN, **n.attributes)
