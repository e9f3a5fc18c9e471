"""ONNX's forward pooling operators, whose versions in onnx.reference go wrong at the input's edges."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from onnx_poolgrad.graph.window import Axis, Window, flag
from onnx_poolgrad.reference.arrays import Array, like, wide
from onnx_poolgrad.reference.pooling import NO_WINNER, counts, find_winners
from onnx_poolgrad.reference.taps import cells_under, output_shape, taps


def max_pool(x: Array, **attributes: Any) -> tuple[Array, Array]:
    """Y and Indices. A window wholly in padding gives -inf and the index -1, which no gradient accepts."""
    axes = _axes("MaxPool", x, attributes)
    y, winners = find_winners(wide(x), axes)
    column_major = flag("MaxPool", "storage_order", attributes.get("storage_order"))
    cells = list(zip(axes, cells_under(axes, np.maximum(winners, 0)), strict=True))
    indices = np.arange(math.prod(x.shape[:2]), dtype=np.int64).reshape(x.shape[:2] + (1,) * len(axes))
    for axis, cell in reversed(cells) if column_major else cells:
        indices = indices * axis.size + cell
    if np.issubdtype(x.dtype, np.integer):
        y = np.maximum(y, np.iinfo(x.dtype).min)
    return like(y, x), np.where(winners == NO_WINNER, -1, indices)


def average_pool(x: Array, **attributes: Any) -> Array:
    axes = _axes("AveragePool", x, attributes)
    include_pad = flag("AveragePool", "count_include_pad", attributes.get("count_include_pad"))
    return like(_window_sums(wide(x), axes) / counts(axes, include_pad), x)


def lp_pool(x: Array, p: float = 2, **attributes: Any) -> Array:
    return like(_window_sums(np.abs(wide(x)) ** p, _axes("LpPool", x, attributes)) ** (1 / float(p)), x)


def global_average_pool(x: Array) -> Array:
    return like(wide(x).mean(axis=tuple(range(2, x.ndim)), keepdims=True), x)


def _axes(op: str, x: Array, attributes: dict[str, Any]) -> tuple[Axis, ...]:
    return Window.from_attributes(attributes, op).axes(x.shape[2:], op)


def _window_sums(x: Array, axes: tuple[Axis, ...]) -> Array:
    sums = np.zeros(output_shape(x.shape, axes))
    for tap in taps(axes):
        sums[tap.windows] += x[tap.cells]
    return sums
