"""Pools and their gradients. Each cell of a gradient gathers from the windows that reach it.

So a gradient is element-wise to XLA, which fuses it with its neighbours and needs no atomic sum.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from onnx_poolgrad.errors import GeometryError
from onnx_poolgrad.graph.domains import DOMAIN
from onnx_poolgrad.graph.known_values import Array
from onnx_poolgrad.graph.window import NO_POSITION, Axis, Window, adaptive_bounds
from onnx_poolgrad.runtime.xla.ops.indexing import places
from onnx_poolgrad.runtime.xla.ops.table import Scope, Tensor, apart, known, register, where, wide, wide_type
from onnx_poolgrad.runtime.xla.ops.windows import (
    MOST_TERMS,
    adaptive_cells,
    adaptive_covering,
    along,
    covering_table,
    listed,
    looked_up,
    picked,
    spatial_sizes,
    spread,
    where_listed,
)

_NO_CELL = np.int32(2**31 - 1)


def _first_axis(given: dict[str, Any]) -> int:
    """The first spatial one."""
    return 1 if given.get("channels_last") else 2


def _around(items: Sequence[Any], first: int, other: Any) -> list[Any]:
    """A list for all axes from one for the spatial axes."""
    return [*[other] * first, *items, *[other] * (2 - first)]


def _axes(shape: Sequence[int], given: dict[str, Any], dy: Tensor = None) -> tuple[Axis, ...]:
    first = _first_axis(given)
    axes = Window.from_attributes(given).axes(spatial_sizes(shape, first))
    expected = (*shape[:first], *(axis.output for axis in axes), *shape[first + len(axes) :])
    if dy is not None and dy.shape != expected:
        raise GeometryError(f"dY has shape {list(dy.shape)}, expected {list(expected)}")
    return axes


def _reduce_windows(x: Any, neutral: Any, combine: Any, axes: Sequence[Axis], first: int) -> Any:
    kernel, strides, dilations = (
        _around([getattr(axis, name) for axis in axes], first, 1) for name in ("kernel", "stride", "dilation")
    )
    pads = [(axis.pad_begin, max(0, axis.reach - axis.pad_begin - axis.size)) for axis in axes]
    return lax.reduce_window(
        x, neutral, combine, kernel, strides, _around(pads, first, (0, 0)), None, dilations
    )


def _divisors(axes: Sequence[Axis], like: Tensor, given: dict[str, Any]) -> Tensor:
    if given.get("divisor_override"):
        return np.array(given["divisor_override"], like.dtype)
    includes_pad, factors = bool(given.get("count_include_pad")), []
    for index, axis in enumerate(axes, _first_axis(given)):
        counts = np.array(
            [max(1, axis.count(window, includes_pad)) for window in range(axis.output)], like.dtype
        )
        factors.append(along(counts, index, like.ndim) if np.ptp(counts) else counts[0])
    return functools.reduce(operator.mul, factors)


def _average_pool(x: Tensor, **given: Any) -> Tensor:
    axes, items = _axes(x.shape, given), wide(x)
    sums = _reduce_windows(items, np.zeros((), items.dtype), lax.add, axes, _first_axis(given))
    return (sums / _divisors(axes, items, given)).astype(x.dtype)


def _cells(shape: Sequence[int], first: int, spatial: Sequence[int]) -> Tensor:
    """Each item's place in its plane."""
    numbers = lax.iota(np.int32, math.prod(spatial)).reshape(spatial)
    return jnp.broadcast_to(along(numbers, first, len(shape)), shape)


