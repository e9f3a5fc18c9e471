"""Our fused activations."""

from __future__ import annotations

from typing import Any

import numpy as np

from onnx_poolgrad.reference.arrays import Array, is_absent, like, wide
from onnx_poolgrad.reference.nodes import activations as stock


def _mish_slope(x: Array) -> Array:
    gate = np.tanh(np.logaddexp(0, x))
    return wide(gate + x * (1 - gate**2) * np.exp(-np.logaddexp(0, -x)))


def activate(x: Array, activation: str = "none", alpha: float = 1.0, **_: Any) -> Array:
    return wide(
        {
            "none": lambda: x,
            "relu": lambda: np.maximum(x, 0),
            "relu6": lambda: np.clip(x, 0, 6),
            "leaky_relu": lambda: np.where(x > 0, x, alpha * x),
            "silu": lambda: stock.quick_gelu(x, alpha),
            "hard_swish": lambda: x * np.clip(x + 3, 0, 6) / 6,
            "gelu": lambda: stock.gelu(x),
            "gelu_tanh": lambda: stock.fast_gelu(x),
            "mish": lambda: x * np.tanh(np.logaddexp(0, x)),
        }[activation]()  # type: ignore[no-untyped-call]
    )


def pass_back(dy: Array, x: Array, activation: str = "none", alpha: float = 1.0, **_: Any) -> Array:
    return wide(
        {
            "none": lambda: dy,
            "relu": lambda: np.where(x > 0, dy, 0),
            "relu6": lambda: np.where((x > 0) & (x < 6), dy, 0),
            "leaky_relu": lambda: np.where(x > 0, dy, alpha * dy),
            "silu": lambda: stock.quick_gelu_grad(dy, x, alpha),
            "hard_swish": lambda: np.where(x <= -3, 0, np.where(x < 3, dy * (x / 3 + 0.5), dy)),
            "gelu": lambda: stock.gelu_grad(dy, x),
            "gelu_tanh": lambda: stock.fast_gelu_grad(dy, x),
            "mish": lambda: dy * _mish_slope(x),
        }[activation]()  # type: ignore[no-untyped-call]
    )


def activation(x: Array, gate: Array, **attributes: Any) -> Array:
    return like(activate(wide(x), **attributes) * (1 if is_absent(gate) else gate), x)


def activation_grad(dy: Array, x: Array, gate: Array, **attributes: Any) -> tuple[Array, Array]:
    if is_absent(gate):
        return like(pass_back(wide(dy), wide(x), **attributes), x), gate
    dx, d_gate = pass_back(wide(dy) * gate, wide(x), **attributes), dy * activate(wide(x), **attributes)
    return like(dx, x), like(d_gate, x)


FUNCTIONS = {"Activation": activation, "ActivationGrad": activation_grad}
