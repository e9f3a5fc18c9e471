"""GridSample, AffineGrid and Col2Im, which tie an image to places computed from a geometry."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnx_poolgrad.autodiff.registry import Backward, Gradients, rule
from onnx_poolgrad.errors import UnsupportedError
from onnx_poolgrad.graph.builder import Builder, Size, product
from onnx_poolgrad.operators.indexing import scatter_add

# The weights of four cells, as polynomials in the fraction by which a sample is past the second one.
_CUBIC = ((-0.75, 1.5, -0.75, 0), (1.25, -2.25, 0, 1), (-1.25, 1.5, 0.75, 0), (0.75, -0.75, 0, 0))
_LINEAR = ((-1, 1), (1, 0))


@dataclass(frozen=True)
class _Neighbour:
    """One of the cells that each sample reads along one axis. All are [batch, 1, samples]."""

    offset: ir.Value
    """The cell's share of a flat index."""
    weight: ir.Value
    slope: ir.Value
    """The weight's derivative by the grid's coordinate."""


@rule("GridSample")
def _grid_sample(b: Builder, n: Backward) -> Gradients:
    wide = b.accumulator_type(n.x)
    batch, channels, *spatial = b.sizes(n.x)
    rank, samples = len(spatial), product(b.sizes(n.input(1))[1:-1])
    x = b.reshape(b.cast(n.x, wide), [batch, channels, product(spatial)])
    dy = b.reshape(b.cast(n.dy, wide), [batch, channels, samples])
    grid = b.reshape(b.cast(n.input(1), wide), [batch, 1, samples, rank])
    # The grid lists the last axis first.
    pairs = [
        _neighbours(b, n, b.Gather(grid, index, axis=3), size, product(spatial[rank - index :]))
        for index, size in enumerate(reversed(spatial))
    ]
    dx_parts, d_grid_parts = [], []
    for corner in itertools.product(*pairs):
        cells = b.Expand(functools.reduce(b.Add, [side.offset for side in corner]), b.shape(dy))
        share = b.Mul(dy, functools.reduce(b.Mul, [side.weight for side in corner]))
        dx_parts.append(scatter_add(b, b.shape(x), cells, share, axis=2))
        d_weight = b.reduce("ReduceSum", b.Mul(dy, b.GatherElements(x, cells, axis=2)), [1], keepdims=True)
        slopes = [
            functools.reduce(b.Mul, [side.slope if side is moved else side.weight for side in corner])
            for moved in corner
        ]
        d_grid_parts.append(b.Mul(d_weight, b.Concat(*slopes, axis=1)))
    gradients = b.Sum(*dx_parts), b.Transpose(b.Sum(*d_grid_parts), perm=[0, 2, 1])
    return [b.cast_like(b.reshape(d, b.shape(n.input(i))), n.input(i)) for i, d in enumerate(gradients)]


def _neighbours(b: Builder, n: Backward, coordinate: ir.Value, size: Size, stride: Size) -> list[_Neighbour]:
    mode, padding = n.attributes.get("mode", "linear"), n.attributes.get("padding_mode", "zeros")
    last, is_aligned = b.scalar(size - 1, coordinate), n.attributes.get("align_corners")
    slope = b.Div(last if is_aligned else b.Add(last, 1), 2)
    place = b.Sub(b.Mul(b.Add(coordinate, 1), slope), 0 if is_aligned else 0.5)
    if padding == "border" and mode.endswith("linear"):
        slope = b.Mul(slope, b.cast_like(b.And(b.Greater(place, 0), b.Less(place, last)), place))
    low = b.Round(place) if mode == "nearest" else b.Floor(place)
    fraction = b.Sub(place, low)

    def at_fraction(coefficients: Sequence[float]) -> ir.Value:
        total = b.constant_like(coefficients[0], fraction)
        for coefficient in coefficients[1:]:
            total = b.Add(b.Mul(total, fraction), coefficient)
        return total

    def neighbour(step: int, polynomial: Sequence[float]) -> _Neighbour:
        cell = b.Add(low, step)
        if padding == "reflection":
            period = b.Max(b.Mul(last if is_aligned else b.Add(last, 1), 2), 1)
            cell = b.Sub(cell, b.Mul(b.Floor(b.Div(cell, period)), period))
            cell = b.Min(cell, b.Sub(b.Sub(period, 0 if is_aligned else 1), cell))
        clamped = b.Clip(cell, 0, last)
        inside = b.cast_like(b.Equal(clamped, cell if padding == "zeros" else clamped), cell)
        rate = b.Mul(at_fraction(np.polyder(polynomial).tolist() or [0]), slope)
        offset = b.Mul(b.cast(clamped, ir.DataType.INT64), stride)
        return _Neighbour(offset, b.Mul(inside, at_fraction(polynomial)), b.Mul(inside, rate))

    taps = (
        enumerate(_CUBIC, -1)
        if mode.endswith("cubic")
        else enumerate([[1]] if mode == "nearest" else _LINEAR)
    )
    return [neighbour(step, polynomial) for step, polynomial in taps]


@rule("AffineGrid")
def _affine_grid(b: Builder, n: Backward) -> Gradients:
    """Each place is theta times a cell's coordinates and a 1. The identity's grid tells the coordinates."""
    batch, rank, _ = b.sizes(n.x, 3)
    rows, columns = (b.Range(0, b.scalar(count), 1) for count in (rank, rank + 1))
    identity = b.cast_like(b.Equal(b.Reshape(rows, [1, -1, 1]), columns), n.x)
    one_image = b.Concat([1], b.Slice(n.input(1), [1], [rank + 2]), axis=0)
    cells = b.reshape(b.AffineGrid(identity, one_image, **n.attributes), [-1, rank])
    dy = b.reshape(n.dy, [batch, b.size(cells, 0), rank])
    return b.MatMul(b.Transpose(dy, perm=[0, 2, 1]), b.Pad(cells, [0, 0, 0, 1], 1))


@rule("Col2Im")
def _columns_to_image(b: Builder, n: Backward) -> Gradients:
    """Gathers each block's cells again, one axis at a time."""
    if not isinstance(rank := b.size(n.input(2), 0), int):
        raise UnsupportedError("the length of its block_shape must be known")
    kernel = b.unpack(n.input(2), rank)
    strides, dilations = (n.attributes.get(name, [1] * rank) for name in ("strides", "dilations"))
    pads = n.attributes.get("pads", [0] * 2 * rank)
    columns = b.Pad(n.dy, [0, 0, *pads[:rank], 0, 0, *pads[rank:]])
    sizes = b.sizes(columns, rank + 2)[2:]
    for axis in reversed(range(rank)):
        reach = (kernel[axis] - 1) * dilations[axis]
        taps = b.Unsqueeze(b.Range(0, b.scalar(reach + 1), dilations[axis]), [1])
        starts = b.Range(0, b.scalar(sizes[axis] - reach), strides[axis])
        columns = b.Gather(columns, b.Add(starts, taps), axis=axis + 2)
    taps_then_blocks = [0, 1, *range(2, 2 * rank + 2, 2), *range(3, 2 * rank + 2, 2)]
    return b.reshape(b.Transpose(columns, perm=taps_then_blocks), b.shape(n.x))
