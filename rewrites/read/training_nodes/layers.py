"""Activations, dropout, softmax, convolutions, Resize and fake quantisation."""

from __future__ import annotations

import onnx_ir as ir

from onnx_poolgrad.autodiff.rules.activations import (
    FROM_RESULT,
    dropout_gradient,
    smooth_activation,
    softmax_gradient,
)
from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.domains import DOMAIN
from onnx_poolgrad.graph.editing import Form, Replacement
from onnx_poolgrad.graph.matching import made_by
from onnx_poolgrad.graph.nodes import attributes, optional_input, output_is_used, required_inputs
from onnx_poolgrad.operators.activations import activation_gradient
from onnx_poolgrad.operators.convolution.gradients import conv_gradients, conv_transpose_gradients
from onnx_poolgrad.operators.resampling import resize_gradient


def leaky_relu_grad(b: Builder, dy: ir.Value, y: ir.Value, *, alpha: float = 0.01) -> ir.Value:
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


def fake_quant(b: Builder, x: ir.Value, scale: ir.Value, zero: ir.Value, **given: int) -> Replacement:
    scale, zero = (b.reshape(b.cast_like(value, x), []) for value in (scale, zero))
    level = b.Add(b.Round(b.Div(x, scale)), zero)
    clipped = b.Clip(level, given.get("quant_min", 0), given.get("quant_max", 255))
    return b.Mul(b.Sub(clipped, zero), scale), b.Equal(level, clipped)


RULES: dict[str, Form] = {
    **{f"{op_type}Grad": gradient for op_type, gradient in FROM_RESULT.items()},
    **dict.fromkeys(("BiasGelu", "FastGelu", "Gelu", "QuickGelu"), gelu),
    **dict.fromkeys(("BiasFastGeluGrad_dX", "BiasGeluGrad_dX"), gelu_grad),
    **dict.fromkeys(("FastGeluGrad", "GeluGrad", "QuickGeluGrad"), gelu_grad),
    **dict.fromkeys(("LogSoftmaxGrad", "LogSoftmaxGrad_13", "SoftmaxGrad", "SoftmaxGrad_13"), softmax_grad),
    "ConvGrad": conv_grad,
    "ConvTransposeGrad": lambda b, node: conv_transpose_gradients(b, node, *required_inputs(node, 3)),
    "DropoutGrad": dropout_gradient,
    "FakeQuant": fake_quant,
    "FakeQuantGrad": lambda b, dy, is_inside: b.Where(is_inside, dy, 0),
    "LeakyReluGrad": leaky_relu_grad,
    "ResizeGrad": lambda b, node: resize_gradient(b, node, *required_inputs(node, 2), *node.inputs[2:4]),
}
