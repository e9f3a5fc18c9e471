"""Checks values that are loaded into a state."""

from __future__ import annotations

import ml_dtypes
import numpy as np
import numpy.typing as npt
import onnx_ir as ir

from onnx_poolgrad.data.batches import non_finite
from onnx_poolgrad.errors import DataError
from onnx_poolgrad.format.interface import name_of
from onnx_poolgrad.format.roles import STATE_PREFIX
from onnx_poolgrad.graph.known_values import Array
from onnx_poolgrad.graph.nodes import optional_input

Kind = tuple[ir.DataType, tuple[int, ...]]

_MOST_CORRECTION = 1.1
"""A bias correction tends to 1, and rounding may take it a little further."""


def fitted(name: str, given: npt.ArrayLike, kind: Kind, is_saved: bool) -> Array:
    """In the state's type. What `is_saved` by a trainer must have that type already."""
    dtype, shape = kind[0].numpy(), kind[1]
    try:
        with np.errstate(over="ignore"):
            source = np.asarray(given)
            if not np.can_cast(source.dtype, np.float64, "same_kind"):
                raise TypeError(f"it holds {source.dtype}")
            array = np.asarray(source, dtype, order="C")
    except (ValueError, TypeError, RuntimeError) as fault:
        raise DataError(f"{name!r} is no array of numbers: {fault}") from fault
    if array.shape != shape:
        raise DataError(f"{name!r} has the shape {list(array.shape)}, expected {list(shape)}")
    if non_finite({name: array}):
        raise DataError(f"{name!r} holds NaN, infinity or a number too large for {dtype}")
    if source.dtype != dtype and _is_lossy(name, source, hasattr(given, "dtype"), is_saved):
        raise DataError(
            f"{name!r} holds {source.dtype}, expected {dtype}; values that were quantised, or moments "
            "that were rounded, would spoil the next updates"
        )
    return array


def range_of(name: str, is_variance: bool) -> tuple[float | None, float | None]:
    """The least and the most that a tensor of the state may hold."""
    if name.startswith(STATE_PREFIX + "bias_correction"):
        return 0, _MOST_CORRECTION
    is_square = is_variance or (name.startswith(STATE_PREFIX) and name.endswith("/exp_avg_sq"))
    return 0 if is_square else None, None


def check_range(name: str, array: Array, is_variance: bool) -> None:
    low, high = range_of(name, is_variance)
    if high is not None and ((array < 0) | (array > high)).any():
        raise DataError(f"{name!r} is {array}, expected 1 - beta**updates, from 0 to 1")
    if low is not None and (array < low).any():
        raise DataError(f"{name!r} holds {array.min()}, but a mean of squares is never negative")


def variances_of(forward: ir.Model) -> set[str]:
    """The names of a net's running variances."""
    norms = (node for node in forward.graph.all_nodes() if node.op_type == "BatchNormalization")
    read = {name_of(value) for node in norms if (value := optional_input(node, 4)) is not None}
    return read | {name for name in forward.graph.initializers if name.endswith("running_var")}


def rounds_to(precise: Array, half: Array) -> Array:
    """Where a half weight is its float32 copy's rounding, and so has not been edited."""
    limits = ml_dtypes.finfo(half.dtype)
    wide = half.astype(precise.dtype)
    near: Array = np.abs(precise - wide) <= float(limits.eps) * np.abs(wide) + float(
        limits.smallest_subnormal
    )
    return near


def _is_lossy(name: str, source: Array, has_own_type: bool, is_saved: bool) -> bool:
    """Half precision flushes a small second moment to 0. Narrow integers lack their scale."""
    is_whole, is_narrow = source.dtype.kind in "biu", source.dtype.itemsize < 4
    if name.startswith(STATE_PREFIX):
        return is_narrow or (is_whole and has_own_type and (is_saved or bool(source.any())))
    return is_whole and (is_narrow or is_saved)
