"""Pools and their gradients. Each cell of a gradient gathers from the windows that reach it.

So a gradient is element-wise to XLA, which fuses it with its neighbours and needs no atomic sum.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from onnx_poolgrad.errors import GeometryError
from onnx_poolgrad.graph.domains import DOMAIN
from onnx_poolgrad.graph.known_values import Array
from onnx_poolgrad.graph.window import NO_POSITION, Axis, Window, adaptive_bounds, ceil_div
from onnx_poolgrad.runtime.xla.ops.indexing import places
from onnx_poolgrad.runtime.xla.ops.table import Tensor, apart, known, register, where, wide

if TYPE_CHECKING:
    from onnx_poolgrad.runtime.xla.ops.table import Scope

_MOST_TERMS = 32
"""With more windows on a cell, a table of them makes a smaller program than a slice for each."""
_NO_CELL = np.int32(2**31 - 1)


def _first_axis(given: dict[str, Any]) -> int:
    """The first spatial one."""
    return 1 if given.get("channels_last") else 2


def _spatial(shape: Sequence[int], first: int) -> Sequence[int]:
    return shape[first : first + len(shape) - 2]


def _around(items: Sequence[Any], first: int, other: Any) -> list[Any]:
    """A list for all axes from one for the spatial axes."""
    return [*[other] * first, *items, *[other] * (2 - first)]


def _along(vector: Tensor, axis: int, rank: int) -> Tensor:
    return vector.reshape(*vector.shape, *[1] * (rank - axis - vector.ndim))


def _axes(shape: Sequence[int], given: dict[str, Any], dy: Tensor = None) -> tuple[Axis, ...]:
    first = _first_axis(given)
    axes = Window.from_attributes(given).axes(_spatial(shape, first))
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
        factors.append(_along(counts, index, like.ndim) if np.ptp(counts) else counts[0])
    return functools.reduce(operator.mul, factors)


def _average_pool(x: Tensor, **given: Any) -> Tensor:
    axes, items = _axes(x.shape, given), wide(x)
    sums = _reduce_windows(items, np.zeros((), items.dtype), lax.add, axes, _first_axis(given))
    return (sums / _divisors(axes, items, given)).astype(x.dtype)


def _cells(shape: Sequence[int], first: int, spatial: Sequence[int]) -> Tensor:
    """Each item's place in its plane."""
    numbers = lax.iota(np.int32, math.prod(spatial)).reshape(spatial)
    return jnp.broadcast_to(_along(numbers, first, len(shape)), shape)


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
    cells = _cells(x.shape, first, _spatial(x.shape, first))
    y, winners = _reduce_windows((x, cells), _losing(x.dtype), _winner, _axes(x.shape, given), first)
    return y, winners


def _positions(winners: Tensor, axes: Sequence[Axis], first: int) -> Tensor:
    """The winning taps, or -1."""
    taps: Tensor = 0
    cells, weight = winners, 1
    for index, axis in reversed(list(enumerate(axes, first))):
        starts = _along(lax.iota(np.int32, axis.output) * axis.stride - axis.pad_begin, index, winners.ndim)
        offsets, cells = lax.rem(cells, np.int32(axis.size)) - starts, lax.div(cells, np.int32(axis.size))
        taps, weight = taps + lax.div(offsets, np.int32(axis.dilation)) * weight, weight * axis.kernel
    return where(winners == _NO_CELL, -1, taps)


def _flat_indices(winners: Tensor, shape: Sequence[int], first: int, is_column_major: bool = False) -> Tensor:
    spatial, cells = _spatial(shape, first), winners.astype(np.int64)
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


