"""The gradients of Conv and ConvTranspose. Each op's dX is the other op, and both share one dW."""

from __future__ import annotations

import onnx_ir as ir

from onnx_poolgrad.graph.builder import Builder, Size
from onnx_poolgrad.graph.domains import MICROSOFT
from onnx_poolgrad.graph.editing import Replacement, Rule
from onnx_poolgrad.graph.nodes import OpKey, attributes, output_is_used, required_inputs
from onnx_poolgrad.graph.reuse import reusing
from onnx_poolgrad.operators.convolution.geometry import Convolution
from onnx_poolgrad.operators.convolution.inputs import convolve, convolve_transposed
from onnx_poolgrad.operators.convolution.weights import weight_gradient
from onnx_poolgrad.operators.guards import checked, shape_faults


@reusing
def conv_grad(b: Builder, node: ir.Node) -> Replacement:
    dy, x, w = required_inputs(node, 3)
    conv = Convolution.of_conv(b, node, x, w)
    dy = _fitting(b, dy, [conv.batch, conv.narrow_channels, *conv.narrow])
    return (
        convolve_transposed(b, conv, dy, w) if output_is_used(node, 0) else None,
        weight_gradient(b, conv, x, dy) if output_is_used(node, 1) else None,
        _bias_gradient(b, conv, dy) if output_is_used(node, 2) else None,
    )


@reusing
def conv_transpose_grad(b: Builder, node: ir.Node) -> Replacement:
    dy, x, w = required_inputs(node, 3)
    conv = Convolution.of_conv_transpose(b, node, x, w, dy)
    dy = _fitting(b, dy, [conv.batch, conv.wide_channels, *_transposed_sizes(node, conv)])
    return (
        convolve(b, conv, dy, w) if output_is_used(node, 0) else None,
        weight_gradient(b, conv, dy, x) if output_is_used(node, 1) else None,
        _bias_gradient(b, conv, dy) if output_is_used(node, 2) else None,
    )


def _transposed_sizes(node: ir.Node, conv: Convolution) -> list[Size]:
    window, given = conv.window, attributes(node)
    if window.is_same or given.get("output_shape"):
        return conv.wide
    return Convolution.transposed_sizes(window, conv.narrow, given)


def _fitting(b: Builder, dy: ir.Value, expected: list[Size]) -> ir.Value:
    """Refuses a dY of other static sizes. One that the caller feeds is also checked as the graph runs."""
    faults = shape_faults(b, "dY", dy, expected)
    return checked(b, dy, faults, "dY_does_not_fit_X") if dy.is_graph_input() else dy


def _bias_gradient(b: Builder, conv: Convolution, dy: ir.Value) -> ir.Value:
    return b.reduce("ReduceSum", dy, [0, *range(2, conv.window.rank + 2)])


def conv_with_automatic_padding(b: Builder, node: ir.Node) -> ir.Value | None:
    """Spells out the SAME padding that onnxruntime refuses or shifts, so that it fits its gradient."""
    if not node.attributes.get_string("auto_pad", "").startswith("SAME"):
        return None
    x, w = required_inputs(node, 2)
    if not any(reader.op_type == "ConvGrad" for reader in x.consumers()):
        return None
    conv = Convolution.of_conv(b, node, x, w)
    window = conv.window
    if max(window.dilations) == 1 and all(
        s <= k + 1 for s, k in zip(window.strides, window.extents, strict=True)
    ):
        return None
    return convolve(b, conv, x, *node.inputs[1:])


RULES: dict[OpKey, Rule] = {
    ("", "Conv"): conv_with_automatic_padding,
    (MICROSOFT, "ConvGrad"): conv_grad,
    (MICROSOFT, "ConvTransposeGrad"): conv_transpose_grad,
}
