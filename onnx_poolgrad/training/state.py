"""The tensors that training changes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np
import numpy.typing as npt

from onnx_poolgrad.errors import DataError, some_names
from onnx_poolgrad.graph.known_values import Array
from onnx_poolgrad.training.data import non_finite
from onnx_poolgrad.training.optimizers import MASTER_SUFFIX, STATE_PREFIX
from onnx_poolgrad.training.patterns import near_names


def fitted_values(
    values: Mapping[str, npt.ArrayLike], likes: Mapping[str, Array]
) -> Iterator[tuple[str, Array]]:
    """Each of the values in the type of the state's tensor, and the float32 copy of a half weight."""
    if unknown := [name for name in values if name not in likes]:
        raise DataError(
            f"training changes no tensor called {some_names(unknown)}; {near_names(str(unknown[0]), likes)}"
        )
    for name in values:
        given = values[name]
        yield name, _fitted(name, given, likes[name])
        if (master := STATE_PREFIX + name + MASTER_SUFFIX) in likes and master not in values:
            yield master, _fitted(name, given, likes[master])


def _fitted(name: str, given: npt.ArrayLike, like: Array) -> Array:
    try:
        with np.errstate(over="ignore"):
            array = np.asarray(given)
            if not np.can_cast(array.dtype, np.float64, "same_kind"):
                raise TypeError(f"it holds {array.dtype}")
            array = np.asarray(array, like.dtype, order="C")
    except (ValueError, TypeError, RuntimeError) as fault:
        raise DataError(f"{name!r} is no array of numbers: {fault}") from fault
    if array.shape != like.shape:
        raise DataError(f"{name!r} has the shape {list(array.shape)}, expected {list(like.shape)}")
    if non_finite({name: array}):
        raise DataError(f"{name!r} holds NaN, infinity or a number too large for {like.dtype}")
    return array