def _maxima_and_taps(x: Tensor, given: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """A small window is written out tap by tap, which XLA fuses and vectorises."""
    axes, first = _axes(x.shape, given), _first_axis(given)
    if math.prod(axis.kernel for axis in axes) > _MOST_TERMS:
        y, winners = _maxima(x, given)
        return y, _positions(winners, axes, first)
    pads = [(axis.pad_begin, max(0, axis.reach - axis.pad_begin - axis.size), 0) for axis in axes]
    padded = lax.pad(x, lowest := _losing(x.dtype)[0], _around(pads, first, (0, 0, 0)))
    y, position = lowest, np.int32(-1)
    for number, taps in enumerate(itertools.product(*(range(axis.kernel) for axis in axes))):
        cuts, is_inside = [], np.True_
        for index, (axis, tap) in enumerate(zip(axes, taps, strict=True), first):
            start = tap * axis.dilation
            cuts.append(slice(start, start + (axis.output - 1) * axis.stride + 1, axis.stride))
            cells = lax.iota(np.int32, axis.output) * axis.stride + (start - axis.pad_begin)
            is_inside = is_inside & _along((cells >= 0) & (cells < axis.size), index, x.ndim)
        bounds = [
            cut.indices(size)
            for cut, size in zip(_around(cuts, first, slice(None)), padded.shape, strict=True)
        ]
        item = wide(lax.slice(padded, *zip(*bounds, strict=True)))
        wins = ((position < 0) & is_inside) | (item > y) | ((item != item) & (y == y))
        y, position = where(wins, item, y), where(wins, np.int32(number), position)
    return y.astype(x.dtype), position


def _max_pool_with_positions(x: Tensor, **given: Any) -> list[Tensor]:
    y, taps = _maxima_and_taps(x, given)
    return apart(y, (taps & NO_POSITION).astype(np.uint8))


def _shifted_views(x: Tensor, axes: Sequence[Axis], first: int, filler: Any) -> Iterator[Tensor]:
    """For each choice of how many windows back, X's item for every cell, as [..., strides, 1, ...]."""
    for backs in itertools.product(*(range(ceil_div(axis.extent, axis.stride)) for axis in axes)):
        margins, shape = [], []
        for axis, back in zip(axes, backs, strict=True):
            count, begin = _strides_over(axis), back - axis.pad_begin // axis.stride
            margins.append((begin, count - axis.output - begin, 0))
            shape += [count, 1]
        grown = [(max(begin, 0), max(end, 0), 0) for begin, end, _ in margins]
        cuts = [
            slice(max(-begin, 0), max(-begin, 0) + count)
            for (begin, *_), count in zip(margins, shape[::2], strict=True)
        ]
        padded = lax.pad(x, np.array(filler).astype(x.dtype), _around(grown, first, (0, 0, 0)))
        view = padded[tuple(_around(cuts, first, slice(None)))]
        yield backs, view.reshape(*x.shape[:first], *shape, *x.shape[first + len(axes) :])


def _strides_over(axis: Axis) -> int:
    return ceil_div(axis.pad_begin % axis.stride + axis.size, axis.stride)


def _spread(dy: Tensor, axes: Sequence[Axis], first: int, positions: Tensor = None) -> Tensor:
    """Gives each window's dY to all its cells, or only to that under the tap which `positions` names."""
    if math.prod(ceil_div(axis.extent, axis.stride) for axis in axes) > _MOST_TERMS:
        return _spread_by_tables(
            dy, [_covering(axis) for axis in axes], first, positions, [a.kernel for a in axes]
        )
    rank, total = dy.ndim + len(axes), None
    winners = (
        itertools.repeat((None, None)) if positions is None else _shifted_views(positions, axes, first, -1)
    )
    for (backs, term), (_, winner) in zip(_shifted_views(dy, axes, first, 0), winners, strict=False):
        tap, is_hit = np.int32(0), np.True_
        for index, (axis, back) in enumerate(zip(axes, backs, strict=True)):
            offset = _along(
                np.arange(axis.stride, dtype=np.int32) + back * axis.stride, first + 2 * index + 1, rank
            )
            own, rest = np.divmod(offset, axis.dilation)
            tap, is_hit = tap * axis.kernel + own, is_hit & (rest == 0) & (own < axis.kernel)
        term = where(
            is_hit if winner is None else winner.astype(np.int32) == np.where(is_hit, tap, -2), wide(term), 0
        )
        total = term if total is None else total + term
    assert total is not None
    cells = [_strides_over(axis) * axis.stride for axis in axes]
    cuts = [slice(axis.pad_begin % axis.stride, axis.pad_begin % axis.stride + axis.size) for axis in axes]
    whole = total.reshape(*dy.shape[:first], *cells, *dy.shape[first + len(axes) :])
    return whole[tuple(_around(cuts, first, slice(None)))].astype(dy.dtype)


def _table(rows: Sequence[Sequence[Any]], filler: Any) -> Array:
    longest = max(1, *map(len, rows))
    return np.array([[*row, *[filler] * (longest - len(row))] for row in rows], np.int32)


def _covering(axis: Axis) -> Array:
    """[cell, i] is a window that reaches the cell, and the tap by which it does. The rest are -1."""
    reached = np.arange(axis.size)[:, None] + axis.pad_begin - np.arange(axis.kernel) * axis.dilation
    windows = np.where(
        (reached % axis.stride == 0) & (reached < axis.output * axis.stride), reached // axis.stride, -1
    )
    taps = np.argsort(windows < 0, 1, stable=True)[:, : max(1, (windows >= 0).sum(1).max())]
    return np.stack([np.take_along_axis(windows, taps, 1), taps], -1).astype(np.int32)


def _looked_up(x: Tensor, tables: Sequence[Array], first: int) -> tuple[Tensor, Tensor]:
    """Each spatial axis gives way to its table's two. Also gives which items are there."""
    is_there: Tensor = np.True_
    for index, table in enumerate(tables):
        x = jnp.take(x, np.maximum(table, 0), first + 2 * index, mode="clip")
    for index, table in enumerate(tables):
        is_there = jnp.logical_and(is_there, _along(table >= 0, first + 2 * index, x.ndim))
    return x, is_there


def _listed(tables: Sequence[Array], first: int, rank: int, sizes: Sequence[int]) -> Tensor:
    """The tables' entries as one row-major number, in the shape that `_looked_up` gives."""
    number: Tensor = np.int32(0)
    for index, (table, size) in enumerate(zip(tables, sizes, strict=True)):
        number = jnp.add(number * size, _along(table, first + 2 * index, rank))
    return number


def _spread_by_tables(
    dy: Tensor, tables: Sequence[Array], first: int, winners: Tensor = None, sizes: Sequence[int] = ()
) -> Tensor:
    """A table lists each cell's windows, and what `winners` has along that axis if the cell wins."""
    if winners is None:  # Then the axes can take turns.
        total = wide(dy)
        for axis, table in enumerate(tables, first):
            total = where(*_looked_up(total, [table[..., 0]], axis)[::-1], 0).sum(axis + 1)
        return total.astype(dy.dtype)
    windows = [table[..., 0] for table in tables]
    terms, is_there = _looked_up(wide(dy), windows, first)
    wanted = _listed([table[..., 1] for table in tables], first, terms.ndim, sizes)
    is_hit = is_there & (_looked_up(winners, windows, first)[0].astype(np.int32) == wanted)
    return where(is_hit, terms, 0).sum(tuple(range(first + 1, first + 2 * len(tables), 2))).astype(dy.dtype)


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
        order[first : first + len(shape) - 2] = reversed(_spatial(order, first))
    return flat.reshape([shape[axis] for axis in order]).transpose(order).astype(dy.dtype)


def _adaptive_cells(size: int, output: int) -> Array:
    return _table([range(*bounds) for bounds in adaptive_bounds(size, output)], -1)


def _adaptive_covering(size: int, output: int) -> Array:
    rows: list[list[tuple[int, int]]] = [[] for _ in range(size)]
    for window, bounds in enumerate(adaptive_bounds(size, output)):
        for cell in range(*bounds):
            rows[cell].append((window, cell))
    return _table(rows, (-1, -1))


def _as_window(sizes: Sequence[int], outputs: Sequence[int], given: dict[str, Any]) -> dict[str, Any] | None:
    """The plain pool that has the same windows, if they are all alike."""
    if any(size % output for size, output in zip(sizes, outputs, strict=True)):
        return None
    kernel = [size // output for size, output in zip(sizes, outputs, strict=True)]
    return {"kernel_shape": kernel, "strides": kernel, "channels_last": given.get("channels_last")}


def _adaptive_counts(sizes: Sequence[int], like: Tensor, first: int) -> Tensor:
    pairs = enumerate(zip(sizes, _spatial(like.shape, first), strict=True), first)
    lengths = [
        _along(np.diff(adaptive_bounds(*pair))[:, 0].astype(like.dtype), axis, like.ndim)
        for axis, pair in pairs
    ]
    return functools.reduce(jnp.multiply, lengths)


def _adaptive_average_pool(x: Tensor, *, output_size: Sequence[int], **given: Any) -> Tensor:
    first, total = _first_axis(given), wide(x)
    for axis, (size, output) in enumerate(
        zip(sizes := _spatial(x.shape, first), output_size, strict=True), first
    ):
        if size % output:
            total = where(*_looked_up(total, [_adaptive_cells(size, output)], axis)[::-1], 0)
        else:
            total = total.reshape(*total.shape[:axis], output, size // output, *total.shape[axis + 1 :])
        total = total.sum(axis + 1)
    return (total / _adaptive_counts(sizes, total, first)).astype(x.dtype)


def _adaptive_average_pool_grad(dy: Tensor, x_shape: Tensor, **given: Any) -> Tensor:
    first = _first_axis(given)
    sizes, outputs = _spatial(known(x_shape), first), _spatial(dy.shape, first)
    if window := _as_window(sizes, outputs, given):
        return _average_pool_grad(dy, x_shape, **window)
    shares = wide(dy) / _adaptive_counts(sizes, wide(dy), first)
    return _spread_by_tables(shares, list(map(_adaptive_covering, sizes, outputs)), first).astype(dy.dtype)


def _adaptive_max_pool(
    x: Tensor, *, output_size: Sequence[int], scope: Scope, **given: Any
) -> tuple[Tensor, Tensor]:
    first = _first_axis(given)
    sizes = _spatial(x.shape, first)
    items, is_there = _looked_up(x, tables := list(map(_adaptive_cells, sizes, output_size)), first)
    lowest, no_cell = _losing(x.dtype)
    cells = jnp.broadcast_to(where(is_there, _listed(tables, first, items.ndim, sizes), no_cell), items.shape)
    within = tuple(range(first + 1, first + 2 * len(sizes), 2))
    y, winners = lax.reduce((where(is_there, items, lowest), cells), (lowest, no_cell), _winner, within)
    covering = list(map(_adaptive_covering, sizes, output_size))
    spread: Callable[[Tensor], Tensor] = lambda dy: _spread_by_tables(dy, covering, first, winners, sizes)  # noqa: E731
    scope.note(indices := _flat_indices(winners, x.shape, first), x.shape, spread)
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
