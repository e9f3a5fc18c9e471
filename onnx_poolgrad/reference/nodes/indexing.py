"""Operators that move values about, and the gradients that move them back."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from onnx_poolgrad.errors import GeometryError, UnsupportedError
from onnx_poolgrad.reference.arrays import FLOAT_TYPES, Array, Shape, like, wide

_REDUCTIONS: dict[str, np.ufunc] = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


def slice_(x: Array, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Array:
    return x[_slices(x.shape, starts, ends, axes, steps)]


def slice_grad(dy: Array, shape: Array, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Array:
    dx = np.zeros(shape.tolist(), dy.dtype)
    return _scatter(dx, _slices(dx.shape, starts, ends, axes, steps), dy, "none")


def gather_grad(shape: Array, indices: Array, dy: Array, axis: int = 0) -> Array:
    where = (slice(None),) * (axis % len(shape)) + (indices,)
    return _scatter(np.zeros(shape.tolist(), dy.dtype), where, dy, "add")


def gather_elements_grad(dy: Array, shape: Array, indices: Array, axis: int = 0) -> Array:
    return scatter_elements(np.zeros(shape.tolist(), dy.dtype), indices, dy, axis, "add")


def gather_nd_grad(shape: Array, indices: Array, dy: Array, batch_dims: int = 0) -> Array:
    batches = np.indices(indices.shape[:-1], sparse=True)[:batch_dims]
    return _scatter(np.zeros(shape.tolist(), dy.dtype), (*batches, *np.moveaxis(indices, -1, 0)), dy, "add")


def shrunken_gather(x: Array, indices: Array, axis: int = 0) -> Array:
    return np.asarray(np.take(x, indices, axis))


def trilu(x: Array, offset: Array | None = None, upper: int = 1) -> Array:
    return (np.triu if upper else np.tril)(x, 0 if offset is None else offset.item())


def flatten_and_unpad(x: Array, rows: Array) -> tuple[Array, Array]:
    return x[np.unravel_index(rows, x.shape[:2])], np.array(x.shape[:2], np.int64)


def pad_and_unflatten(x: Array, rows: Array, sizes: Array) -> tuple[Array, Array]:
    y = np.zeros([*sizes, *x.shape[1:]], x.dtype)
    y[np.unravel_index(rows, y.shape[:2])] = x
    return y, np.array([sizes.prod(), *x.shape[1:]], np.int64)


def scatter_elements(
    x: Array, indices: Array, updates: Array, axis: int = 0, reduction: str = "none"
) -> Array:
    where: list[Array] = list(np.indices(indices.shape, sparse=True))
    where[axis] = indices
    return _scatter(x, tuple(where), updates, reduction)


def scatter_nd(x: Array, indices: Array, updates: Array, reduction: str = "none") -> Array:
    return _scatter(x, tuple(np.moveaxis(indices, -1, 0)), updates, reduction)


def flatten(x: Array, axis: int = 1) -> Array:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


def squeeze(x: Array, axes: Any = None) -> Array:
    return np.squeeze(x, None if axes is None else tuple(np.ravel(axes).tolist()))


def unsqueeze(x: Array, axes: Any) -> Array:
    return np.expand_dims(x, tuple(np.ravel(axes).tolist()))


def concat_training(*parts: Array, axis: int) -> tuple[Array, Array]:
    """The joined parts, and each one's length."""
    return np.concatenate(parts, axis), np.array([part.shape[axis] for part in parts], np.int64)


def split_training(x: Array, lengths: Array, axis: int = 0) -> tuple[Array, ...]:
    if lengths.sum() != x.shape[axis]:
        raise GeometryError(
            f"SplitTraining: the lengths are {lengths.tolist()}, expected {x.shape[axis]} in all"
        )
    return tuple(np.split(x, np.cumsum(lengths)[:-1], axis))


def _slices(shape: Shape, starts: Any, ends: Any, axes: Any, steps: Any) -> tuple[slice, ...]:
    count, slices = np.size(starts), [slice(None)] * len(shape)
    columns = (range(count) if axes is None else axes, starts, ends, [1] * count if steps is None else steps)
    for axis, start, end, step in zip(*(np.ravel(column).tolist() for column in columns), strict=True):
        # ONNX clamps a start before the first cell to that cell; Python, going backwards, gives nothing.
        slices[axis] = slice(max(start, -shape[axis]), end, step)
    return tuple(slices)


def _scatter(x: Array, where: Any, updates: Array, reduction: str) -> Array:
    if x[where].shape != updates.shape:
        raise GeometryError(f"the values have shape {list(updates.shape)}, expected {list(x[where].shape)}")
    if reduction == "none":
        y = x.copy()
        y[where] = updates
        return y
    y, values = (wide(x).copy(), wide(updates)) if x.dtype in FLOAT_TYPES else (x.copy(), updates)
    if reduction not in _REDUCTIONS:
        raise UnsupportedError(f"reduction is {reduction!r}, expected none, {', '.join(_REDUCTIONS)}")
    _REDUCTIONS[reduction].at(y, where, values)
    return like(y, x)
