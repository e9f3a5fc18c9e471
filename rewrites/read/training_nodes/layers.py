"""Activations, dropout, softmax, convolutions, Resize and fake quantisation."""

from __future__ import annotations

import onnx_ir as ir

from onnx_poolgrad.autodiff.rules.activations import (
    dropout_gradient,
    from_result,
    smooth_activation,
    softmax_gradient,
)
from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.domains import DOMAIN
from onnx_poolgrad.graph.editing import Replacement, Rule
from onnx_poolgrad.graph.known_values import constant_list
from onnx_poolgrad.graph.matching import made_by
from onnx_poolgrad.graph.nodes import attributes, optional_input, output_is_used, required_inputs
from onnx_poolgrad.operators.activations import activation_gradient
from onnx_poolgrad.operators.convolution.gradients import conv_gradients, conv_transpose_gradients
from onnx_poolgrad.operators.resampling import resize_gradient


def from_result_grad(b: Builder, node: ir.Node) -> ir.Value:
    return from_result(b, node.op_type.removesuffix("Grad"), *required_inputs(node, 2))


def leaky_relu_grad(b: Builder, node: ir.Node) -> ir.Value:
    (dy, y), alpha = required_inputs(node, 2), attributes(node).get("alpha", 0.01)
    if alpha < 0 and (forward := made_by(y, "LeakyRelu")):
        (y,) = required_inputs(forward, 1)  # a negative slope hides X's sign
    return activation_gradient(b, dy, y, activation="leaky_relu", alpha=alpha)


def _biased(b: Builder, node: ir.Node, index: int) -> ir.Value:
    """Input `index`, plus the bias that the fused forms take after it."""
    x, bias = required_inputs(node, index + 1)[index], optional_input(node, index + 1)
    return x if bias is None else b.Add(x, bias)


def gelu(b: Builder, node: ir.Node) -> ir.Value:
    x = _biased(b, node, 0)
    return b.op("Activation", x, b.absent(x), domain=DOMAIN, **smooth_activation(node))


def gelu_grad(b: Builder, node: ir.Node) -> ir.Value:
    return activation_gradient(b, required_inputs(node, 1)[0], _biased(b, node, 1), **smooth_activation(node))


def dropout_grad(b: Builder, node: ir.Node) -> ir.Value:
    (dy, mask), training = required_inputs(node, 2), optional_input(node, 3)
    if training is None or constant_list(training) == [False]:
        return dy
    return dropout_gradient(b, dy, mask, optional_input(node, 2), training)


def softmax_grad(b: Builder, node: ir.Node) -> ir.Value:
    (dy, y), (kind, _, version) = required_inputs(node, 2), node.op_type.partition("Grad")
    if version:
        return softmax_gradient(b, kind, dy, y, attributes(node).get("axis", -1))
    # Before opset 13 a softmax normalised over all axes from its own on.
    dy_rows, y_rows = (b.Flatten(value, axis=attributes(node).get("axis", 1)) for value in (dy, y))
    return b.reshape(softmax_gradient(b, kind, dy_rows, y_rows, axis=1), b.shape(y))


def conv_grad(b: Builder, node: ir.Node) -> Replacement:
    dy, x, w = required_inputs(node, 3)
    return conv_gradients(b, node, dy, x, w, lambda index: output_is_used(node, index))


def resize_grad(b: Builder, node: ir.Node) -> ir.Value:
    dy, x = required_inputs(node, 2)
    return resize_gradient(b, node, dy, x, optional_input(node, 2), optional_input(node, 3))


def fake_quant(b: Builder, node: ir.Node) -> Replacement:
    x, *settings = required_inputs(node, 3)
    scale, zero = (b.reshape(b.cast_like(value, x), []) for value in settings)
    low, high = attributes(node).get("quant_min", 0), attributes(node).get("quant_max", 255)
    level = b.Add(b.Round(b.Div(x, scale)), zero)
    clipped = b.Clip(level, low, high)
    return b.Mul(b.Sub(clipped, zero), scale), b.Equal(level, clipped)


def fake_quant_grad(b: Builder, node: ir.Node) -> ir.Value:
    dy, is_inside = required_inputs(node, 2)
    return b.Where(is_inside, dy, 0)


RULES: dict[str, Rule] = {
    **dict.fromkeys(("ReluGrad", "SigmoidGrad", "TanhGrad"), from_result_grad),
    **dict.fromkeys(("BiasGelu", "FastGelu", "Gelu", "QuickGelu"), gelu),
    **dict.fromkeys(("BiasFastGeluGrad_dX", "BiasGeluGrad_dX"), gelu_grad),
    **dict.fromkeys(("FastGeluGrad", "GeluGrad", "QuickGeluGrad"), gelu_grad),
    **dict.fromkeys(("LogSoftmaxGrad", "LogSoftmaxGrad_13", "SoftmaxGrad", "SoftmaxGrad_13"), softmax_grad),
    "ConvGrad": conv_grad,
    "ConvTransposeGrad": lambda b, node: conv_transpose_gradients(b, node, *required_inputs(node, 3)),
    "DropoutGrad": dropout_grad,
    "FakeQuant": fake_quant,
    "FakeQuantGrad": fake_quant_grad,
    "LeakyReluGrad": leaky_relu_grad,
    "ResizeGrad": resize_grad,
}
