"""Activation and ActivationGrad. At a kink each takes the side that PyTorch takes."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import onnx_ir as ir

from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.domains import DOMAIN
from onnx_poolgrad.graph.editing import Replacement
from onnx_poolgrad.graph.nodes import attributes, is_absent, required_inputs
from onnx_poolgrad.graph.shape_rules import like
from onnx_poolgrad.operators.registry import Operator, one_of

ACTIVATIONS = one_of(
    ("none", "relu", "relu6", "leaky_relu", "silu", "hard_swish", "gelu", "gelu_tanh", "mish")
)
JUDGED_BY_RESULT = ("relu", "relu6", "leaky_relu")
"""The gradient of these can be told from Y as well as from X."""
ACTIVATION_ATTRIBUTES = ("activation", "alpha")
BY_PRODUCT = "by_product"
"""Says that dY is finite at dead units, so that the fallback may multiply by a mask, which is faster."""

_VALID = {"activation": ACTIVATIONS}
_TANH_SCALE, _TANH_CUBIC = math.sqrt(2 / math.pi), 0.044715


def activation_gradient(b: Builder, dy: ir.Value, x: ir.Value, **settings: Any) -> ir.Value:
    """Adds an ActivationGrad node without a gate."""
    if settings["activation"] == "leaky_relu" and (settings.get("alpha") or 0) < 0:
        # Fusion may take an ActivationGrad's X for Y, whose sign this slope hides.
        return before_activation(b, dy, x, settings)
    return b.multi("ActivationGrad", dy, x, b.absent(dy), outputs=2, domain=DOMAIN, **settings)[0]


def activated(b: Builder, x: ir.Value, given: Mapping[str, Any]) -> ir.Value:
    match given.get("activation", "none"):
        case "relu":
            return b.Relu(x)
        case "relu6":
            return b.Clip(x, 0, 6)
        case "leaky_relu":
            return b.LeakyRelu(x, alpha=given.get("alpha", 1.0))
        case "silu":
            return b.Mul(x, b.Sigmoid(_times_alpha(b, x, given)))
        case "hard_swish":
            return b.Mul(x, b.HardSigmoid(x, alpha=1 / 6))
        case "gelu":
            return b.Mul(b.Mul(x, b.Add(b.Erf(b.Div(x, math.sqrt(2))), 1)), 0.5)
        case "gelu_tanh":
            return b.Mul(b.Mul(x, 0.5), b.Add(_gelu_tanh(b, x, b.Mul(x, x)), 1))
        case "mish":
            return b.Mul(x, b.Tanh(b.Softplus(x)))
    return x


def before_activation(b: Builder, dy: ir.Value, x: ir.Value, given: Mapping[str, Any]) -> ir.Value:
    """The gradient of the activation's argument."""
    match kind := given.get("activation", "none"):
        case "relu" | "relu6":
            passes = b.Greater(x if kind == "relu" else b.Mul(x, b.Sub(6, x)), 0)
            return b.Mul(dy, b.cast_like(passes, dy)) if given.get(BY_PRODUCT) else b.Where(passes, dy, 0)
        case "leaky_relu":
            is_positive = b.cast_like(b.Greater(x, 0), dy)
            return b.Mul(dy, b.Add(is_positive, b.Mul(b.Sub(1, is_positive), given.get("alpha", 1.0))))
        case "silu":
            argument = _times_alpha(b, x, given)
            gate = b.Sigmoid(argument)
            return b.Mul(b.Mul(dy, gate), b.Add(b.Mul(argument, b.Sub(1, gate)), 1))
        case "hard_swish":
            # The slope is the gate, plus x/6 between -3 and 3.
            gate, between = b.Clip(b.Add(b.Div(x, 6), 0.5), 0, 1), b.cast_like(b.Less(b.Abs(x), 3), x)
            return b.Mul(dy, b.Add(gate, b.Mul(between, b.Sub(gate, 0.5))))
        case "gelu":
            # A Div would be shared with the forward pass, which onnxruntime could then not fuse.
            scaled = b.Mul(x, math.sqrt(0.5))
            bell = b.Exp(b.Sub(math.log(2 / math.sqrt(math.pi)), b.Mul(scaled, scaled)))
            return b.Mul(dy, b.Mul(b.Add(b.Add(b.Erf(scaled), b.Mul(scaled, bell)), 1), 0.5))
        case "gelu_tanh":
            square = b.Mul(x, x)
            tanh = _gelu_tanh(b, x, square)
            inner_slope = b.Add(b.Mul(square, 3 * _TANH_SCALE * _TANH_CUBIC), _TANH_SCALE)
            curve = b.Mul(b.Mul(x, b.Sub(1, b.Mul(tanh, tanh))), inner_slope)
            return b.Mul(dy, b.Mul(b.Add(b.Add(tanh, curve), 1), 0.5))
        case "mish":
            gate = b.Tanh(b.Softplus(x))
            growth = b.Mul(b.Mul(x, b.Sigmoid(x)), b.Sub(1, b.Mul(gate, gate)))
            return b.Mul(dy, b.Add(gate, growth))
    return dy


def _times_alpha(b: Builder, x: ir.Value, given: Mapping[str, Any]) -> ir.Value:
    return x if given.get("alpha", 1) == 1 else b.Mul(x, given["alpha"])


def _gelu_tanh(b: Builder, x: ir.Value, square: ir.Value) -> ir.Value:
    return b.Tanh(b.Mul(x, b.Add(b.Mul(square, _TANH_SCALE * _TANH_CUBIC), _TANH_SCALE)))


def _forward(b: Builder, node: ir.Node) -> Replacement:
    x, gate = required_inputs(node, 2)
    y = activated(b, x, attributes(node))
    return y if is_absent(gate) else b.Mul(y, gate)


def _backward(b: Builder, node: ir.Node) -> Replacement:
    (dy, x, gate), given = required_inputs(node, 3), attributes(node)
    if is_absent(gate):
        return before_activation(b, dy, x, given), b.absent(x)
    return before_activation(b, b.Mul(dy, gate), x, given), b.Mul(dy, activated(b, x, given))


OPERATORS = [
    Operator("Activation", ("X", "Gate"), ("Y",), ACTIVATION_ATTRIBUTES, like(0), _forward, _VALID),
    Operator(
        "ActivationGrad",
        ("dY", "X", "Gate"),
        ("dX", "dGate"),
        (*ACTIVATION_ATTRIBUTES, BY_PRODUCT),
        like(1, 2),
        _backward,
        _VALID,
    ),
]
