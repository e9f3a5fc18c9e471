"""Activations, dropout and softmax."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.domains import DOMAIN, MICROSOFT
from onnx_poolgrad.graph.editing import Rule
from onnx_poolgrad.graph.known_values import constant_list
from onnx_poolgrad.graph.nodes import OpKey, attributes, optional_input, required_inputs
from onnx_poolgrad.operators.activations import activation_gradient, before_activation


def leaky_relu_grad(b: Builder, node: ir.Node) -> ir.Value:
    dy, y = required_inputs(node, 2)
    alpha, forward = attributes(node).get("alpha", 0.01), y.producer()
    if alpha < 0 and forward is not None and forward.op_type == "LeakyRelu":
        (y,) = required_inputs(forward, 1)  # a negative slope hides X's sign
    if alpha >= 0:
        return activation_gradient(b, dy, y, activation="leaky_relu", alpha=alpha)
    return before_activation(b, dy, y, {"activation": "leaky_relu", "alpha": alpha})


def sigmoid_grad(b: Builder, node: ir.Node) -> ir.Value:
    dy, y = required_inputs(node, 2)
    return b.Mul(dy, b.Mul(y, b.Sub(1, y)))


def tanh_grad(b: Builder, node: ir.Node) -> ir.Value:
    dy, y = required_inputs(node, 2)
    return b.Mul(dy, b.Sub(1, b.Mul(y, y)))


def _biased(b: Builder, node: ir.Node, index: int) -> ir.Value:
    """Input `index`, plus the bias that the fused forms take after it."""
    x, bias = required_inputs(node, index + 1)[index], optional_input(node, index + 1)
    return x if bias is None else b.Add(x, bias)


def _kind(node: ir.Node) -> dict[str, Any]:
    if "Quick" in node.op_type:
        return {"activation": "silu", "alpha": attributes(node).get("alpha", 1.702)}
    return {"activation": "gelu_tanh" if "Fast" in node.op_type else "gelu"}


def gelu(b: Builder, node: ir.Node) -> ir.Value:
    x = _biased(b, node, 0)
    return b.op("Activation", x, b.absent(x), domain=DOMAIN, **_kind(node))


def gelu_grad(b: Builder, node: ir.Node) -> ir.Value:
    return activation_gradient(b, required_inputs(node, 1)[0], _biased(b, node, 1), **_kind(node))


def dropout_grad(b: Builder, node: ir.Node) -> ir.Value:
    dy, mask = required_inputs(node, 2)
    ratio, training = optional_input(node, 2), optional_input(node, 3)
    if training is None or constant_list(training) == [False]:
        return dy
    dropped = b.constant(0.5) if ratio is None else ratio
    scale = b.cast_like(b.Div(1, b.Sub(1, dropped)), dy)
    return b.Mul(b.Mul(dy, b.cast_like(mask, dy)), b.Where(training, scale, 1))


def _softmax_sum(b: Builder, node: ir.Node, x: ir.Value) -> ir.Value:
    """Sums over what the softmax normalised: one axis, or before opset 13 all from that axis on."""
    if node.op_type.endswith("_13"):
        return b.reduce("ReduceSum", x, [attributes(node).get("axis", -1)], keepdims=True)
    rows = b.Flatten(x, axis=attributes(node).get("axis", 1))
    sums = b.Expand(b.reduce("ReduceSum", rows, [1], keepdims=True), b.shape(rows))
    return b.reshape(sums, b.shape(x))


def softmax_grad(b: Builder, node: ir.Node) -> ir.Value:
    dy, y = required_inputs(node, 2)
    return b.Mul(y, b.Sub(dy, _softmax_sum(b, node, b.Mul(dy, y))))


def log_softmax_grad(b: Builder, node: ir.Node) -> ir.Value:
    dy, y = required_inputs(node, 2)
    return b.Sub(dy, b.Mul(b.Exp(y), _softmax_sum(b, node, dy)))


RULES: dict[OpKey, Rule] = {
    (MICROSOFT, "BiasFastGeluGrad_dX"): gelu_grad,
    (MICROSOFT, "BiasGelu"): gelu,
    (MICROSOFT, "BiasGeluGrad_dX"): gelu_grad,
    (MICROSOFT, "DropoutGrad"): dropout_grad,
    (MICROSOFT, "FastGelu"): gelu,
    (MICROSOFT, "FastGeluGrad"): gelu_grad,
    (MICROSOFT, "Gelu"): gelu,
    (MICROSOFT, "GeluGrad"): gelu_grad,
    (MICROSOFT, "LeakyReluGrad"): leaky_relu_grad,
    (MICROSOFT, "LogSoftmaxGrad"): log_softmax_grad,
    (MICROSOFT, "LogSoftmaxGrad_13"): log_softmax_grad,
    (MICROSOFT, "QuickGelu"): gelu,
    (MICROSOFT, "QuickGeluGrad"): gelu_grad,
    (MICROSOFT, "SigmoidGrad"): sigmoid_grad,
    (MICROSOFT, "SoftmaxGrad"): softmax_grad,
    (MICROSOFT, "SoftmaxGrad_13"): softmax_grad,
    (MICROSOFT, "TanhGrad"): tanh_grad,
}
