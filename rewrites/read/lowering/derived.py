"""Gives another tool's gradient node by differentiating its forward operation with our own rules."""

from __future__ import annotations

from collections.abc import Callable

import onnx_ir as ir

from onnx_poolgrad.autodiff.registry import Backward
from onnx_poolgrad.autodiff.rules.composite import through
from onnx_poolgrad.errors import UnsupportedError
from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.facts import listed_dims
from onnx_poolgrad.graph.nodes import detach


def transposed(
    b: Builder, linear: Callable[[ir.Value], ir.Value], x_shape: ir.Value, dy: ir.Value
) -> ir.Value:
    """dX, for a linear function of an X of which only the shape is at hand."""
    if (sizes := listed_dims(x_shape)) is None:
        raise UnsupportedError(f"the length of {x_shape.name!r} is unknown; declare its shape in the model")
    forward = ir.Node("", "Linear", [b.zeros(b.unpack(x_shape, len(sizes)), dy)])
    try:
        (dx,) = through(lambda b, n: [linear(n.x)], b, Backward(forward, [dy], [True]))
    finally:
        detach(forward)
    assert dx is not None
    return dx
