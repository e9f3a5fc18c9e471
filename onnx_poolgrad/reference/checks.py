"""What our operators refuse. Once `check_inputs` has passed, the operator's function does not raise."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from onnx_poolgrad.errors import GeometryError
from onnx_poolgrad.graph.window import MAX_SPATIAL_AXES, NO_POSITION, Axis, Window
from onnx_poolgrad.operators.registry import INTEGER_TYPES, SCHEMAS, check_attributes
from onnx_poolgrad.reference.arrays import (
    FLOAT_TYPES,
    Array,
    Shape,
    channels_first,
    channels_first_shape,
    stored_shape,
)
from onnx_poolgrad.reference.taps import cells_under, output_shape


def check_inputs(op_type: str, inputs: Sequence[Array], attributes: Mapping[str, Any]) -> None:
    """Raises GeometryError unless one of our eight operators can run on these inputs."""
    check_attributes(op_type, attributes)
    named = _typed_inputs(op_type, inputs)
    channels_last = attributes.get("channels_last")
    x_shape = channels_first_shape(_x_shape(op_type, named), channels_last)
    if min(x_shape[2:]) < 1:
        stored = list(stored_shape(x_shape, channels_last))
        raise GeometryError(f"{op_type}: X has shape {stored}, expected spatial sizes of at least 1")

    axes: tuple[Axis, ...] = ()
    if "kernel_shape" in attributes:
        axes = Window.from_attributes(attributes, op_type).axes(x_shape[2:], op_type)
    if "output_size" in attributes and len(attributes["output_size"]) != len(x_shape) - 2:
        raise GeometryError(
            f"{op_type}: X has {len(x_shape) - 2} spatial axes, "
            f"expected {len(attributes['output_size'])} as output_size"
        )
    if "dY" not in named:
        return

    dy = named["dY"]
    if axes:
        check_shape(op_type, "dY", dy, stored_shape(output_shape(x_shape, axes), channels_last))
    else:
        _check_planes(op_type, dy, x_shape, channels_last)
    if "Indices" in named:
        check_shape(op_type, "Indices", named["Indices"], dy.shape)
        indices, size = named["Indices"], math.prod(x_shape)
        if (outside := indices[(indices < 0) | (indices >= size)]).size:
            raise GeometryError(
                f"{op_type}: Indices holds the index {outside[0]}, expected 0 <= index < {size}"
            )
    if "Positions" in named:
        check_shape(op_type, "Positions", named["Positions"], dy.shape)
        _check_positions(op_type, channels_first(named["Positions"], channels_last), axes)


def _typed_inputs(op: str, inputs: Sequence[Array]) -> dict[str, Array]:
    names = SCHEMAS[op].inputs
    if len(inputs) != len(names) or not all(isinstance(value, np.ndarray) for value in inputs):
        raise GeometryError(f"{op}: wrong inputs, expected the arrays {', '.join(names)}")
    named = dict(zip(names, inputs, strict=True))
    for name, value in named.items():
        if name in INTEGER_TYPES:
            allowed: tuple[np.dtype[Any], ...] = (INTEGER_TYPES[name].numpy(),)
        else:
            allowed = FLOAT_TYPES if name == names[0] else (inputs[0].dtype,)
        if value.dtype not in allowed:
            expected = " or ".join(dtype.name for dtype in allowed)
            raise GeometryError(f"{op}: {name} has type {value.dtype.name}, expected {expected}")
    return named


def _x_shape(op: str, named: Mapping[str, Array]) -> Shape:
    if "X" in named:
        shape = named["X"].shape
    elif named["x_shape"].ndim == 1 and (named["x_shape"] >= 0).all():
        shape = tuple(named["x_shape"].tolist())
    else:
        raise GeometryError(f"{op}: x_shape is {named['x_shape'].tolist()}, expected a 1-D list of sizes")
    if not 1 <= len(shape) - 2 <= MAX_SPATIAL_AXES:
        raise GeometryError(f"{op}: X has shape {list(shape)}, expected batch, channels and 1 to 3 more axes")
    if math.prod(max(size, 1) for size in shape) > np.iinfo(np.intp).max // np.dtype(np.float64).itemsize:
        raise GeometryError(f"{op}: X has shape {list(shape)}, expected one that memory can address")
    return shape


def check_shape(op: str, name: str, value: Array, expected: Shape) -> None:
    if value.shape != expected:
        raise GeometryError(f"{op}: {name} has shape {list(value.shape)}, expected {list(expected)}")


def _check_planes(op: str, dy: Array, x_shape: Shape, channels_last: int | None) -> None:
    """Without a window, any spatial sizes fit; rank, batch and channels must still be X's."""
    if dy.ndim == len(x_shape):
        dy_shape = channels_first_shape(dy.shape, channels_last)
        if dy_shape[:2] == x_shape[:2] and min(dy_shape[2:]) >= 1:
            return
    raise GeometryError(
        f"{op}: dY has shape {list(dy.shape)}, expected the rank, batch and channels of "
        f"{list(stored_shape(x_shape, channels_last))} and spatial sizes of at least 1"
    )


def _check_positions(op: str, positions: Array, axes: Sequence[Axis]) -> None:
    count = math.prod(axis.kernel for axis in axes)
    has_winner = positions != NO_POSITION
    too_large = positions[has_winner & (positions >= count)]
    if too_large.size:
        raise GeometryError(
            f"{op}: Positions holds the position {too_large[0]}, expected less than {count}, or {NO_POSITION}"
        )
    for axis, cell in zip(axes, cells_under(axes, np.where(has_winner, positions, 0)), strict=True):
        in_padding = positions[has_winner & ((cell < 0) | (cell >= axis.size))]
        if in_padding.size:
            raise GeometryError(
                f"{op}: Positions holds the position {in_padding[0]}, which lands in padding, "
                "expected a tap inside the input"
            )
