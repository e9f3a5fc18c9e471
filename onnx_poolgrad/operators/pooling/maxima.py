"""Max pooling and its gradient without MaxPool's indices or a scatter, and the indices themselves.

A window's first maximum in row-major order is the first best of its rows' first maxima. So one axis is
pooled at a time, the last one first, and the number of nodes does not grow with the window.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import onnx_ir as ir

from onnx_poolgrad.graph.builder import Builder, Size, product
from onnx_poolgrad.operators.pooling.sweeps import Sweep, WindowSweep, times

INT32, INT64 = ir.DataType.INT32, ir.DataType.INT64


def maxima(b: Builder, x: ir.Value, sweeps: Sequence[Sweep]) -> tuple[ir.Value, list[ir.Value]]:
    """Y, and the winners' coordinates along each spatial axis. Both are arbitrary for an empty window."""
    coordinates: list[ir.Value] = []
    for sweep in reversed(sweeps):
        winners = _winners(b, x, sweep)
        x, *coordinates = (b.GatherElements(value, winners, axis=sweep.axis) for value in (x, *coordinates))
        coordinates.insert(0, winners)
    return x, coordinates


def staged_maxima(b: Builder, x: ir.Value, sweeps: Sequence[Sweep]) -> tuple[ir.Value, list[ir.Value]]:
    """Y, and for each axis the winners among the maxima of the axes after it."""
    stages: list[ir.Value] = []
    for sweep in reversed(sweeps):
        stages.insert(0, _winners(b, x, sweep))
        x = b.GatherElements(x, stages[0], axis=sweep.axis)
    return x, stages


def gradient_from_stages(
    b: Builder, dy: ir.Value, stages: Sequence[ir.Value], sweeps: Sequence[Sweep]
) -> ir.Value:
    """Each cell looks at the windows that hold it, and takes dY from those that it won."""
    for sweep, winners in zip(sweeps, stages, strict=True):
        windows, cells = _candidates(b, sweep)
        has_won = b.Equal(b.Gather(winners, windows, axis=sweep.axis), sweep.aligned(cells, rank=2))
        dy = b.reduce("ReduceSum", b.Where(has_won, b.Gather(dy, windows, axis=sweep.axis), 0), [sweep.axis])
    return dy


def route_by_masks(
    b: Builder, dy: ir.Value, coordinates: Sequence[ir.Value], sweeps: Sequence[Sweep]
) -> ir.Value:
    """The same from whole coordinates. Their rows need not agree, so axes cannot go one by one."""
    masks: list[ir.Value] = []
    for index, sweep in reversed(list(enumerate(sweeps))):
        windows, cells = _candidates(b, sweep)
        dy, *coordinates = (b.Gather(value, windows, axis=sweep.axis) for value in (dy, *coordinates))
        later_axes = list(range(2, 2 * (len(sweeps) - index)))
        masks.insert(0, b.Unsqueeze(cells, later_axes) if later_axes else cells)
    has_won = functools.reduce(b.And, map(b.Equal, coordinates, masks))
    return b.reduce("ReduceSum", b.Where(has_won, dy, 0), [2 + 2 * index for index in range(len(sweeps))])


def _winners(b: Builder, x: ir.Value, sweep: Sweep) -> ir.Value:
    """The winning cell of each window along one axis. In int32, because WebGPU has no int64."""
    table = sweep.cells_of_windows()
    # A short window repeats its first cell, so that padding never competes.
    cells = b.Where(b.Less(table.positions, table.filler), table.positions, sweep.first_cells)
    cells = b.Min(b.Max(cells, 0), sweep.size - 1)
    taps = b.Gather(x, cells, axis=sweep.axis)
    is_beaten = b.Less(taps, b.reduce("ReduceMax", taps, [sweep.axis], keepdims=True))

    # The least key wins: NaNs come before maxima and maxima before the rest, each kind in cell order.
    nan, best, beaten = (sweep.aligned(b.cast(b.Add(cells, sweep.size * i), INT32), 2) for i in range(3))
    keys = b.Where(b.Equal(taps, taps), b.Where(is_beaten, beaten, best), nan)
    least = b.reduce("ReduceMin", keys, [sweep.axis])
    return b.Sub(least, b.Mul(b.Div(least, sweep.size), sweep.size))  # WebGPU lacks Mod.


def _candidates(b: Builder, sweep: Sweep) -> tuple[ir.Value, ir.Value]:
    """Two tables: each cell's windows, and the cell itself, which is -1 where its list is filled up."""
    table = sweep.windows_over_cells()
    cells = b.Where(b.Less(table.positions, table.filler), b.arange(sweep.size), -1)
    return b.Min(table.positions, table.filler - 1), b.cast(cells, INT32)


def where_not_empty(b: Builder, values: ir.Value, sweeps: Sequence[WindowSweep], other: float) -> ir.Value:
    """One value for each window, with `other` for those that lie wholly in padding."""
    for sweep in sweeps:
        if sweep.may_be_empty:
            values = b.Where(sweep.aligned(b.Greater(sweep.counts(), 0)), values, other)
    return values


def flat_indices(
    b: Builder, coordinates: Sequence[ir.Value], x_sizes: Sequence[Size], order: Sequence[int] | None = None
) -> ir.Value:
    """Spatial coordinates as indices into X, whose channels-first axes are stored in this order."""
    rank, order = len(x_sizes), order or range(len(x_sizes))
    strides = {axis: product([x_sizes[later] for later in order[i + 1 :]]) for i, axis in enumerate(order)}
    planes = [b.Unsqueeze(b.arange(x_sizes[axis]), list(range(1, rank - axis))) for axis in (0, 1)]
    places = [*planes, *(b.cast(values, INT64) for values in coordinates)]
    return functools.reduce(b.Add, (times(b, values, strides[axis]) for axis, values in enumerate(places)))


def first_indices(b: Builder, x_sizes: Sequence[Size], sweeps: Sequence[Sweep]) -> ir.Value:
    """The flat index of each window's first cell, before which no true winner lies.

    Where a window holds nothing above the lowest finite number, some engines' MaxPool finds no winner and
    names a cell before the window. Raising its Indices to these mends that.
    """
    return flat_indices(b, [sweep.aligned(sweep.first_cells) for sweep in sweeps], x_sizes)


def scattered(b: Builder, dy: ir.Value, indices: ir.Value, x_sizes: Sequence[Size]) -> ir.Value:
    """dX as the sum of dY at flat indices."""
    flat_indices, flat_dy = b.Reshape(indices, [-1]), b.Reshape(dy, [-1])
    sums = b.ScatterElements(b.zeros([product(x_sizes)], dy), flat_indices, flat_dy, reduction="add")
    return b.reshape(sums, x_sizes)
