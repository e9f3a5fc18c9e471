"""Reads cells or windows by tables, one for each spatial axis. `first` is the first of those axes."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from onnx_poolgrad.graph.known_values import Array
from onnx_poolgrad.graph.window import Axis, adaptive_bounds
from onnx_poolgrad.runtime.xla.ops.table import Tensor, where, wide

MOST_TERMS = 32
"""So many look-ups are written out, and XLA fuses them. More take an axis of their own, and a reduction."""


def spatial_sizes(shape: Sequence[int], first: int) -> Sequence[int]:
    return shape[first : first + len(shape) - 2]


def along(vector: Tensor, axis: int, rank: int) -> Tensor:
    return vector.reshape(*vector.shape, *[1] * (rank - axis - vector.ndim))


def _table(rows: Sequence[Sequence[Any]], filler: Any) -> Array:
    longest = max(1, *map(len, rows))
    return np.array([[*row, *[filler] * (longest - len(row))] for row in rows], np.int32)


def covering_table(axis: Axis) -> Array:
    """[cell, i] is a window that reaches the cell, and the tap by which it does. The rest are -1."""
    reached = np.arange(axis.size)[:, None] + axis.pad_begin - np.arange(axis.kernel) * axis.dilation
    windows = np.where(
        (reached % axis.stride == 0) & (reached < axis.output * axis.stride), reached // axis.stride, -1
    )
    taps = np.argsort(windows < 0, 1, stable=True)[:, : max(1, (windows >= 0).sum(1).max())]
    return np.stack([np.take_along_axis(windows, taps, 1), taps], -1).astype(np.int32)


def looked_up(x: Tensor, tables: Sequence[Array], first: int) -> tuple[Tensor, Tensor]:
    """Each spatial axis gives way to its table's two. Also gives which items are there."""
    is_there: Tensor = np.True_
    for index, table in enumerate(tables):
        x = jnp.take(x, np.maximum(table, 0), first + 2 * index, mode="clip")
    for index, table in enumerate(tables):
        is_there = jnp.logical_and(is_there, along(table >= 0, first + 2 * index, x.ndim))
    return x, is_there


def listed(tables: Sequence[Array], first: int, rank: int, sizes: Sequence[int]) -> Tensor:
    """The tables' entries as one row-major number, in the shape that `looked_up` gives."""
    number: Tensor = np.int32(0)
    for index, (table, size) in enumerate(zip(tables, sizes, strict=True)):
        number = jnp.add(number * size, along(table, first + 2 * index, rank))
    return number


def adaptive_cells(size: int, output: int) -> Array:
    return _table([range(*bounds) for bounds in adaptive_bounds(size, output)], -1)


def adaptive_covering(size: int, output: int) -> Array:
    rows: list[list[tuple[int, int]]] = [[] for _ in range(size)]
    for window, bounds in enumerate(adaptive_bounds(size, output)):
        for cell in range(*bounds):
            rows[cell].append((window, cell))
    return _table(rows, (-1, -1))


def picked(x: Tensor, places: Sequence[Array], first: int) -> Tensor:
    """A look-up of whole rows, in which -1 gives any item. A padded slice would branch for each channel."""
    sizes = spatial_sizes(x.shape, first)
    rows: Tensor = np.int32(0)
    outer, inner = math.prod(x.shape[:first]), x.shape[first + len(sizes) :]
    shape = (outer, *map(len, places))
    for axis, (own, size) in enumerate(zip(places, sizes, strict=True), 1):
        rows = rows * size + jnp.broadcast_to(along(np.maximum(own, 0), axis, len(shape)), shape)
    flat, at = (
        x.reshape(outer, math.prod(sizes), math.prod(inner)),
        rows.reshape(outer, math.prod(shape[1:]), 1),
    )
    found = jnp.take_along_axis(flat, at, 1, mode="promise_in_bounds", wrap_negative_indices=False)
    return found.reshape(*x.shape[:first], *shape[1:], *inner)


def where_listed(places: Sequence[Array], first: int, x: Tensor, other: Tensor) -> Tensor:
    """X, but `other` where an axis has -1."""
    for axis, own in enumerate(places, first):
        x = where(along(own >= 0, axis, x.ndim), x, other) if (own < 0).any() else x
    return x


def spread(
    dy: Tensor, tables: Sequence[Array], first: int, winners: Tensor = None, sizes: Sequence[int] = ()
) -> Tensor:
    """Gives each window's dY to all its cells, or to its winner.

    A table lists each cell's windows, and the cell's digit in `winners`. `sizes` are the digits' bases.
    """
    if math.prod(table.shape[1] for table in tables) > MOST_TERMS:
        return _spread_by_reduction(wide(dy), tables, first, winners, sizes).astype(dy.dtype)
    terms = []
    for columns in itertools.product(*(table.swapaxes(0, 1) for table in tables)):
        windows = [column[:, 0] for column in columns]
        term = wide(picked(dy, windows, first))
        if winners is None:
            terms.append(where_listed(windows, first, term, 0))
            continue
        rest = picked(winners, windows, first).astype(np.int32)
        for index, column in enumerate(columns):
            share = np.where(
                column[:, 0] < 0, -math.prod(sizes) - 1, column[:, 1] * math.prod(sizes[index + 1 :])
            )
            rest -= along(share.astype(np.int32), first + index, dy.ndim)
        terms.append(where(rest == 0, term, 0))
    return functools.reduce(jnp.add, terms).astype(dy.dtype)


def _spread_by_reduction(
    dy: Tensor, tables: Sequence[Array], first: int, winners: Tensor, sizes: Sequence[int]
) -> Tensor:
    windows = [table[..., 0] for table in tables]
    if winners is None:  # Then the axes can take turns.
        for axis, table in enumerate(windows, first):
            dy = where(*looked_up(dy, [table], axis)[::-1], 0).sum(axis + 1)
        return dy
    terms, is_there = looked_up(dy, windows, first)
    wanted = listed([table[..., 1] for table in tables], first, terms.ndim, sizes)
    is_hit = is_there & (looked_up(winners, windows, first)[0].astype(np.int32) == wanted)
    return where(is_hit, terms, 0).sum(tuple(range(first + 1, first + 2 * len(tables), 2)))
