"""Our eight operators as NumPy functions. Inputs and attributes are those of the nodes, by the same names."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from onnx_poolgrad.graph.window import NO_POSITION, Axis, Window
from onnx_poolgrad.reference.arrays import (
    Array,
    Shape,
    as_stored,
    channels_first,
    channels_first_shape,
    like,
    stored_shape,
    wide,
)
from onnx_poolgrad.reference.checks import check_inputs
from onnx_poolgrad.reference.taps import adaptive_windows, output_shape, taps

NO_WINNER = -1


@np.errstate(all="ignore")
def average_pool_grad(dy: Array, x_shape: Array, **attributes: Any) -> Array:
    """Each window hands dY, over its divisor, to every cell under it."""
    check_inputs("AveragePoolGrad", (dy, x_shape), attributes)
    shape, axes, last = _geometry(x_shape, attributes)
    divisor = attributes.get("divisor_override") or counts(axes, bool(attributes.get("count_include_pad")))
    share = wide(channels_first(dy, last)) / divisor
    dx = np.zeros(shape)
    for tap in taps(axes):
        dx[tap.cells] += share[tap.windows]
    return like(as_stored(dx, last), dy)


@np.errstate(all="ignore")
def max_pool_grad(dy: Array, x: Array, **attributes: Any) -> Array:
    """Each window hands dY to its winner, which is found again in X."""
    check_inputs("MaxPoolGrad", (dy, x), attributes)
    shape, axes, last = _geometry(x.shape, attributes)
    _, winners = find_winners(wide(channels_first(x, last)), axes)
    return like(as_stored(_to_winners(channels_first(dy, last), winners, shape, axes), last), dy)


@np.errstate(all="ignore")
def max_pool_grad_from_indices(dy: Array, indices: Array, x_shape: Array, **attributes: Any) -> Array:
    """Each element of dY is added to the cell that its index names."""
    check_inputs("MaxPoolGradFromIndices", (dy, indices, x_shape), attributes)
    shape = tuple(x_shape.tolist())
    # storage_order=1 numbers the cells as if X's spatial axes were stored in reverse.
    order = list(range(len(shape)))
    if attributes.get("storage_order"):
        spatial = slice(1, -1) if attributes.get("channels_last") else slice(2, None)
        order[spatial] = reversed(order[spatial])
    dx = np.bincount(indices.ravel(), weights=wide(dy).ravel(), minlength=math.prod(shape))
    return like(dx.reshape([shape[axis] for axis in order]).transpose(order), dy)


@np.errstate(all="ignore")
def max_pool_with_positions(x: Array, **attributes: Any) -> tuple[Array, Array]:
    """Each window's maximum, and the number of the tap that holds it."""
    check_inputs("MaxPoolWithPositions", (x,), attributes)
    _, axes, last = _geometry(x.shape, attributes)
    y, winners = find_winners(wide(channels_first(x, last)), axes)
    positions = np.where(winners == NO_WINNER, NO_POSITION, winners).astype(np.uint8)
    return like(as_stored(y, last), x), as_stored(positions, last)


@np.errstate(all="ignore")
def max_pool_grad_from_positions(dy: Array, positions: Array, x_shape: Array, **attributes: Any) -> Array:
    """Each window hands dY to the cell under its recorded tap. No tap has the number NO_POSITION."""
    check_inputs("MaxPoolGradFromPositions", (dy, positions, x_shape), attributes)
    shape, axes, last = _geometry(x_shape, attributes)
    dx = _to_winners(channels_first(dy, last), channels_first(positions, last), shape, axes)
    return like(as_stored(dx, last), dy)


@np.errstate(all="ignore")
def adaptive_average_pool(x: Array, **attributes: Any) -> Array:
    """Each adaptive window's mean."""
    check_inputs("AdaptiveAveragePool", (x,), attributes)
    last, outputs = attributes.get("channels_last"), tuple(attributes["output_size"])
    values = wide(channels_first(x, last))
    y = np.empty(values.shape[:2] + outputs)
    for window, cells in adaptive_windows(values.shape[2:], outputs):
        y[window] = values[cells].mean(axis=tuple(range(2, x.ndim)), keepdims=True)
    return like(as_stored(y, last), x)


