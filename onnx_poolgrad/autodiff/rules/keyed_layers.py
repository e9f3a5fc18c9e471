"""Our attention and dropout, whose masks come from a key."""

from __future__ import annotations

from onnx_poolgrad.autodiff.registry import Backward, Gradients, rule
from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.domains import DOMAIN


@rule("FusedAttention", domain=DOMAIN)
def _attention(b: Builder, n: Backward) -> Gradients:
    return b.multi(
        "FusedAttentionGrad", n.dy, *n.inputs, *n.outputs, outputs=3, domain=DOMAIN, **n.attributes
    )


@rule("BiasedAttention", domain=DOMAIN)
def _biased_attention(b: Builder, n: Backward) -> Gradients:
    given = n.attributes | {"frozen_bias": not n.wants(5) or None}
    *gradients, d_bias = b.multi(
        "BiasedAttentionGrad", n.dy, *n.inputs, *n.outputs, outputs=4, domain=DOMAIN, **given
    )
    return *gradients, None, None, d_bias if n.wants(5) else None


@rule("SeededDropout", domain=DOMAIN)
def _dropout(b: Builder, n: Backward) -> Gradients:
    return b.op("SeededDropout", n.dy, n.input(1), b.absent(n.dy), domain=DOMAIN, **n.attributes), None, n.dy
