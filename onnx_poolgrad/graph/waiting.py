"""Makes a node wait for a tensor that it does not need. ONNX orders nodes only by their inputs."""

from __future__ import annotations

import onnx_ir as ir

from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.nodes import rank_of


def ordering_token(b: Builder, awaited: ir.Value) -> ir.Value:
    """An empty vector that a runtime can compute only after `awaited`, at no cost."""
    return b.Reshape(b.Slice(awaited, [0], [0], [0]), [-1])


def delayed(b: Builder, x: ir.Value, token: ir.Value) -> ir.Value:
    """A view of X that depends on the token, so that its readers run after what the token awaits."""
    same_sizes = b.Concat([0] * rank_of(x), b.cast(token, ir.DataType.INT64), axis=0)
    return b.shaped_like(b.multi("Reshape", x, same_sizes, outputs=1)[0], x)
