"""Activations and their gradients. Mind which gradients take the forward output Y, and which the input X."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np

from onnx_poolgrad.reference.arrays import Array, Shape, like, wide

_TANH_SCALE = math.sqrt(2 / math.pi)
_TANH_CUBIC = 0.044715


def relu_grad(dy: Array, y: Array) -> Array:
    return like(np.where(wide(y) > 0, wide(dy), 0), dy)


def leaky_relu_grad(dy: Array, y: Array, alpha: float = 0.01) -> Array:
    return like(np.where(wide(y) > 0, wide(dy), alpha * wide(dy)), dy)


def tanh_grad(dy: Array, y: Array) -> Array:
    return like(wide(dy) * (1 - wide(y) ** 2), dy)


def sigmoid_grad(dy: Array, y: Array) -> Array:
    return like(wide(dy) * wide(y) * (1 - wide(y)), dy)


def erf(x: Array) -> Array:
    values = np.fromiter(map(math.erf, wide(x).flat), np.float64, x.size)
    return like(values.reshape(x.shape), x)


def gelu(x: Array, bias: Array | None = None, approximate: str = "none") -> Array:
    if approximate == "tanh":
        return fast_gelu(x, bias)
    z = _biased(x, bias)
    return like(z * _normal_cdf(z), x)


def gelu_grad(dy: Array, x: Array, bias: Array | None = None) -> Array:
    z = _biased(x, bias)
    return like(wide(dy) * (_normal_cdf(z) + z * np.exp(-z * z / 2) / math.sqrt(2 * math.pi)), dy)


def fast_gelu(x: Array, bias: Array | None = None) -> Array:
    z = _biased(x, bias)
    return like(z * (1 + _gelu_tanh(z)) / 2, x)


def fast_gelu_grad(dy: Array, x: Array, bias: Array | None = None) -> Array:
    z = _biased(x, bias)
    tanh, inner_slope = _gelu_tanh(z), _TANH_SCALE * (1 + 3 * _TANH_CUBIC * z * z)
    return like(wide(dy) * (1 + tanh + z * (1 - tanh * tanh) * inner_slope) / 2, dy)


def quick_gelu(x: Array, alpha: float = 1.702) -> Array:
    return like(wide(x) * sigmoid(alpha * wide(x)), x)


def quick_gelu_grad(dy: Array, x: Array, alpha: float = 1.702) -> Array:
    gate = sigmoid(alpha * wide(x))
    return like(wide(dy) * gate * (1 + alpha * wide(x) * (1 - gate)), dy)


def softmax(x: Array, *, opset: int, axis: int | None = None) -> Array:
    return like(np.exp(log_probabilities(x, _softmax_axes(x, axis, opset))), x)


def log_softmax(x: Array, *, opset: int, axis: int | None = None) -> Array:
    return like(log_probabilities(x, _softmax_axes(x, axis, opset)), x)


def softmax_grad(dy: Array, y: Array, axis: int | None = None, version: int = 1) -> Array:
    inner = (wide(dy) * wide(y)).sum(axis=_softmax_axes(y, axis, version), keepdims=True)
    return like(wide(y) * (wide(dy) - inner), dy)


def log_softmax_grad(dy: Array, y: Array, axis: int | None = None, version: int = 1) -> Array:
    total = wide(dy).sum(axis=_softmax_axes(y, axis, version), keepdims=True)
    return like(wide(dy) - np.exp(wide(y)) * total, dy)


bias_gelu, bias_gelu_grad_dx, bias_fast_gelu_grad_dx = gelu, gelu_grad, fast_gelu_grad
softmax_grad_13, log_softmax_grad_13 = (partial(f, version=13) for f in (softmax_grad, log_softmax_grad))


def log_probabilities(x: Array, axes: Shape) -> Array:
    shifted = wide(x) - wide(x).max(axis=axes, keepdims=True, initial=-np.inf)
    return wide(shifted - np.log(np.exp(shifted).sum(axis=axes, keepdims=True)))


def _softmax_axes(x: Array, axis: int | None, opset: int) -> Shape:
    """Before opset 13, a softmax runs over all axes from `axis` on."""
    if opset >= 13:
        return (-1 if axis is None else axis,)
    return tuple(range(x.ndim))[1 if axis is None else axis :]


def _biased(x: Array, bias: Array | None) -> Array:
    return wide(x) if bias is None else wide(x) + wide(bias)


def _normal_cdf(z: Array) -> Any:
    return (1 + erf(wide(z / math.sqrt(2)))) / 2


def _gelu_tanh(z: Array) -> Any:
    return np.tanh(_TANH_SCALE * z * (1 + _TANH_CUBIC * z * z))


def sigmoid(z: Array) -> Any:
    return 1 / (1 + np.exp(-z))
