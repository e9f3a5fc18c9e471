"""Our fused normalisation. Every kind works on [sets, cells, groups, channels of a group]."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from onnx_poolgrad.reference.arrays import Array, is_absent, like, plus, wide
from onnx_poolgrad.reference.families.activations import activate, pass_back


class _Layout:
    def __init__(
        self, x: Array, over: str = "batch", groups: int = 1, channels_last: int = 1, **_: Any
    ) -> None:
        self._axis = -1 if channels_last or over in ("last", "rms") else 1
        self._moved = np.moveaxis(x, self._axis, -1).shape
        channels, rows = self._moved[-1], math.prod(self._moved[:-1])
        self.is_centred, self.shape = (
            over != "rms",
            {
                "batch": (1, rows, channels, 1),
                "group": (len(x), math.prod(self._moved[1:-1]), groups, channels // groups),
            }.get(over, (rows, 1, 1, channels)),
        )
        self.statistics = (len(x), groups) if over == "group" else (self.shape[0] * self.shape[2],)

    def grouped(self, x: Array) -> Array:
        return np.moveaxis(wide(x), self._axis, -1).reshape(self.shape)

    def stored(self, grouped: Array) -> Array:
        return np.moveaxis(grouped.reshape(self._moved), -1, self._axis)

    def weights(self, vector: Array, default: float) -> Array:
        return wide(default) if is_absent(vector) else wide(vector).reshape(self.shape[2:])

    def statistic(self, stored: Array) -> Array:
        return wide(stored).reshape(self.shape[0], 1, self.shape[2], 1)

    def mean(self, grouped: Array) -> Array:
        return wide(grouped.sum((1, 3), keepdims=True) / max(1, self.shape[1] * self.shape[3]))


def normalization(
    x: Array,
    scale: Array,
    bias: Array,
    addend: Array,
    given_mean: Array,
    given_inverse: Array,
    **attributes: Any,
) -> tuple[Array, ...]:
    layout = _Layout(x, **attributes)
    items = layout.grouped(x)
    if is_absent(given_inverse):
        mean = layout.mean(items) * layout.is_centred
        variance = layout.mean((items - mean) ** 2)
        inverse = (variance + attributes.get("epsilon", 1e-5)) ** -0.5
        statistics = [like(value.reshape(layout.statistics), x) for value in (mean, inverse, variance)]
    else:
        mean, inverse = layout.statistic(given_mean), layout.statistic(given_inverse)
        statistics = [np.zeros(0, x.dtype)] * 3
    y = layout.stored((items - mean) * inverse * layout.weights(scale, 1) + layout.weights(bias, 0))
    return like(activate(plus(y, addend), **attributes), x), *statistics


def normalization_grad(
    dy: Array,
    x: Array,
    scale: Array,
    bias: Array,
    y: Array,
    mean: Array,
    inverse: Array,
    addend: Array,
    **attributes: Any,
) -> tuple[Array, ...]:
    layout = _Layout(x, **attributes)
    unit = (layout.grouped(x) - layout.statistic(mean)) * layout.statistic(inverse)
    argument = (
        unit * layout.weights(scale, 1) + layout.weights(bias, 0) if is_absent(y) else layout.grouped(y)
    )
    d_sum = pass_back(layout.grouped(dy), argument, **attributes)
    d_unit = d_sum * layout.weights(scale, 1)
    if not attributes.get("frozen"):
        d_unit = d_unit - layout.mean(d_unit) * layout.is_centred - unit * layout.mean(d_unit * unit)
    results = (
        plus(layout.stored(d_unit * layout.statistic(inverse)), addend),
        (d_sum * unit).sum((0, 1)).ravel(),
        d_sum.sum((0, 1)).ravel(),
        layout.stored(d_sum) if attributes.get("with_sum") else np.zeros(0),
    )
    return tuple(like(result, x) for result in results)


FUNCTIONS = {"Normalization": normalization, "NormalizationGrad": normalization_grad}
