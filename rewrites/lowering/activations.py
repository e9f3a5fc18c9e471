"""Activations, dropout and softmax."""

from __future__ import annotations

import math

import onnx_ir as ir

from onnx_poolgrad.builder import Builder
from onnx_poolgrad.graph.editing import Rule
from onnx_poolgrad.graph.known_values import constant_list
from onnx_poolgrad.graph.nodes import OpKey, attributes, optional_input, required_inputs
from onnx_poolgrad.graph.reuse import reusing
from onnx_poolgrad.schemas import MICROSOFT

_TANH_GELU_SCALE, _TANH_GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715


def leaky_relu_grad(b: Builder, node: ir.Node) -> ir.Value:
    dy, y = required_inputs(node, 2)
    alpha, forward = attributes(node).get("alpha", 0.01), y.producer()
    if alpha < 0 and forward is not None and forward.op_type == "LeakyRelu":
        (y,) = required_inputs(forward, 1)  # a negative slope hides X's sign
    is_positive = b.cast_like(b.Greater(y, 0), dy)
    return b.Mul(dy, b.Add(is_positive, b.Mul(b.Sub(1, is_positive), alpha)))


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


def _twice_normal_cdf(b: Builder, x: ir.Value) -> ir.Value:
    return b.Add(b.Erf(b.Div(x, math.sqrt(2))), 1)


def gelu(b: Builder, node: ir.Node) -> ir.Value:
    x = _biased(b, node, 0)
    return b.Mul(b.Mul(x, _twice_normal_cdf(b, x)), 0.5)


@reusing
def gelu_grad(b: Builder, node: ir.Node) -> ir.Value:
    (dy,), x = required_inputs(node, 1), _biased(b, node, 1)
    # Scaled by Mul, not Div: shared with the forward pass, it would stop onnxruntime from fusing that.
    scaled = b.Mul(x, math.sqrt(0.5))
    bell = b.Exp(b.Sub(math.log(2 / math.sqrt(math.pi)), b.Mul(scaled, scaled)))
    twice_slope = b.Add(b.Add(b.Erf(scaled), b.Mul(scaled, bell)), 1)
    return b.Mul(dy, b.Mul(twice_slope, 0.5))


def _gelu_tanh(b: Builder, x: ir.Value, square: ir.Value) -> ir.Value:
    return b.Tanh(b.Mul(x, b.Add(b.Mul(square, _TANH_GELU_SCALE * _TANH_GELU_CUBIC), _TANH_GELU_SCALE)))


def fast_gelu(b: Builder, node: ir.Node) -> ir.Value:
    x = _biased(b, node, 0)
    return b.Mul(b.Mul(x, 0.5), b.Add(_gelu_tanh(b, x, b.Mul(x, x)), 1))


@reusing
def fast_gelu_grad(b: Builder, node: ir.Node) -> ir.Value:
    (dy,), x = required_inputs(node, 1), _biased(b, node, 1)
    square = b.Mul(x, x)
    tanh = _gelu_tanh(b, x, square)
    inner_slope = b.Add(b.Mul(square, 3 * _TANH_GELU_SCALE * _TANH_GELU_CUBIC), _TANH_GELU_SCALE)
    curve = b.Mul(b.Mul(x, b.Sub(1, b.Mul(tanh, tanh))), inner_slope)
    return b.Mul(dy, b.Mul(b.Add(b.Add(tanh, curve), 1), 0.5))


def _quick_gelu_argument(b: Builder, node: ir.Node, x: ir.Value) -> ir.Value:
    alpha = attributes(node).get("alpha", 1.702)
    return x if alpha == 1 else b.Mul(x, alpha)


def quick_gelu(b: Builder, node: ir.Node) -> ir.Value:
    (x,) = required_inputs(node, 1)
    return b.Mul(x, b.Sigmoid(_quick_gelu_argument(b, node, x)))


@reusing
def quick_gelu_grad(b: Builder, node: ir.Node) -> ir.Value:
    dy, x = required_inputs(node, 2)
    argument = _quick_gelu_argument(b, node, x)
    gate = b.Sigmoid(argument)
    return b.Mul(b.Mul(dy, gate), b.Add(b.Mul(argument, b.Sub(1, gate)), 1))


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
    (MICROSOFT, "BiasFastGeluGrad_dX"): fast_gelu_grad,
    (MICROSOFT, "BiasGelu"): gelu,
    (MICROSOFT, "BiasGeluGrad_dX"): gelu_grad,
    (MICROSOFT, "DropoutGrad"): dropout_grad,
    (MICROSOFT, "FastGelu"): fast_gelu,
    (MICROSOFT, "FastGeluGrad"): fast_gelu_grad,
    (MICROSOFT, "Gelu"): gelu,
    (MICROSOFT, "GeluGrad"): gelu_grad,
    (MICROSOFT, "LeakyReluGrad"): leaky_relu_grad,
    (MICROSOFT, "LogSoftmaxGrad"): log_softmax_grad,
    (MICROSOFT, "LogSoftmaxGrad_13"): log_softmax_grad,
    (MICROSOFT, "QuickGelu"): quick_gelu,
    (MICROSOFT, "QuickGeluGrad"): quick_gelu_grad,
    (MICROSOFT, "SigmoidGrad"): sigmoid_grad,
    (MICROSOFT, "SoftmaxGrad"): softmax_grad,
    (MICROSOFT, "SoftmaxGrad_13"): softmax_grad,
    (MICROSOFT, "TanhGrad"): tanh_grad,
}
