"""Gathers and scatters. XLA would clamp an index that is out of range, so each one is checked."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from onnx_poolgrad.errors import GeometryError
from onnx_poolgrad.graph.domains import DOMAIN
from onnx_poolgrad.runtime.xla.ops.table import Scope, Tensor, is_known, known, register, where, wide

_REDUCTIONS = {"none": "set", "add": "add", "mul": "multiply", "max": "max", "min": "min"}


def places(scope: Scope, indices: Tensor, size: int) -> Tensor:
    """The indices, counted from the front."""
    scope.fail_if(
        ((indices < -size) | (indices >= size)).any(), f"has an index outside {-size} to {size - 1}"
    )
    indices = (
        np.where(indices < 0, indices + size, indices)
        if is_known(indices)
        else indices + size * (indices < 0)
    )
    return indices.astype(np.int32) if size < 2**31 else indices


def _gather(x: Tensor, indices: Tensor, *, axis: int = 0, scope: Scope) -> Tensor:
    at, axis = places(scope, indices, x.shape[axis]), axis % x.ndim
    if is_known(at) and not at.ndim and 0 <= at < x.shape[axis]:
        return x[(slice(None),) * axis + (int(at),)]
    return jnp.take(x, at, axis, mode="clip")


def _within(x: Tensor, indices: Tensor, axis: int) -> list[int]:
    """The sizes of the part of X that the indices can reach."""
    sizes = [x.shape[i] if i == axis % x.ndim else size for i, size in enumerate(indices.shape)]
    if len(sizes) != x.ndim or any(map(operator.gt, sizes, x.shape)):
        raise GeometryError(f"its indices {list(indices.shape)} do not fit its data {list(x.shape)}")
    return sizes


def _along(scope: Scope, x: Tensor, indices: Tensor, axis: int) -> tuple[Tensor, ...]:
    _within(x, indices, axis)
    grid: list[Any] = list(jnp.indices(indices.shape, np.int32, sparse=True))
    grid[axis] = places(scope, indices, x.shape[axis])
    return tuple(grid)


def _gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0, scope: Scope) -> Tensor:
    x = x[tuple(map(slice, _within(x, indices, axis)))]
    return jnp.take_along_axis(x, places(scope, indices, x.shape[axis]), axis, mode="clip")


def _by_rows(scope: Scope, sizes: Sequence[int], indices: Tensor) -> tuple[Tensor, ...]:
    return tuple(places(scope, indices[..., axis], sizes[axis]) for axis in range(indices.shape[-1]))


def _gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0, scope: Scope) -> Tensor:
    batch = jnp.indices(indices.shape[:-1], np.int32, sparse=True)[:batch_dims]
    return jnp.asarray(x).at[(*batch, *_by_rows(scope, x.shape[batch_dims:], indices))].get(mode="clip")


def _scatter(x: Tensor, at: tuple[Tensor, ...], updates: Tensor, reduction: str) -> Tensor:
    shape = np.broadcast_shapes(*(each.shape for each in at))
    if updates.shape != (expected := shape + x.shape[len(at) :]):
        raise GeometryError(f"its updates have shape {list(updates.shape)}, expected {list(expected)}")
    if not x.size or not updates.size:
        return x
    if reduction == "none":  # Of the items sent to one cell the last stays. A GPU would keep any.
        order = lax.iota(np.int32, math.prod(shape)).reshape(shape)
        last = jnp.zeros(x.shape[: len(at)], np.int32).at[at].max(order, mode="drop")
        at = (where(last.at[at].get(mode="clip") == order, at[0], len(x)), *at[1:])
    return getattr(jnp.asarray(x).at[at], _REDUCTIONS[reduction])(updates, mode="drop")


def _scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none", scope: Scope
) -> Tensor:
    return _scatter(x, _along(scope, x, indices, axis), updates, reduction)


def _scatter_nd(
    x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none", scope: Scope
) -> Tensor:
    return _scatter(x, _by_rows(scope, x.shape, indices), updates, reduction)


def _embedding_grad(dy: Tensor, indices: Tensor, x_shape: Tensor, *, scope: Scope) -> Tensor:
    rows, width = known(x_shape)
    updates, at = wide(dy).reshape(indices.size, width), places(scope, indices, rows).reshape(-1)
    return _scatter(jnp.zeros((rows, width), updates.dtype), (at,), updates, "add")


def _compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    size = x.size if axis is None else x.shape[axis]
    return jnp.take(x, np.flatnonzero(known(condition)[:size]), axis, mode="clip")


def _non_zero(x: Tensor) -> Tensor:
    return np.array(np.nonzero(np.reshape(known(x), x.shape or (1,))), np.int64)


def _reverse_sequence(
    x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0, scope: Scope
) -> Tensor:
    count = x.shape[time_axis]
    scope.fail_if(((lengths < 0) | (lengths > count)).any(), f"has a length outside 0 to {count}")
    times = jnp.arange(count)[:, None]
    at = where(times < lengths, lengths - 1 - times, times)
    at = (at.T if time_axis else at).reshape(*x.shape[:2], *[1] * (x.ndim - 2))
    return jnp.take_along_axis(x, at, time_axis, mode="clip")


def _check(value: Tensor, length: Tensor, *, complaint: str, scope: Scope) -> Tensor:
    scope.fail_if((length != 1).any(), complaint, is_whole=True)
    return value.reshape(math.prod(value.shape))


register(
    takes_halves=True,
    Compress=_compress,
    Gather=_gather,
    GatherElements=_gather_elements,
    GatherND=_gather_nd,
    NonZero=_non_zero,
    ReverseSequence=_reverse_sequence,
)
register(ScatterElements=_scatter_elements, ScatterND=_scatter_nd)
register(DOMAIN, takes_halves=True, Check=_check, EmbeddingGrad=_embedding_grad)