def _winner(one: tuple[Tensor, Tensor], other: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    """NaN beats everything, and the first of equal values wins."""
    (x, x_cell), (y, y_cell) = one, other
    is_tie = (x == y) | ((x != x) & (y != y))
    keeps = lax.select(is_tie, x_cell < y_cell, (x > y) | (x != x))
    return lax.select(keeps, x, y), lax.select(keeps, x_cell, y_cell)


def _losing(dtype: Any) -> tuple[Array, Array]:
    return np.array(np.iinfo(dtype).min if jnp.issubdtype(dtype, jnp.integer) else -np.inf, dtype), np.array(
        _NO_CELL
    )


def _maxima(x: Tensor, given: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """With the winners' places in their planes."""
    first = _first_axis(given)
    cells = _cells(x.shape, first, spatial_sizes(x.shape, first))
    y, winners = _reduce_windows((x, cells), _losing(x.dtype), _winner, _axes(x.shape, given), first)
    return y, winners


def _positions(winners: Tensor, axes: Sequence[Axis], first: int) -> Tensor:
    """The winning taps, or -1."""
    taps: Tensor = 0
    cells, weight = winners, 1
    for index, axis in reversed(list(enumerate(axes, first))):
        starts = along(lax.iota(np.int32, axis.output) * axis.stride - axis.pad_begin, index, winners.ndim)
        offsets, cells = lax.rem(cells, np.int32(axis.size)) - starts, lax.div(cells, np.int32(axis.size))
        taps, weight = taps + lax.div(offsets, np.int32(axis.dilation)) * weight, weight * axis.kernel
    return where(winners == _NO_CELL, -1, taps)


def _flat_indices(winners: Tensor, shape: Sequence[int], first: int, is_column_major: bool = False) -> Tensor:
    spatial, cells = spatial_sizes(shape, first), winners.astype(np.int64)
    if is_column_major:
        cells = jnp.ravel_multi_index(jnp.unravel_index(cells, spatial)[::-1], spatial[::-1], mode="clip")
    batch, channels = (
        lax.broadcasted_iota(np.int64, winners.shape, axis)
        for axis in (0, 1 if first == 2 else len(shape) - 1)
    )
    within = cells * shape[-1] + channels if first == 1 else channels * math.prod(spatial) + cells
    return where(winners == _NO_CELL, -1, batch * math.prod(shape[1:]) + within)


def _max_pool(x: Tensor, *, storage_order: int = 0, scope: Scope, **given: Any) -> tuple[Tensor, Tensor]:
    y, winners = _maxima(x, given)
    indices, axes = _flat_indices(winners, x.shape, 2, bool(storage_order)), _axes(x.shape, given)
    scope.note(indices, x.shape, lambda dy: _spread(dy, axes, 2, _positions(winners, axes, 2)))
    return y, indices


def _under_tap(axis: Axis, tap: int) -> Array:
    cells = np.arange(axis.output, dtype=np.int32) * axis.stride + (tap * axis.dilation - axis.pad_begin)
    return np.where(cells < axis.size, cells, -1)


def _maxima_and_taps(x: Tensor, given: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """A small window is written out tap by tap, which XLA fuses and vectorises."""
    axes, first = _axes(x.shape, given), _first_axis(given)
    if math.prod(axis.kernel for axis in axes) > MOST_TERMS:
        y, winners = _maxima(x, given)
        return y, _positions(winners, axes, first)
    y, position = _losing(wide_type(x.dtype))[0], np.int32(-1)
    for number, taps in enumerate(itertools.product(*(range(axis.kernel) for axis in axes))):
        cells = list(map(_under_tap, axes, taps))
        item = wide(picked(x, cells, first))
        wins = where_listed(cells, first, (position < 0) | (item > y) | ((item != item) & (y == y)), False)
        y, position = where(wins, item, y), where(wins, np.int32(number), position)
    return y.astype(x.dtype), position


def _max_pool_with_positions(x: Tensor, **given: Any) -> list[Tensor]:
    y, taps = _maxima_and_taps(x, given)
    return apart(y, (taps & NO_POSITION).astype(np.uint8))


def _spread(dy: Tensor, axes: Sequence[Axis], first: int, taps: Tensor = None) -> Tensor:
    return spread(dy, list(map(covering_table, axes)), first, taps, [axis.kernel for axis in axes])


def _average_pool_grad(dy: Tensor, x_shape: Tensor, **given: Any) -> Tensor:
    axes = _axes(known(x_shape), given, dy)
    return _spread(wide(dy) / _divisors(axes, wide(dy), given), axes, _first_axis(given)).astype(dy.dtype)


def _max_pool_grad(dy: Tensor, x: Tensor, **given: Any) -> Tensor:
    axes, first = _axes(x.shape, given, dy), _first_axis(given)
    return _spread(dy, axes, first, *apart(_maxima_and_taps(x, given)[1]))


def _max_pool_grad_from_positions(dy: Tensor, positions: Tensor, x_shape: Tensor, **given: Any) -> Tensor:
    return _spread(dy, _axes(known(x_shape), given, dy), _first_axis(given), positions)


def _max_pool_grad_from_indices(
    dy: Tensor, indices: Tensor, x_shape: Tensor, *, scope: Scope, **given: Any
) -> Tensor:
    """Only indices from outside the graph, which may name any cell, take a scatter."""
    shape, first = known(x_shape), _first_axis(given)
    if (note := scope.noted(indices)) and list(note[0]) == shape:
        return note[1](dy)
    scope.fail_if((indices < 0).any(), "has a negative index")
    flat = (
        jnp.zeros(math.prod(shape), wide(dy).dtype).at[places(scope, indices, math.prod(shape))].add(wide(dy))
    )
    order = [*range(len(shape))]
    if given.get("storage_order"):
        order[first : first + len(shape) - 2] = reversed(spatial_sizes(order, first))
    return flat.reshape([shape[axis] for axis in order]).transpose(order).astype(dy.dtype)


def _as_window(sizes: Sequence[int], outputs: Sequence[int], given: dict[str, Any]) -> dict[str, Any] | None:
    """The plain pool that has the same windows, if they are all alike."""
    if any(size % output for size, output in zip(sizes, outputs, strict=True)):
        return None
    kernel = [size // output for size, output in zip(sizes, outputs, strict=True)]
    return {"kernel_shape": kernel, "strides": kernel, "channels_last": given.get("channels_last")}


def _adaptive_counts(sizes: Sequence[int], like: Tensor, first: int) -> Tensor:
    pairs = enumerate(zip(sizes, spatial_sizes(like.shape, first), strict=True), first)
    lengths = [
        along(np.diff(adaptive_bounds(*pair))[:, 0].astype(like.dtype), axis, like.ndim)
        for axis, pair in pairs
    ]
    return functools.reduce(jnp.multiply, lengths)


def _adaptive_average_pool(x: Tensor, *, output_size: Sequence[int], **given: Any) -> Tensor:
    first, total = _first_axis(given), wide(x)
    for axis, (size, output) in enumerate(
        zip(sizes := spatial_sizes(x.shape, first), output_size, strict=True), first
    ):
        if size % output:
            total = where(*looked_up(total, [adaptive_cells(size, output)], axis)[::-1], 0)
        else:
            total = total.reshape(*total.shape[:axis], output, size // output, *total.shape[axis + 1 :])
        total = total.sum(axis + 1)
    return (total / _adaptive_counts(sizes, total, first)).astype(x.dtype)


def _adaptive_average_pool_grad(dy: Tensor, x_shape: Tensor, **given: Any) -> Tensor:
    first = _first_axis(given)
    sizes, outputs = spatial_sizes(known(x_shape), first), spatial_sizes(dy.shape, first)
    if window := _as_window(sizes, outputs, given):
        return _average_pool_grad(dy, x_shape, **window)
    shares = wide(dy) / _adaptive_counts(sizes, wide(dy), first)
    return spread(shares, list(map(adaptive_covering, sizes, outputs)), first).astype(dy.dtype)


def _adaptive_max_pool(
    x: Tensor, *, output_size: Sequence[int], scope: Scope, **given: Any
) -> tuple[Tensor, Tensor]:
    first = _first_axis(given)
    sizes = spatial_sizes(x.shape, first)
    items, is_there = looked_up(x, tables := list(map(adaptive_cells, sizes, output_size)), first)
    lowest, no_cell = _losing(x.dtype)
    cells = jnp.broadcast_to(where(is_there, listed(tables, first, items.ndim, sizes), no_cell), items.shape)
    within = tuple(range(first + 1, first + 2 * len(sizes), 2))
    y, winners = lax.reduce((where(is_there, items, lowest), cells), (lowest, no_cell), _winner, within)
    covering = list(map(adaptive_covering, sizes, output_size))
    scope.note(
        indices := _flat_indices(winners, x.shape, first),
        x.shape,
        lambda dy: spread(dy, covering, first, winners, sizes),
    )
    return y, indices


register(takes_halves=True, AveragePool=_average_pool, MaxPool=_max_pool)
register(
    DOMAIN,
    takes_halves=True,
    AdaptiveAveragePool=_adaptive_average_pool,
    AdaptiveAveragePoolGrad=_adaptive_average_pool_grad,
    AdaptiveMaxPool=_adaptive_max_pool,
    AveragePoolGrad=_average_pool_grad,
    MaxPoolGrad=_max_pool_grad,
    MaxPoolGradFromIndices=_max_pool_grad_from_indices,
    MaxPoolGradFromPositions=_max_pool_grad_from_positions,
    MaxPoolWithPositions=_max_pool_with_positions,
)
