"""Activations, softmaxes and Dropout. At a kink each takes the side that PyTorch takes."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import onnx_ir as ir

from onnx_poolgrad.autodiff.forward import demand_output
from onnx_poolgrad.autodiff.registry import Backward, Gradients, rule, rules
from onnx_poolgrad.autodiff.rules.common import comparable, drop, keep, scaled
from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.domains import DOMAIN, MICROSOFT
from onnx_poolgrad.graph.facts import Fact, fact_of
from onnx_poolgrad.graph.known_values import constant
from onnx_poolgrad.graph.matching import single_number
from onnx_poolgrad.graph.nodes import attributes
from onnx_poolgrad.graph.walking import leads_to
from onnx_poolgrad.operators.activations import activation_gradient

FROM_RESULT: dict[str, Callable[[Builder, ir.Value, ir.Value], ir.Value]] = {
    "Relu": lambda b, dy, y: _where_positive(b, y, dy),
    "Sigmoid": lambda b, dy, y: b.Mul(dy, b.Mul(y, b.Sub(1, y))),
    "Tanh": lambda b, dy, y: b.Mul(dy, b.Sub(1, b.Mul(y, y))),
}
rules(
    **dict.fromkeys(FROM_RESULT, lambda b, n: FROM_RESULT[n.node.op_type](b, n.dy, n.y)),
    HardSwish=lambda b, n: activation_gradient(b, n.dy, n.x, activation="hard_swish"),
    Shrink=lambda b, n: _where_true(b, b.Greater(b.Abs(n.x), n.attributes.get("lambd", 0.5)), n.dy),
    # onnxruntime's Sigmoid has an absolute error, which would swamp the tiny slope far to the left.
    Softplus=lambda b, n: b.Div(n.dy, b.Add(b.Exp(b.Neg(n.x)), 1)),
    Softsign=lambda b, n: b.Div(n.dy, b.Mul(root := b.Add(b.Abs(n.x), 1), root)),
    ThresholdedRelu=lambda b, n: _where_true(b, b.Greater(n.x, n.attributes.get("alpha", 1.0)), n.dy),
)


def _where_positive(b: Builder, level: ir.Value, gradient: ir.Value) -> ir.Value:
    """The gradient where a level that is never negative is not zero."""
    return activation_gradient(b, gradient, level, activation="relu")


def _where_true(b: Builder, condition: ir.Value, gradient: ir.Value) -> ir.Value:
    return _where_positive(b, b.cast_like(condition, gradient), gradient)


@rule("LeakyRelu")
def _leaky_relu(b: Builder, n: Backward) -> Gradients:
    alpha = n.attributes.get("alpha", 0.01)
    # Only the sign is read, and Y has X's unless the slope is negative.
    return activation_gradient(b, n.dy, n.y if alpha >= 0 else n.x, activation="leaky_relu", alpha=alpha)


@rule("PRelu", broadcasts=True)
def _parametric_relu(b: Builder, n: Backward) -> Gradients:
    slope = _by_sign(b, n.x, 1.0, n.input(1))
    return b.Mul(n.dy, slope), b.Mul(n.dy, b.Min(n.x, 0))


def _by_sign(b: Builder, x: ir.Value, above: float, below: ir.Value) -> ir.Value:
    """Chooses between finite slopes, many times faster than Where does on onnxruntime."""
    is_above = b.cast_like(b.Greater(x, 0), x)
    return b.Add(scaled(b, is_above, above), b.Mul(b.Sub(1, is_above), below))


@rule("Clip", broadcasts=True, settings=[1, 2])
def _clip(b: Builder, n: Backward) -> Gradients:
    """An input on a bound passes its gradient, as in clamp, unless the node is ReLU6 or hardtanh."""
    low, high = n.optional(1), n.optional(2)
    is_relu6 = (single_number(low), single_number(high)) == (0, 6)
    if is_relu6 and not n.call.function.startswith("clamp") and not (n.wants(1) or n.wants(2)):
        return activation_gradient(b, n.dy, n.y, activation="relu6")
    x, low, high = (value and comparable(b, value) for value in (n.x, low, high))
    tests = ("Greater", "Less") if n.call.function == "hardtanh" else ("GreaterOrEqual", "LessOrEqual")
    inside = [b.op(test, x, bound) for test, bound in zip(tests, (low, high), strict=True) if bound]
    # Where the bounds cross, the upper one wins.
    at_low = [b.Less(x, low), *([b.LessOrEqual(low, high)] if high else [])] if n.wants(1) else []
    return (
        _where_true(b, functools.reduce(b.And, inside), n.dy) if inside else n.dy,
        keep(b, functools.reduce(b.And, at_low), n.dy) if n.wants(1) else None,
        keep(b, b.Greater(b.Max(x, low) if low else x, high), n.dy) if n.wants(2) else None,
    )


@rule("HardSigmoid")
def _hard_sigmoid(b: Builder, n: Backward) -> Gradients:
    return _where_positive(b, b.Mul(n.y, b.Sub(1, n.y)), scaled(b, n.dy, n.attributes.get("alpha", 0.2)))


@rule("Activation", domain=DOMAIN)
def _our_activation(b: Builder, n: Backward) -> Gradients:
    return b.multi("ActivationGrad", n.dy, *n.inputs, outputs=2, domain=DOMAIN, **n.attributes)


@rule("Elu", "Selu", "Celu")
def _exponential_linear(b: Builder, n: Backward) -> Gradients:
    """Each is gamma * x above zero, and gamma * alpha * (exp(x / width) - 1) below."""
    is_selu = n.node.op_type == "Selu"
    alpha = n.attributes.get("alpha", 1.6732632423543772 if is_selu else 1.0)
    gamma = n.attributes.get("gamma", 1.0507009873554805 if is_selu else 1.0)
    width = alpha if n.node.op_type == "Celu" else 1.0
    below = scaled(b, b.Exp(scaled(b, b.Min(n.x, 0), 1 / width)), gamma * alpha / width)
    return b.Mul(n.dy, below if alpha == width else _by_sign(b, n.x, gamma, below))


@rule("Mish")
def _mish(b: Builder, n: Backward) -> Gradients:
    return activation_gradient(b, n.dy, n.x, activation="mish")


def smooth_activation(node: ir.Node) -> dict[str, Any]:
    """Our attributes for Swish, for any GELU, and for onnxruntime-training's gradient of one."""
    given = attributes(node)
    if node.op_type == "Swish" or "Quick" in node.op_type:
        return {"activation": "silu", "alpha": given.get("alpha", 1.0 if node.op_type == "Swish" else 1.702)}
    return {
        "activation": "gelu_tanh" if "Fast" in node.op_type or given.get("approximate") == "tanh" else "gelu"
    }


