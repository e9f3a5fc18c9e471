"""Our norms and activations. They compute in float32 at least, and give the type of their X."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from onnx_poolgrad.graph.domains import DOMAIN
from onnx_poolgrad.runtime.xla.ops.arithmetic import softplus
from onnx_poolgrad.runtime.xla.ops.table import (
    ABSENT,
    NARROW,
    Tensor,
    apart,
    is_given,
    plus,
    register,
    where,
    wide,
)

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
        rows = (sizes[0], math.prod(sizes[1:])) if over == "group" else (math.prod(sizes),)
        self._moved, self._shape = (*sizes, channels), (*rows, *self._channels)
        self.rows = tuple(range(len(rows)))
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

    def means(self, *items: Tensor) -> list[Tensor]:
        return [total.reshape(self._kept) / self.count for total in _sums(items, self._axes)]

    def moments(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """One pass serves items with only bfloat16's digits. Measured from one of them, they lose none."""
        items = self.of(x)
        if self.over == "rms":
            square = self.mean(items * items)
            return jnp.zeros_like(square), square
        if x.dtype != NARROW or not x.size or self.over == "last":
            mean = self.mean(items)
            return mean, self.mean(jnp.square(items - mean))
        pivot = lax.slice(items, [0] * items.ndim, self._kept)
        # XLA would store a difference that both sums read.
        offset, square = self.means(items - pivot, jnp.square(pivot - items))
        return pivot + offset, jnp.maximum(square - offset * offset, 0)

    def centred(self, x: Tensor, mean: Tensor) -> Tensor:
        return self.of(x) if self.over == "rms" else self.of(x) - self.statistic(mean)

    def scaled(self, items: Tensor, scale: Tensor) -> Tensor:
        return items * self.weights(scale) if is_given(scale) else items

    def normalized(self, x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, inverse: Tensor) -> Tensor:
        shift = self.weights(bias) if is_given(bias) else 0
        if self.over in ("last", "rms"):
            return self.scaled(self.centred(x, mean) * self.statistic(inverse), scale) + shift
        gain = self.scaled(self.statistic(inverse), scale)
        if x.dtype != NARROW:
            return self.centred(x, mean) * gain + shift
        gain, shift = apart(gain, shift - self.statistic(mean) * gain)
        return self.of(x) * gain + shift


def _sums(terms: Sequence[Tensor], axes: Sequence[int]) -> Sequence[Tensor]:
    """In one pass, whose partial sums also take one kernel."""
    zeros = [np.zeros((), x.dtype) for x in terms]
    return lax.reduce(list(terms), zeros, lambda xs, ys: list(map(lax.add, xs, ys)), tuple(axes))  # type: ignore[no-any-return]


def _normalization(
    x: Tensor, scale: Tensor, bias: Tensor, addend: Tensor, mean: Tensor, inverse: Tensor, **given: Any
) -> tuple[Tensor, ...]:
    view, statistics = _View(x, **given), [ABSENT] * 3
    if not is_given(inverse):
        mean, variance = map(view.stored, view.moments(x))
        inverse = lax.rsqrt(variance + given.get("epsilon", 1e-5))
        statistics = [mean, inverse, variance]
    y = view.restored(view.normalized(x, scale, bias, mean, inverse))
    return _activated(plus(y, addend), given).astype(x.dtype), *statistics


def _normalization_grad(
    *inputs: Tensor, frozen: int = 0, with_sum: int = 0, **given: Any
) -> tuple[Tensor, ...]:
    """Two passes, each from what is stored. XLA would keep what they share, in float32."""
    dy, x, scale, bias, y, mean, inverse, addend = inputs
    view = _View(x, **given)

    def terms(dy: Tensor, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        argument = view.of(y) if is_given(y) else view.normalized(x, scale, bias, mean, inverse)
        return _passed_back(view.of(dy), argument, given), view.centred(x, mean)

    dy, (x, y) = dy.astype(x.dtype), apart(x, y)
    (d_sum, centred), spread = terms(dy, x, y), view.statistic(inverse)
    dots, d_bias = _sums([d_sum * centred * (1 if view.over == "batch" else spread), d_sum], view.rows)
    if view.over == "batch":  # The weights' gradients are the sums that it needs.
        gain, d_scale = view.scaled(spread, scale), dots * wide(inverse)
        slope, offset = gain * spread * (d_scale / view.count), gain * (d_bias / view.count)
    else:
        gain, d_scale, direct = spread, dots, view.scaled(d_sum, scale)
        slope, offset = (spread * each for each in view.means(direct * centred, direct))
        slope = slope * spread * spread
    dy, x, y, gain, slope, offset = apart(dy, x, y, gain, slope, offset)
    d_sum, centred = terms(dy, x, y)
    dx = gain * (d_sum if view.over == "batch" else view.scaled(d_sum, scale))
    if not frozen:
        dx = dx - centred * slope - (0 if view.over == "rms" else offset)
    dtype = jnp.promote_types(x.dtype, addend.dtype) if is_given(addend) else x.dtype
    d_addend = view.restored(d_sum).astype(dy.dtype) if with_sum else ABSENT
    return plus(view.restored(dx), addend).astype(dtype), d_scale.ravel(), d_bias.ravel(), d_addend


register(
    DOMAIN,
    takes_halves=True,
    Activation=_activation,
    ActivationGrad=_activation_grad,
    Normalization=_normalization,
    NormalizationGrad=_normalization_grad,
)
