"""The gradients of Conv and ConvTranspose in our operators. Each one's dX is the other; they share dW."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import onnx_ir as ir

from onnx_poolgrad.graph.builder import Builder, Size
from onnx_poolgrad.graph.domains import DOMAIN
from onnx_poolgrad.graph.facts import Fact, dims_of
from onnx_poolgrad.graph.nodes import attributes
from onnx_poolgrad.graph.shape_inference import assume
from onnx_poolgrad.graph.window import Window
from onnx_poolgrad.operators.convolution.geometry import Convolution, is_input_gradient, window_of
from onnx_poolgrad.operators.convolution.inputs import pad_to_reach
from onnx_poolgrad.operators.guards import checked, shape_faults


def conv_gradients(
    b: Builder, node: ir.Node, dy: ir.Value, x: ir.Value, w: ir.Value, wanted: Callable[[int], bool]
) -> list[ir.Value | None]:
    """dX, dW and dB. The node has the Conv's attributes."""
    window = window_of(node, w)
    settings = _settings(node, window)
    if dy.is_graph_input():
        guarded = fitting(b, dy, Convolution.of_conv(b, node, x, w).narrow_shape)
        dy = dy if _shows_channels(dy) else guarded  # Each form checks the rest by itself.
    # The weights' gradient goes first: the input's may then take over dY's memory.
    dw = db = None
    if wanted(1):
        narrow = _with_channels(b, dy, b.size(w, 0), window)
        wide = _with_channels(b, x, b.size(w, 1) * settings["group"], window)
        dw, db = b.multi(
            "ConvolutionWeightGrad", narrow, wide, outputs=2, with_bias=wanted(2) or None, **settings
        )
    elif wanted(2):
        db = bias_gradient(b, dy, window.rank)
    dx = b.op("ConvolutionInputGrad", dy, w, b.shape(x), b.absent(w), **settings)
    return [dx, dw, db if wanted(2) else None]


def conv_transpose_gradients(
    b: Builder, node: ir.Node, dy: ir.Value, x: ir.Value, w: ir.Value
) -> list[ir.Value]:
    """dX, dW and dB. The node has the ConvTranspose's attributes."""
    conv, given = Convolution.of_conv_transpose(b, node, x, w, dy), attributes(node)
    window, sizes = conv.window, conv.wide
    if not window.is_same and not given.get("output_shape"):
        sizes = Convolution.transposed_sizes(window, conv.narrow, given)
    dy = wide = fitting(b, dy, [conv.batch, conv.wide_channels, *sizes])
    if not is_input_gradient(window, given):
        wide, window = pad_to_reach(b, conv, dy), Window.from_attributes(conv.attributes())
    wide = _with_channels(b, wide, conv.wide_channels, window)
    narrow = _with_channels(b, x, conv.narrow_channels, window)
    dw, _ = b.multi("ConvolutionWeightGrad", narrow, wide, outputs=2, **_settings(node, window))
    db = bias_gradient(b, dy, window.rank)
    return [b.op("Convolution", wide, w, b.absent(w), **_settings(node, window)), dw, db]


def bias_gradient(b: Builder, dy: ir.Value, spatial_axes: int) -> ir.Value:
    return b.reduce("ReduceSum", dy, [0, *range(2, spatial_axes + 2)])


def fitting(b: Builder, dy: ir.Value, expected: list[Size]) -> ir.Value:
    """Refuses a dY of other static sizes. One that the caller feeds is also checked as the graph runs."""
    faults = shape_faults(b, "dY", dy, expected)
    return checked(b, dy, faults, "dY_does_not_fit_X") if dy.is_graph_input() else dy


def _settings(node: ir.Node, window: Window) -> dict[str, Any]:
    groups = attributes(node).get("group", 1)
    return window.attributes() | {"group": groups, "channels_last": 0, "domain": DOMAIN}


def _shows_channels(x: ir.Value) -> bool:
    return isinstance((dims_of(x)[1:] or [None])[0], int)


def _with_channels(b: Builder, x: ir.Value, count: Size, window: Window) -> ir.Value:
    """The weights' gradient chooses its form by the channels, which may be known only from the weights."""
    if _shows_channels(x) or not isinstance(count, int):
        return x
    assume(copy := b.Identity(x), Fact(None, [None, count, *[None] * window.rank]))
    return copy
