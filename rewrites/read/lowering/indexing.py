"""Concatenation, and the gradients of slicing and gathering."""

from __future__ import annotations

from collections.abc import Callable

import onnx_ir as ir

from onnx_poolgrad.graph.builder import Builder, Size, product
from onnx_poolgrad.graph.domains import MICROSOFT
from onnx_poolgrad.graph.editing import Replacement, Rule
from onnx_poolgrad.graph.facts import listed_dims
from onnx_poolgrad.graph.known_values import constant_list
from onnx_poolgrad.graph.nodes import OpKey, attributes, optional_input, rank_of, required_inputs
from onnx_poolgrad.rewrites.read.lowering.derived import transposed


def concat_training(b: Builder, node: ir.Node) -> Replacement:
    parts, axis = required_inputs(node, len(node.inputs)), attributes(node).get("axis", 0)
    return b.Concat(*parts, axis=axis), b.vector([b.size(part, axis) for part in parts])


def split_training(b: Builder, node: ir.Node) -> Replacement:
    axis = attributes(node).get("axis", 0)
    return b.multi("Split", *required_inputs(node, 2), outputs=len(node.outputs), axis=axis)


def _sizes_in(b: Builder, x_shape: ir.Value) -> list[Size] | None:
    listed = listed_dims(x_shape)
    return None if listed is None else b.unpack(x_shape, len(listed))


def _numbered_cells(
    b: Builder, x_shape: ir.Value, pick: Callable[[ir.Value], ir.Value]
) -> tuple[ir.Value, ir.Value]:
    """X's flat shape, and the cells that `pick` reads. Slow, but it needs neither a rank nor axes."""
    count = b.ReduceProd(x_shape, keepdims=0)
    numbers = b.reshape(b.Range(0, count, 1), x_shape)
    return b.Reshape(count, [1]), b.Reshape(pick(numbers), [-1])


def _pad_axes(b: Builder, x: ir.Value, rank: int, margins: dict[int, tuple[Size, Size]]) -> ir.Value:
    pairs = [margins.get(axis, (0, 0)) for axis in range(rank)]
    return b.Pad(x, [*(begin for begin, _ in pairs), *(end for _, end in pairs)])


def _first_cell(b: Builder, start: Size, size: Size) -> Size:
    """Where a forward slice starts: from the end if negative, and clamped."""
    if isinstance(start, int):
        return b.minimum(start, size) if start >= 0 else b.maximum(size + max(start, -(2**62)), 0)
    is_negative = b.minimum(-b.maximum(b.minimum(start, 0), -1), 1)
    return b.minimum(b.maximum(start + is_negative * size, 0), size)


def slice_grad(b: Builder, node: ir.Node) -> ir.Value:
    dy, x_shape, starts, ends = required_inputs(node, 4)
    listed_axes, listed_steps = optional_input(node, 4), optional_input(node, 5)
    axes = constant_list(listed_axes)
    if listed_axes is None and (listed := listed_dims(starts)) is not None:
        axes = list(range(len(listed)))
    if axes is None or (sizes := _sizes_in(b, x_shape)) is None:
        flat, cells = _numbered_cells(b, x_shape, lambda x: b.Slice(x, *node.inputs[2:]))
        return b.reshape(b.ScatterElements(b.zeros(flat, dy), cells, b.Reshape(dy, [-1])), x_shape)

    def items(vector: ir.Value) -> list[Size]:
        return b.unpack(b.cast(vector, ir.DataType.INT64), len(axes))

    steps = [1] * len(axes) if listed_steps is None else items(listed_steps)
    dx, margins = dy, {}
    for signed_axis, start, end, step in zip(axes, items(starts), items(ends), steps, strict=True):
        axis = signed_axis % len(sizes)
        size, kept = sizes[axis], b.size(dy, axis)
        if step == 1:
            first = _first_cell(b, start, size)
            margins[axis] = (first, size - first - kept)
            continue
        # Each cell of X reads its place in dY, or a zero appended for those that the slice skipped.
        cells = b.Slice(b.Range(0, size, 1), [start], [end], [0], [step])
        places = b.ScatterElements(b.Expand(b.scalar(kept), [size]), cells, b.Range(0, kept, 1))
        dx = b.Gather(_pad_axes(b, dx, len(sizes), {axis: (0, 1)}), places, axis=axis)
    return _pad_axes(b, dx, len(sizes), margins) if margins else dx


