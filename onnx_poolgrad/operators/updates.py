"""AdamWUpdate and SgdUpdate: an optimizer's step for one weight, with PyTorch's arithmetic.

L2Norm measures a gradient.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import onnx_ir as ir

from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.editing import Replacement
from onnx_poolgrad.graph.facts import Fact, dims_of, fact_of, input_fact
from onnx_poolgrad.graph.known_values import constant_list
from onnx_poolgrad.graph.nodes import is_absent, required_inputs
from onnx_poolgrad.graph.shape_rules import like
from onnx_poolgrad.operators.registry import Operator

JOINED = {f"{name}Update": (f"{name}Updates", f"{name}TableUpdate") for name in ("AdamW", "Sgd")}
"""The kernels for many weights, and for a gradient of some rows. Only a trainer's session holds them."""

_CLIPPING_EPS = 1e-6  # PyTorch's


def clipping_factor(b: Builder, norm: ir.Value, most: ir.Value | float) -> ir.Value:
    """What scales gradients of this norm down to at most `most`."""
    return b.Min(b.Div(most, b.Add(norm, _CLIPPING_EPS)), 1)


def _adamw_update(b: Builder, weight: ir.Value, gradient: ir.Value, *rest: ir.Value) -> list[ir.Value]:
    """The next weight and moments. Each rate is 1 - beta; the step size and eps hold the bias corrections."""
    mean, square, mean_rate, square_rate, retained, step_size, eps = rest
    mean = b.Add(b.Mul(mean, b.Sub(1, mean_rate)), b.Mul(gradient, mean_rate))
    square = b.Add(b.Mul(square, b.Sub(1, square_rate)), b.Mul(b.Mul(gradient, square_rate), gradient))
    change = b.Mul(b.Div(mean, b.Add(b.Sqrt(square), eps)), step_size)
    return [b.Sub(b.Mul(weight, retained), change), mean, square]


def _sgd_update(b: Builder, weight: ir.Value, gradient: ir.Value, *rest: ir.Value) -> list[ir.Value]:
    velocity, rate, momentum, decay = rest
    if constant_list(decay) != [0]:
        gradient = b.Add(gradient, b.Mul(weight, decay))
    if not is_absent(velocity):
        gradient = velocity = b.Add(b.Mul(velocity, momentum), gradient)
    return [b.Sub(weight, b.Mul(gradient, rate)), velocity]


def _form(update: Callable[..., list[ir.Value]], b: Builder, node: ir.Node) -> Replacement:
    """onnxruntime combines a scalar with a tensor 30 times more slowly if the tensor's last axis has size 1,
    as a pointwise convolution's weight has. Such tensors are worked flat."""
    inputs = required_inputs(node, len(node.inputs))
    dims = dims_of(inputs[0])
    if len(dims) < 2 or dims[-1] != 1:
        return update(b, *inputs)
    flat = [b.Reshape(x, [-1]) if x.shape and len(x.shape) > 1 else x for x in inputs]
    return [y if is_absent(y) else b.reshape(y, b.shape(inputs[0])) for y in update(b, *flat)]


def _assumed(node: ir.Node) -> list[Fact]:
    facts = list(map(fact_of, node.inputs))
    return [
        Fact(dtype, [*[None] * len(dims[:-1]), dims[-1] if dims[-1] in (0, 1) else None] if dims else [])
        for dtype, dims in facts
    ]


def _l2_norm(b: Builder, node: ir.Node) -> Replacement:
    """The kernel sums in float64. This form overflows from a norm of 1e19 on, as PyTorch's does."""
    return b.Reshape(b.ReduceL2(*required_inputs(node, 1), keepdims=0), [1])


OPERATORS = [
    Operator(
        "AdamWUpdate",
        ("W", "dW", "Mean", "Square", "mean_rate", "square_rate", "retained", "step_size", "eps"),
        ("next_W", "next_Mean", "next_Square"),
        (),
        like(0, 0, 0),
        functools.partial(_form, _adamw_update),
        assumed=_assumed,
    ),
    Operator(
        "SgdUpdate",
        ("W", "dW", "Velocity", "learning_rate", "momentum", "weight_decay"),
        ("next_W", "next_Velocity"),
        (),
        like(0, 2),
        functools.partial(_form, _sgd_update),
        assumed=_assumed,
    ),
    Operator("L2Norm", ("X",), ("Y",), (), lambda node: [Fact(input_fact(node, 0).dtype, [1])], _l2_norm),
]
