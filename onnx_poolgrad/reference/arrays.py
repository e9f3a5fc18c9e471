"""Moving arrays into and out of the form that the rules are written for: float64, channels first."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np
import numpy.typing as npt

Array = npt.NDArray[Any]
Shape = tuple[int, ...]

FLOAT_TYPES = tuple(np.dtype(t) for t in (np.float32, np.float64, np.float16, ml_dtypes.bfloat16))


def wide(x: npt.ArrayLike) -> Array:
    return np.asarray(x, dtype=np.float64)


def like(result: npt.ArrayLike, model: Array) -> Array:
    """`result`, rounded once to `model`'s type."""
    return np.asarray(result, dtype=model.dtype, order="C")


def channels_first(x: Array, channels_last: int | None) -> Array:
    return np.moveaxis(x, -1, 1) if channels_last else x


def as_stored(x: Array, channels_last: int | None) -> Array:
    """Undoes `channels_first`."""
    return np.ascontiguousarray(np.moveaxis(x, 1, -1) if channels_last else x)


def channels_first_shape(shape: npt.ArrayLike, channels_last: int | None) -> Shape:
    sizes = tuple(int(size) for size in np.asarray(shape))
    return (sizes[0], sizes[-1], *sizes[1:-1]) if channels_last else sizes


def stored_shape(shape: Shape, channels_last: int | None) -> Shape:
    """Undoes `channels_first_shape`."""
    return (shape[0], *shape[2:], shape[1]) if channels_last else shape


def along(axis: int, rank: int, vector: npt.ArrayLike) -> Array:
    """`vector`, shaped to broadcast along one axis of an array of this rank."""
    return np.reshape(vector, [-1 if index == axis % rank else 1 for index in range(rank)])


def is_absent(x: Array) -> bool:
    """An empty vector stands for an input that one of our operators is not given."""
    return x.shape == (0,)


def plus(result: Array, addend: Array) -> Array:
    return result if is_absent(addend) else result + addend