def scatter_add(b: Builder, shape: list[Size], indices: ir.Value, updates: ir.Value, axis: int) -> ir.Value:
    """Adds updates into zeros. onnxruntime has no adding scatter for the half types."""
    wide = b.cast(updates, b.accumulator_type(updates))
    return b.cast_like(
        b.ScatterElements(b.zeros(shape, wide), indices, wide, axis=axis, reduction="add"), updates
    )


def gather_grad(b: Builder, node: ir.Node) -> ir.Value:
    x_shape, indices, dy = required_inputs(node, 3)
    axis = attributes(node).get("axis", 0)
    if (sizes := _sizes_in(b, x_shape)) is None:
        shape, cells = _numbered_cells(b, x_shape, lambda x: b.Gather(x, indices, axis=axis))
        return b.reshape(scatter_add(b, b.unpack(shape, 1), cells, b.Reshape(dy, [-1]), axis=0), x_shape)
    axis %= len(sizes)
    picked = constant_list(indices)
    if picked is not None and len(picked) == 1:
        first = picked[0] if picked[0] >= 0 else sizes[axis] + picked[0]
        row = b.reshape(dy, [*sizes[:axis], 1, *sizes[axis + 1 :]])
        return _pad_axes(b, row, len(sizes), {axis: (first, sizes[axis] - first - 1)})
    outer, inner = product(sizes[:axis]), product(sizes[axis + 1 :])
    flat = b.Reshape(indices, [1, -1, 1])
    rows = [outer, b.size(flat, 1), inner]
    summed = scatter_add(b, [outer, sizes[axis], inner], b.Expand(flat, rows), b.reshape(dy, rows), axis=1)
    return b.reshape(summed, x_shape)


def gather_elements_grad(b: Builder, node: ir.Node) -> ir.Value:
    dy, x_shape, indices = required_inputs(node, 3)
    return scatter_add(b, b.unpack(x_shape, rank_of(dy)), indices, dy, attributes(node).get("axis", 0))


def gather_nd_grad(b: Builder, node: ir.Node) -> ir.Value:
    x_shape, indices, dy = required_inputs(node, 3)
    indices = b.cast(indices, ir.DataType.INT64)
    return transposed(b, lambda x: b.GatherND(x, indices, **attributes(node)), x_shape, dy)


def shrunken_gather(b: Builder, node: ir.Node) -> ir.Value:
    return b.Gather(*required_inputs(node, 2), axis=attributes(node).get("axis"))


def triangle(b: Builder, node: ir.Node) -> ir.Value:
    return b.Trilu(*node.inputs, **attributes(node))


def flatten_and_unpad(b: Builder, node: ir.Node) -> Replacement:
    """The rows that are no padding, counted through the first two axes, and the sizes of those."""
    x, rows = required_inputs(node, 2)
    sizes = b.sizes(x)
    return b.Gather(b.reshape(x, [product(sizes[:2]), *sizes[2:]]), rows), b.vector(sizes[:2])


def pad_and_unflatten(b: Builder, node: ir.Node) -> Replacement:
    x, rows, listed = required_inputs(node, 3)
    outer, inner = b.unpack(listed, 2), b.sizes(x)[1:]
    flat = b.vector([product(outer), *inner])
    return b.reshape(b.op("GatherGrad", flat, rows, x, domain=MICROSOFT, axis=0), [*outer, *inner]), flat


RULES: dict[OpKey, Rule] = {
    (MICROSOFT, "ConcatTraining"): concat_training,
    (MICROSOFT, "FlattenAndUnpad"): flatten_and_unpad,
    (MICROSOFT, "GatherElementsGrad"): gather_elements_grad,
    (MICROSOFT, "GatherGrad"): gather_grad,
    (MICROSOFT, "GatherNDGrad"): gather_nd_grad,
    (MICROSOFT, "PadAndUnflatten"): pad_and_unflatten,
    (MICROSOFT, "ShrunkenGather"): shrunken_gather,
    (MICROSOFT, "SliceGrad"): slice_grad,
    (MICROSOFT, "SplitTraining"): split_training,
    (MICROSOFT, "Trilu"): triangle,
}