@np.errstate(all="ignore")
def adaptive_average_pool_grad(dy: Array, x_shape: Array, **attributes: Any) -> Array:
    """Each adaptive window shares dY evenly among its cells."""
    check_inputs("AdaptiveAveragePoolGrad", (dy, x_shape), attributes)
    last = attributes.get("channels_last")
    gradient = wide(channels_first(dy, last))
    dx = np.zeros(channels_first_shape(x_shape, last))
    for window, cells in adaptive_windows(dx.shape[2:], gradient.shape[2:]):
        dx[cells] += gradient[window] / math.prod(dx[cells].shape[2:])
    return like(as_stored(dx, last), dy)


@np.errstate(all="ignore")
def adaptive_max_pool(x: Array, **attributes: Any) -> tuple[Array, Array]:
    """Each adaptive window's maximum, and its flat index in X as stored."""
    check_inputs("AdaptiveMaxPool", (x,), attributes)
    last, outputs = attributes.get("channels_last"), tuple(attributes["output_size"])
    values = wide(channels_first(x, last))
    cell_indices = channels_first(np.arange(x.size, dtype=np.int64).reshape(x.shape), last)
    planes = values.shape[:2]
    indices = np.empty(stored_shape(planes + outputs, last), np.int64)
    for window, cells in adaptive_windows(values.shape[2:], outputs):
        flat = (*planes, math.prod(values[cells].shape[2:]))
        # argmax takes the first NaN, else the first maximum.
        winner = values[cells].reshape(flat).argmax(axis=2, keepdims=True)
        index = np.take_along_axis(cell_indices[cells].reshape(flat), winner, axis=2)
        channels_first(indices, last)[window] = index.reshape(planes + (1,) * len(outputs))
    return x.ravel()[indices], indices


FUNCTIONS: Mapping[str, Callable[..., Array | tuple[Array, Array]]] = {
    "AveragePoolGrad": average_pool_grad,
    "MaxPoolGrad": max_pool_grad,
    "MaxPoolGradFromIndices": max_pool_grad_from_indices,
    "MaxPoolWithPositions": max_pool_with_positions,
    "MaxPoolGradFromPositions": max_pool_grad_from_positions,
    "AdaptiveAveragePool": adaptive_average_pool,
    "AdaptiveAveragePoolGrad": adaptive_average_pool_grad,
    "AdaptiveMaxPool": adaptive_max_pool,
}


def counts(axes: Sequence[Axis], include_pad: bool) -> Array:
    """Each window's divisor. A window over no cells has nothing to divide, and gets 1."""
    per_axis = [wide([axis.count(window, include_pad) for window in range(axis.output)]) for axis in axes]
    return wide(np.maximum(functools.reduce(np.multiply.outer, per_axis), 1))


def find_winners(x: Array, axes: Sequence[Axis]) -> tuple[Array, Array]:
    """Each window's maximum and its tap's number; -inf and NO_WINNER for a window wholly in padding."""
    best = np.full(output_shape(x.shape, axes), -np.inf)
    winners = np.full(best.shape, NO_WINNER, np.int64)
    for tap in taps(axes):
        rival, holder = x[tap.cells], best[tap.windows]
        is_first = winners[tap.windows] == NO_WINNER
        wins = is_first | (rival > holder) | (np.isnan(rival) & ~np.isnan(holder))
        np.copyto(holder, rival, where=wins)
        np.copyto(winners[tap.windows], tap.number, where=wins)
    return best, winners


def _to_winners(dy: Array, winners: Array, x_shape: Shape, axes: Sequence[Axis]) -> Array:
    gradient, dx = wide(dy), np.zeros(x_shape)
    for tap in taps(axes):
        # A choice and not a product, because 0 * inf would spread NaN to the losers.
        dx[tap.cells] += np.where(winners[tap.windows] == tap.number, gradient[tap.windows], 0)
    return dx


def _geometry(x_shape: Array | Shape, attributes: Mapping[str, Any]) -> tuple[Shape, Sequence[Axis], bool]:
    """X's shape with channels first, the window laid over it, and whether channels are stored last."""
    last = bool(attributes.get("channels_last"))
    shape = channels_first_shape(x_shape, last)
    return shape, Window.from_attributes(attributes).axes(shape[2:]), last