@rule("Gelu", "Swish")
@rule("Gelu", "QuickGelu", domain=MICROSOFT)
@rule("BiasGelu", "FastGelu", domain=MICROSOFT, broadcasts=True)
def _smooth(b: Builder, n: Backward) -> Gradients:
    x = n.x if n.optional(1) is None else b.Add(n.x, n.input(1))
    return [activation_gradient(b, n.dy, x, **smooth_activation(n.node))] * len(n.inputs)


@rule("Softmax", "LogSoftmax")
def _softmax(b: Builder, n: Backward) -> Gradients:
    # A Where may replace the NaN of a wholly masked row, which must then not reach the gradient.
    is_guarded = n.node.op_type == "Softmax" and leads_to(n.y, "Where", ("Cast", "Dropout", "Identity"))
    y = drop(b, b.IsNaN(n.y), n.y) if is_guarded else n.y
    return softmax_gradient(b, n.node.op_type, n.dy, y, n.attributes.get("axis", -1))


def softmax_gradient(b: Builder, op_type: str, dy: ir.Value, y: ir.Value, axis: int) -> ir.Value:
    if op_type == "LogSoftmax":
        return b.Sub(dy, b.Mul(b.Exp(y), b.reduce("ReduceSum", dy, [axis], keepdims=True)))
    return b.Mul(y, b.Sub(dy, b.reduce("ReduceSum", b.Mul(dy, y), [axis], keepdims=True)))


@rule("Dropout", settings=[1])
def _dropout(b: Builder, n: Backward) -> Gradients:
    ratio, training = n.optional(1), n.optional(2)
    if training is None or single_number(training) == 0 or single_number(ratio) == 0:
        return n.dy
    mask = demand_output(n.node, 1, Fact(ir.DataType.BOOL, fact_of(n.x).dims))
    return dropout_gradient(b, n.dy, mask, ratio, training)


def dropout_gradient(
    b: Builder, dy: ir.Value, mask: ir.Value, ratio: ir.Value | None = None, training: ir.Value | None = None
) -> ir.Value:
    if training is None or single_number(training) == 0:
        return dy
    scale = b.Where(training, b.cast_like(b.Div(1, b.Sub(1, ratio or b.constant(0.5))), dy), 1)
    known = constant(scale)
    return b.Mul(b.Mul(dy, b.cast_like(mask, dy)), scale if known is None else known)
