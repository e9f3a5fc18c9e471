"""Keeps a node from running before another tensor is there. ONNX has no other order than that of the data."""

from __future__ import annotations

import onnx_ir as ir

from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.nodes import rank_of


def nothing_of(b: Builder, awaited: ir.Value) -> ir.Value:
    """An empty vector, which costs nothing, and which no runtime knows before it has the tensor."""
    return b.Reshape(b.Slice(awaited, [0], [0], [0]), [-1])


def delayed(b: Builder, x: ir.Value, nothing: ir.Value) -> ir.Value:
    """X, once `nothing` is there."""
    same_sizes = b.Concat([0] * rank_of(x), b.cast(nothing, ir.DataType.INT64), axis=0)
    return b.shaped_like(b.multi("Reshape", x, same_sizes, outputs=1)[0], x)
