"""Our norms and activations. They compute in float32 at least, and give the type of their X."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from onnx_poolgrad.graph.domains import DOMAIN
from onnx_poolgrad.runtime.xla.ops.arithmetic import softplus
from onnx_poolgrad.runtime.xla.ops.table import ABSENT, NARROW, Tensor, is_given, plus, register, where, wide

# Each `where` is turned so that NaN passes, and so that the slope at a kink is PyTorch's.
_CURVES: dict[str, Callable[[Tensor, float], Tensor]] = {
    "none": lambda x, _: x,
    "relu": lambda x, _: where(x <= 0, 0, x),
    "relu6": lambda x, _: where(x <= 0, 0, where(x >= 6, 6, x)),
    "leaky_relu": lambda x, alpha: where(x <= 0, alpha * x, x),
    "silu": lambda x, alpha: x * lax.logistic(alpha * x),
    "hard_swish": lambda x, _: where(x <= -3, 0, where(x >= 3, x, x * (x + 3) / 6)),
    "gelu": lambda x, _: 0.5 * x * (1 + lax.erf(x * math.sqrt(0.5))),
    "gelu_tanh": lambda x, _: 0.5 * x * (1 + jnp.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))),
    "mish": lambda x, _: x * jnp.tanh(softplus(x)),
}


def _activated(x: Tensor, given: dict[str, Any]) -> Tensor:
    return _CURVES[given.get("activation", "none")](jnp.asarray(wide(x)), given.get("alpha", 1.0))


def _passed_back(dy: Tensor, x: Tensor, given: dict[str, Any]) -> Tensor:
    return jax.vjp(lambda x: _activated(x, given), wide(x))[1](wide(dy))[0]


def _activation(x: Tensor, gate: Tensor, **given: Any) -> Tensor:
    y = _activated(x, given)
    return (y * wide(gate) if is_given(gate) else y).astype(x.dtype)


def _activation_grad(dy: Tensor, x: Tensor, gate: Tensor, **given: Any) -> tuple[Tensor, Tensor]:
    if not is_given(gate):
        return _passed_back(dy, x, given).astype(x.dtype), ABSENT
    dx, d_gate = _passed_back(wide(dy) * wide(gate), x, given), wide(dy) * _activated(x, given)
    return dx.astype(x.dtype), d_gate.astype(gate.dtype)


class _View:
    """X with its channels last, and those parted into groups if it has any."""

    def __init__(
        self, x: Tensor, over: str = "batch", groups: int = 1, channels_last: int = 1, **_: Any
    ) -> None:
        self.over, self._axis = over, -1 if channels_last or over in ("last", "rms") else 1
        sizes = list(x.shape)
        channels = sizes.pop(self._axis)
        self._channels = (groups, channels // groups) if over == "group" else (channels,)
        self._moved, self._shape, self.rows = (
            (*sizes, channels),
            (*sizes, *self._channels),
            tuple(range(len(sizes))),
        )
        last = len(self._shape) - 1
        self._axes = {"batch": self.rows, "group": (*self.rows[1:], last)}.get(over, (last,))
        self._kept = [1 if axis in self._axes else size for axis, size in enumerate(self._shape)]
        self.count = max(1, math.prod(self._shape[axis] for axis in self._axes))

    def of(self, x: Tensor) -> Tensor:
        return wide(jnp.moveaxis(x, self._axis, -1).reshape(self._shape))

    def restored(self, viewed: Tensor) -> Tensor:
        return jnp.moveaxis(viewed.reshape(self._moved), -1, self._axis)

    def weights(self, vector: Tensor) -> Tensor:
        return wide(vector).reshape(self._channels)

    def statistic(self, stored: Tensor) -> Tensor:
        return wide(stored).reshape(self._kept)

    def stored(self, statistic: Tensor) -> Tensor:
        return statistic.reshape(
            (self._shape[0], self._channels[0]) if self.over == "group" else statistic.size
        )

    def mean(self, items: Tensor) -> Tensor:
        return items.sum(self._axes, keepdims=True) / self.count

    def moments(self, items: Tensor, is_rounded: bool) -> tuple[Tensor, Tensor]:
        """One pass serves items with only bfloat16's digits. Measured from one of them, they lose none."""
        if self.over == "rms":
            square = self.mean(items * items)
            return jnp.zeros_like(square), square
        if not (is_rounded and items.size):
            mean = self.mean(items)
            return mean, self.mean(jnp.square(items - mean))
        pivot = lax.slice(items, [0] * items.ndim, self._kept)
        offset, square = self.mean(items - pivot), self.mean(jnp.square(items - pivot))
        return pivot + offset, jnp.maximum(square - offset * offset, 0)

    def unit(self, items: Tensor, mean: Tensor, inverse: Tensor) -> Tensor:
        return (items if self.over == "rms" else items - self.statistic(mean)) * self.statistic(inverse)

    def affine(self, unit: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
        unit = unit * self.weights(scale) if is_given(scale) else unit
        return unit + self.weights(bias) if is_given(bias) else unit


def _normalization(
    x: Tensor, scale: Tensor, bias: Tensor, addend: Tensor, mean: Tensor, inverse: Tensor, **given: Any
) -> tuple[Tensor, ...]:
    view, statistics = _View(x, **given), [ABSENT] * 3
    items = view.of(x)
    if not is_given(inverse):
        mean, variance = map(view.stored, view.moments(items, x.dtype == NARROW))
        inverse = lax.rsqrt(variance + given.get("epsilon", 1e-5))
        statistics = [mean, inverse, variance]
    y = view.restored(view.affine(view.unit(items, mean, inverse), scale, bias))
    return _activated(plus(y, addend), given).astype(x.dtype), *statistics


def _normalization_grad(
    *inputs: Tensor, frozen: int = 0, with_sum: int = 0, **given: Any
) -> tuple[Tensor, ...]:
    dy, x, scale, bias, y, mean, inverse, addend = inputs
    view = _View(x, **given)
    unit = view.unit(view.of(x), mean, inverse)
    d_sum = _passed_back(view.of(dy), view.of(y) if is_given(y) else view.affine(unit, scale, bias), given)
    d_scale, d_bias = (d_sum * unit).sum(view.rows), d_sum.sum(view.rows)
    if frozen:
        d_unit = view.affine(d_sum, scale, ABSENT)
    elif view.over == "batch":  # The weights' gradients are the sums that it needs.
        d_unit = view.affine(d_sum - d_bias / view.count - unit * (d_scale / view.count), scale, ABSENT)
    else:
        direct = view.affine(d_sum, scale, ABSENT)
        d_unit = direct - unit * view.mean(direct * unit)
        d_unit = d_unit if view.over == "rms" else d_unit - view.mean(direct)
    dx = plus(view.restored(d_unit * view.statistic(inverse)), addend)
    dtype = jnp.promote_types(x.dtype, addend.dtype) if is_given(addend) else x.dtype
    d_addend = view.restored(d_sum).astype(dy.dtype) if with_sum else ABSENT
    return dx.astype(dtype), d_scale.ravel(), d_bias.ravel(), d_addend


register(
    DOMAIN,
    takes_halves=True,
    Activation=_activation,
    ActivationGrad=_activation_grad,
    Normalization=_normalization,
    NormalizationGrad=_normalization_grad,
)
