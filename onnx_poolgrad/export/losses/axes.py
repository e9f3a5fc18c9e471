"""Decides which axes of a prediction hold the classes and the samples, or refuses."""

from __future__ import annotations

import re
from collections.abc import Sequence

import onnx_ir as ir

from onnx_poolgrad.errors import ModelError, UsageError
from onnx_poolgrad.export.losses.class_axes import last_layers_axis
from onnx_poolgrad.export.losses.squashing import Squashing
from onnx_poolgrad.format.interface import public_dims
from onnx_poolgrad.graph.facts import dims_of
from onnx_poolgrad.graph.shape_inference import declared, is_own_symbol

_BATCH_NAME = re.compile(r"batch|^[bn]$", re.IGNORECASE)
_FOR_ONE_OUTPUT = "use --loss bce for yes or no, or --loss mse for a number"


def batch_axis(data: Sequence[ir.Value], output: ir.Value) -> int:
    """0, unless only axis 1 has the data's number of samples, as in [time, batch, classes]."""
    shapes = [dims for value in data if (dims := dims_of(value))]
    named = [size for dims in shapes for size in dims[:2] if _BATCH_NAME.search(str(size))]
    batches = named or [dims[0] for dims in shapes]
    for dims in (dims_of(output), public_dims(output) or []):
        # A matrix may have as many classes as the data has rows.
        telling = [size for size in batches if len(dims) > 2 or not isinstance(size, int)]
        if places := [axis for axis, size in enumerate(dims[:2]) if size in telling]:
            return places[0]
    return 0


def class_axis(
    graph: ir.Graph, loss: str, output: ir.Value, squashing: Squashing | None, batch: int, wanted: int | None
) -> int:
    dims, name = dims_of(output), repr(output.name)
    if (rank := len(dims)) < 2:
        raise ModelError(
            f"cross-entropy needs the shape [batch, classes, ...], but {name} has rank {rank}; "
            f"{_FOR_ONE_OUTPUT}, or name the logits with --prediction"
        )
    if wanted is not None and not -rank <= wanted < rank:
        raise UsageError(f"the class axis is {wanted}, but {name} has rank {rank}")
    softmax = squashing if squashing and squashing.is_softmax else None
    if wanted is not None:
        axis: int | None = int(wanted) % rank
    elif softmax:
        axis = softmax.axis
    else:
        axis = 1 - batch if rank == 2 else _shown_axis(graph, loss, output, batch)
    if axis is None or (wanted is None and axis == batch and rank == 2):
        shape = ", ".join("?" if is_own_symbol(size) else str(size) for size in dims)
        raise UsageError(
            f"the graph does not show which axis of {name}, [{shape}], holds the classes; "
            "name it with --class-axis"
        )
    if softmax and softmax.axis not in (None, axis):
        raise UsageError(
            f"{name} is a softmax over axis {softmax.axis}, not over the class axis {axis}; "
            "to train what lies before it, name that with --prediction"
        )
    stated = declared(output).dims or ()
    if dims[axis] == 1 or (is_own_symbol(dims[axis]) and len(stated) == rank and stated[axis] == 1):
        raise UsageError(
            f"{name} has one class on axis {axis}, so {loss} would always be 0; {_FOR_ONE_OUTPUT}"
            + ", or name another axis with --class-axis" * (rank > 2)
        )
    return axis


def label_axis(graph: ir.Graph, output: ir.Value, batch: int, wanted: int | None) -> int | None:
    """The axis of the classes, to each of which bce says yes or no. None if there is only one."""
    dims = dims_of(output)
    if wanted is None and (len(dims) < 2 or all(size == 1 for size in dims[1:])):
        return None
    if wanted is None and (axis := last_layers_axis(graph, output)) is not None and dims[axis] == 1:
        return None
    if wanted is not None and -len(dims) <= wanted < len(dims):
        return wanted % len(dims)
    return class_axis(graph, "cross-entropy", output, None, batch, wanted)


def _shown_axis(graph: ir.Graph, loss: str, output: ir.Value, batch: int) -> int | None:
    if (axis := last_layers_axis(graph, output)) not in (None, batch):
        return axis
    dims = dims_of(output)
    if loss != "cross-entropy":
        return len(dims) - 1  # These losses name their layout.
    long_axes = [axis for axis, size in enumerate(dims) if axis != batch and size != 1]
    fixed = [axis for axis in long_axes if isinstance(dims[axis], int)]
    # PyTorch's layout is safe to assume where the labels of any other would have another shape.
    if batch == 0 and fixed == long_axes and 1 in fixed and dims[1] not in dims[2:]:
        return 1
    return next((axes[0] for axes in (long_axes, fixed) if len(axes) == 1), None)
