"""Tells which pooling-gradient nodes onnxruntime-training 1.19.2 gets wrong, and why.

Its kernels take dX's shape from the file's annotation, so that is what is judged here.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import onnx_ir as ir

from onnx_poolgrad.errors import GeometryError
from onnx_poolgrad.graph.nodes import attributes
from onnx_poolgrad.graph.shape_inference import declared, is_settled
from onnx_poolgrad.graph.window import Axis, Window
from onnx_poolgrad.rewrites.read.dialects.ort_training import is_own_form


def training_faults(node: ir.Node) -> list[str]:
    """Empty for a node that it computes rightly, and for one in a form that it does not have."""
    if not is_own_form(node):
        return []
    dx, given = declared(node.outputs[0]), attributes(node)
    is_average = node.op_type == "AveragePoolGrad"
    faults = []
    if dx.dtype not in (None, ir.DataType.FLOAT):
        faults.append("it has a kernel for float32 only")
    if dx.dims is None:
        faults.append("dX has no declared shape, so it crashes")
    elif is_average and not is_settled(dx.dims):
        faults.append("dX's declared shape is symbolic, so it returns an empty gradient")
    elif not is_settled(dx.dims[1:]):
        faults.append("dX's declared shape is symbolic beyond the batch, so it crashes")
    try:
        window = Window.from_attributes(given)
        sizes = [size for size in (dx.dims or ())[2:] if isinstance(size, int)]
        axes = window.axes(sizes) if len(sizes) == window.rank else ()
    except GeometryError:
        return faults
    if window.ceil_mode and any(map(_drops_a_window, axes)):
        faults.append("its forward pool keeps a last ceil_mode window that lies wholly in the padding")
    if is_average:
        faults += _average_faults(window, axes, bool(given.get("count_include_pad")))
    elif given.get("storage_order") and window.rank > 1:
        faults.append("it reads storage_order=1 indices as row-major")
    return faults


def _average_faults(window: Window, axes: Sequence[Axis], include_pad: bool) -> Iterator[str]:
    """`axes` is empty where X's sizes are not static."""
    if window.is_same and (any(map(_is_shifted, axes)) if axes else window.taps > 1):
        yield "it ignores SAME padding"
    if window.extents != window.kernel_shape:
        yield "it ignores dilations"
    if include_pad and any(axis.count(axis.output - 1, True) < axis.kernel for axis in axes):
        yield "it counts the ceil_mode overhang in the divisor"
    if len(axes) == 3:
        if any(axis.output > 1 and axis.stride < axis.kernel for axis in axes):
            yield "in 3-D it overwrites where windows overlap"
        if not _may_swap(axes):
            yield "in 3-D it mixes up axes that differ"


def _drops_a_window(axis: Axis) -> bool:
    return axis.reach < axis.size + axis.pad_begin + axis.pad_end and axis.start(axis.output) >= axis.size


def _is_shifted(axis: Axis) -> bool:
    """One window over the whole axis covers the same cells with and without padding."""
    return axis.pad_begin > 0 and not (axis.output == 1 and axis.extent - axis.pad_begin >= axis.size)


def _may_swap(axes: Sequence[Axis]) -> bool:
    """Whether it does no harm to store the last axis first, as the 3-D kernel does."""
    depth, height, width = (
        (axis.size, axis.kernel, axis.stride, axis.pad_begin, axis.output) for axis in axes
    )
    is_flat = [axis.size == axis.output == 1 for axis in axes]
    is_copy = all(axis.kernel == axis.stride == 1 and axis.output == axis.size for axis in axes)
    return depth == height == width or is_flat[2] or (is_flat[0] and is_flat[1]) or is_copy
