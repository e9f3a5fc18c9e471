"""Which input cell lies under each tap of each window. Every windowed rule is a loop over these taps."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from onnx_poolgrad.graph.window import Axis, adaptive_bounds, ceil_div
from onnx_poolgrad.reference.arrays import Array, Shape, along

Selection = tuple[Any, ...]


class Tap(NamedTuple):
    """`x[cells]` lies under this tap in the windows `y[windows]`; in all others the tap is in padding."""

    number: int
    windows: Selection
    cells: Selection


def taps(axes: Sequence[Axis]) -> Iterator[Tap]:
    """The taps that touch the input, in row-major order."""
    for along_each_axis in itertools.product(*(_axis_taps(axis) for axis in axes)):
        offset, windows, cells = zip(*along_each_axis, strict=True)
        number = int(np.ravel_multi_index(offset, [axis.kernel for axis in axes]))
        yield Tap(number, (..., *windows), (..., *cells))


def _axis_taps(axis: Axis) -> Iterator[tuple[int, slice, slice]]:
    earliest = axis.taps_within(axis.output - 1, 0, axis.size).start
    latest = min(axis.kernel, axis.taps_within(0, 0, axis.size).stop)
    for tap in range(earliest, latest):
        origin = axis.start(0) + tap * axis.dilation
        first = max(0, ceil_div(-origin, axis.stride))
        stop = min(axis.output, ceil_div(axis.size - origin, axis.stride))
        if first < stop:
            cells = slice(origin + first * axis.stride, origin + (stop - 1) * axis.stride + 1, axis.stride)
            yield tap, slice(first, stop), cells


def output_shape(x_shape: Shape, axes: Sequence[Axis]) -> Shape:
    return (*x_shape[:2], *(axis.output for axis in axes))


def cells_under(axes: Sequence[Axis], numbers: Array) -> list[Array]:
    """Per spatial axis, the input coordinate under one chosen tap of each window."""
    offsets = np.unravel_index(numbers.ravel(), [axis.kernel for axis in axes])
    return [
        along(2 + index, numbers.ndim, [axis.start(window) for window in range(axis.output)])
        + offset.reshape(numbers.shape) * axis.dilation
        for index, (axis, offset) in enumerate(zip(axes, offsets, strict=True))
    ]


def adaptive_windows(sizes: Shape, outputs: Shape) -> Iterator[tuple[Selection, Selection]]:
    """Pairs (window, cells): `y[window]` pools `x[cells]`. Both selections keep every axis."""
    per_axis = [
        [(slice(i, i + 1), slice(*bounds)) for i, bounds in enumerate(adaptive_bounds(size, output))]
        for size, output in zip(sizes, outputs, strict=True)
    ]
    for along_each_axis in itertools.product(*per_axis):
        window, cells = zip(*along_each_axis, strict=True)
        yield (..., *window), (..., *cells)
