"""GridSample, AffineGrid, Col2Im and DeformConv, which tie an image to places computed from a geometry."""

from __future__ import annotations

import onnx_ir as ir

from onnx_poolgrad.autodiff.registry import Backward, Forward, Gradients, rule
from onnx_poolgrad.autodiff.rules.composite import defines
from onnx_poolgrad.errors import UnsupportedError
from onnx_poolgrad.graph.builder import Builder, Size, product
from onnx_poolgrad.operators.convolution.substitutes import filtered_columns, window_columns
from onnx_poolgrad.operators.sampling import grid_sampled, interpolated


@defines("GridSample")
def _grid_sample(b: Builder, n: Forward) -> list[ir.Value]:
    x, grid = (b.cast(n.input(index), b.accumulator_type(n.x)) for index in (0, 1))
    return [b.cast_like(grid_sampled(b, x, grid, n.attributes), n.x)]


@rule("AffineGrid")
def _affine_grid(b: Builder, n: Backward) -> Gradients:
    """Each place is theta times a cell's coordinates and a 1. The identity's grid tells the coordinates."""
    batch, rank, _ = b.sizes(n.x, 3)
    rows, columns = (b.arange(count) for count in (rank, rank + 1))
    identity = b.cast_like(b.Equal(b.Reshape(rows, [1, -1, 1]), columns), n.x)
    one_image = b.Concat([1], b.Slice(n.input(1), [1], [rank + 2]), axis=0)
    cells = b.reshape(b.AffineGrid(identity, one_image, **n.attributes), [-1, rank])
    dy = b.reshape(n.dy, [batch, b.size(cells, 0), rank])
    return b.MatMul(b.Transpose(dy, perm=[0, 2, 1]), b.Pad(cells, [0, 0, 0, 1], 1))


@rule("Col2Im")
def _columns_to_image(b: Builder, n: Backward) -> Gradients:
    if not isinstance(rank := b.size(n.input(2), 0), int):
        raise UnsupportedError("the length of its block_shape must be known")
    columns, _ = window_columns(b, n.dy, b.unpack(n.input(2), rank), n.attributes)
    return b.reshape(columns, b.shape(n.x))


@defines("DeformConv")
def _deformable(b: Builder, n: Forward) -> list[ir.Value]:
    """A product with cells that are read at moved places."""
    (batch, channels, *spatial), kernel = b.sizes(n.x), b.sizes(n.input(1))[2:]
    counts, rank = b.sizes(n.input(2))[2:], len(spatial)
    moved, samples = n.attributes.get("offset_group", 1), product(kernel) * product(counts)
    x = b.reshape(n.x, [batch, moved, channels // moved, product(spatial)])
    offsets = b.reshape(n.input(2), [batch * moved, product(kernel), rank, product(counts)])
    offsets = b.widened(offsets)
    places = []
    for axis in range(rank):
        start = b.cast_like(_unmoved_places(b, n, axis, kernel, counts), offsets)
        places.append(b.reshape(b.Add(b.Gather(offsets, axis, axis=2), start), [batch, moved, 1, samples]))
    columns = interpolated(b, x, spatial, places, [batch, moved, channels // moved, samples], {})
    if (mask := n.optional(4)) is not None:
        columns = b.Mul(columns, b.reshape(mask, [batch, moved, 1, samples]))
    return [filtered_columns(b, n.node, columns, counts, n.optional(3))]


def _unmoved_places(b: Builder, n: Forward, axis: int, kernel: list[Size], counts: list[Size]) -> ir.Value:
    """Where each tap of each window lies on one axis, as [taps, windows]."""

    def along(sizes: list[Size], steps: str) -> ir.Value:
        numbers = b.Div(b.arange(product(sizes)), product(sizes[axis + 1 :]))
        return b.Mul(b.Mod(numbers, sizes[axis]), n.attributes.get(steps, [1] * len(sizes))[axis])

    pad = n.attributes.get("pads", [0] * len(kernel))[axis]
    return b.Add(b.Unsqueeze(along(kernel, "dilations"), [1]), b.Sub(along(counts, "strides"), pad))
