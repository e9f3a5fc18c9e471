"""GridSample, AffineGrid and Col2Im, which tie an image to places computed from a geometry."""

from __future__ import annotations

import onnx_ir as ir

from onnx_poolgrad.autodiff.registry import Backward, Forward, Gradients, rule
from onnx_poolgrad.autodiff.rules.composite import defines
from onnx_poolgrad.errors import UnsupportedError
from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.operators.convolution.substitutes import window_columns
from onnx_poolgrad.operators.sampling import grid_sampled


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
