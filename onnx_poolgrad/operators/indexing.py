"""The gradients of operators that move items, and EmbeddingGrad, which is that of a table's rows."""

from __future__ import annotations

import functools
from collections.abc import Callable

import onnx_ir as ir

from onnx_poolgrad.errors import UnsupportedError
from onnx_poolgrad.graph.builder import Builder, Operand, Size, product
from onnx_poolgrad.graph.domains import DOMAIN
from onnx_poolgrad.graph.editing import as_rule
from onnx_poolgrad.graph.facts import Fact, input_fact, listed_dims
from onnx_poolgrad.graph.known_values import constant_list
from onnx_poolgrad.graph.nodes import rank_of
from onnx_poolgrad.operators.registry import Operator


def listed_sizes(b: Builder, x_shape: ir.Value) -> list[Size]:
    if (listed := listed_dims(x_shape)) is None:
        raise UnsupportedError(f"the length of {x_shape.name!r} is unknown; declare its shape in the model")
    return b.unpack(x_shape, len(listed))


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


def slice_gradient(
    b: Builder, dy: ir.Value, x_shape: ir.Value, starts: ir.Value, ends: ir.Value, *optional: ir.Value | None
) -> ir.Value:
    listed_axes, listed_steps = (*optional, None, None)[:2]
    axes = constant_list(listed_axes)
    if listed_axes is None and (listed := listed_dims(starts)) is not None:
        axes = list(range(len(listed)))
    if axes is None or listed_dims(x_shape) is None:
        flat, cells = _numbered_cells(b, x_shape, lambda x: b.Slice(x, starts, ends, *optional))
        return b.reshape(b.ScatterElements(b.zeros(flat, dy), cells, b.Reshape(dy, [-1])), x_shape)

    def items(vector: ir.Value) -> list[Size]:
        return b.unpack(b.cast(vector, ir.DataType.INT64), len(axes))

    steps = [1] * len(axes) if listed_steps is None else items(listed_steps)
    dx, sizes, margins = dy, listed_sizes(b, x_shape), {}
    for signed_axis, start, end, step in zip(axes, items(starts), items(ends), steps, strict=True):
        axis = signed_axis % len(sizes)
        size, kept = sizes[axis], b.size(dy, axis)
        if step == 1:
            first = _first_cell(b, start, size)
            margins[axis] = (first, size - first - kept)
            continue
        # Each cell of X reads its place in dY, or a zero appended for those that the slice skipped.
        cells = b.Slice(b.arange(size), [start], [end], [0], [step])
        places = b.ScatterElements(b.Expand(b.scalar(kept), [size]), cells, b.arange(kept))
        dx = b.Gather(_pad_axes(b, dx, len(sizes), {axis: (0, 1)}), places, axis=axis)
    return _pad_axes(b, dx, len(sizes), margins) if margins else dx


def scatter_add(b: Builder, shape: Operand, indices: ir.Value, updates: ir.Value, axis: int) -> ir.Value:
    """Adds updates into zeros. onnxruntime has no adding scatter for the half types."""
    wide = b.widened(updates)
    return b.cast_like(
        b.ScatterElements(b.zeros(shape, wide), indices, wide, axis=axis, reduction="add"), updates
    )


def gather_gradient(
    b: Builder, dy: ir.Value, indices: ir.Value, x_shape: ir.Value, axis: int = 0
) -> ir.Value:
    is_table = len(listed_dims(x_shape) or ()) == 2 and axis in (0, -2)
    if is_table and dy.dtype == ir.DataType.FLOAT and dy.shape is not None and indices.shape is not None:
        return b.op("EmbeddingGrad", dy, b.cast(indices, ir.DataType.INT64), x_shape, domain=DOMAIN)
    return _summed_by_index(b, dy, indices, x_shape, axis)


def _summed_by_index(b: Builder, dy: ir.Value, indices: ir.Value, x_shape: ir.Value, axis: int) -> ir.Value:
    if listed_dims(x_shape) is None:
        shape, cells = _numbered_cells(b, x_shape, lambda x: b.Gather(x, indices, axis=axis))
        return b.reshape(scatter_add(b, shape, cells, b.Reshape(dy, [-1]), axis=0), x_shape)
    sizes, picked = listed_sizes(b, x_shape), constant_list(indices)
    axis %= len(sizes)
    if picked is not None and len(picked) == 1:
        first = picked[0] if picked[0] >= 0 else sizes[axis] + picked[0]
        row = b.reshape(dy, [*sizes[:axis], 1, *sizes[axis + 1 :]])
        return _pad_axes(b, row, len(sizes), {axis: (first, sizes[axis] - first - 1)})
    outer, inner = product(sizes[:axis]), product(sizes[axis + 1 :])
    flat = b.Reshape(indices, [1, -1, 1])
    rows = [outer, b.size(flat, 1), inner]
    summed = scatter_add(b, [outer, sizes[axis], inner], b.Expand(flat, rows), b.reshape(dy, rows), axis=1)
    return b.reshape(summed, x_shape)


def gather_nd_gradient(
    b: Builder, x_shape: ir.Value, indices: ir.Value, dy: ir.Value, *, batch_dims: int = 0, **_: object
) -> ir.Value:
    """As a Gather of rows from a matrix: the same GatherND on row numbers tells which."""
    if not isinstance(depth := b.size(indices, rank_of(indices) - 1), int):
        raise UnsupportedError("the last size of its indices must be known")
    sizes, indexed = listed_sizes(b, x_shape), batch_dims + depth
    rows, columns = product(sizes[:indexed]), product(sizes[indexed:])
    numbers = b.reshape(b.arange(rows), sizes[:indexed])
    picked = b.GatherND(numbers, b.cast(indices, ir.DataType.INT64), batch_dims=batch_dims)
    picked = b.Reshape(picked, [-1])
    dy = b.reshape(dy, [b.size(picked, 0), columns])
    return b.reshape(gather_gradient(b, dy, picked, b.vector([rows, columns])), sizes)


def embedding_shares(
    b: Builder, dy: ir.Value, rows: ir.Value, count: Size, padding: Operand, by_frequency: bool
) -> ir.Value:
    """PyTorch's padding row never learns, and a row may get the mean of its gradients for their sum."""
    rows = b.cast(rows, ir.DataType.INT64)
    if padding is not None:
        dy = b.Where(b.Unsqueeze(b.Equal(rows, padding), [-1]), 0, dy)
    if by_frequency:
        uses = gather_gradient(b, b.Expand(b.constant_like(1, dy), b.shape(rows)), rows, b.vector([count]))
        dy = b.Div(dy, b.Unsqueeze(b.Gather(uses, rows), [-1]))
    return dy


def space_to_depth(b: Builder, x: ir.Value, *, blocksize: int, mode: str = "DCR") -> ir.Value:
    (batch, channels, height, width), block = b.sizes(x, 4), blocksize
    blocks = b.reshape(x, [batch, channels, height // block, block, width // block, block])
    order = [0, 1, 3, 5, 2, 4] if mode == "CRD" else [0, 3, 5, 1, 2, 4]
    sizes = [batch, product([channels, block, block]), height // block, width // block]
    return b.reshape(b.Transpose(blocks, perm=order), sizes)


def _table_shape(node: ir.Node) -> list[Fact]:
    return [Fact(input_fact(node, 0).dtype, listed_dims(node.inputs[2]) or [None, None])]


_table_gradient = as_rule(functools.partial(_summed_by_index, axis=0))
OPERATORS = [
    Operator("EmbeddingGrad", ("dY", "indices", "x_shape"), ("dX",), (), _table_shape, _table_gradient),
]
