"""What the standard forms of both box gradients share: checked boxes, and dY sent to tables of cells."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import onnx_ir as ir

from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.nodes import required_inputs
from onnx_poolgrad.operators.guards import checked, range_faults, shape_faults

INT64 = ir.DataType.INT64
LARGEST_COORDINATE = 2**20


class Taps(NamedTuple):
    """The cells that each bin reads along one axis. All are [boxes, bins, taps]."""

    cells: ir.Value
    weights: ir.Value
    is_real: ir.Value
    """False where a short list is filled up."""


class Boxes:
    """A node whose inputs start with dY and X. Both become matrices with a column for each channel."""

    def __init__(self, b: Builder, node: ir.Node, corners: ir.Value, images: ir.Value) -> None:
        dy, self._stored = required_inputs(node, 2)
        self.b, wide = b, b.accumulator_type(dy)
        self._sizes = batch, channels, height, width = b.sizes(self._stored, 4)
        count, _, *self.bins = b.sizes(dy, 4)
        self.spatial = height, width
        is_sane = b.LessOrEqual(b.Abs(corners), LARGEST_COORDINATE)
        insane = b.ReduceSum(b.cast(b.Not(b.Reshape(is_sane, [-1])), INT64), keepdims=1)
        faults = shape_faults(b, "dY", dy, [b.size(corners, 0), channels, *self.bins])
        dy = checked(b, b.cast(dy, wide), faults, "dY_does_not_fit_X")
        images = checked(b, images, range_faults(b, images, batch), "batch_index_out_of_range")
        self.corners = checked(b, corners, [insane], "box_is_not_finite_or_too_large")
        self._starts = b.reshape(b.Mul(images, height * width), [count, 1, 1, 1, 1])
        self._rows = count * self.bins[0] * self.bins[1]
        self.dy = b.reshape(b.Transpose(dy, perm=[0, 2, 3, 1]), [self._rows, channels])
        cells = b.Transpose(b.cast(self._stored, wide), perm=[0, 2, 3, 1])
        self.x = b.reshape(cells, [batch * height * width, channels])

    def side(self, index: int) -> ir.Value:
        """x1, y1, x2 or y2 of each box, as [boxes, 1, 1]."""
        return self.b.Unsqueeze(self.b.Gather(self.corners, [index], axis=1), [2])

    def count_to_most(self, counts: ir.Value) -> ir.Value:
        """0, 1, ... up to the largest count, which is taken as at least 1."""
        b = self.b
        most = b.ReduceMax(b.Concat(b.Reshape(counts, [-1]), [1], axis=0), keepdims=0)
        return b.cast_like(b.Range(0, b.cast(most, INT64), 1), counts)

    def joined(self, rows: Taps, columns: Taps) -> Taps:
        """Each as [boxes, rows of bins, columns of bins, taps down, taps across]."""
        b = self.b
        down, across = (
            [b.Unsqueeze(t, axes) for t in taps] for taps, axes in ((rows, [2, 4]), (columns, [1, 3]))
        )
        cells = b.Add(b.Add(self._starts, b.Mul(down[0], self.spatial[1])), across[0])
        return Taps(cells, b.Mul(down[1], across[1]), b.And(down[2], across[2]))

    def by_bin(self, taps: Sequence[ir.Value]) -> Taps:
        """Each as [all bins, taps]."""
        return Taps(*(self.b.Flatten(table, axis=3) for table in taps))

    def winners(self, taps: Taps) -> tuple[ir.Value, ir.Value, ir.Value]:
        """The cell, the weight and the weighted value of each bin's first maximum, for each channel."""
        b = self.b
        values = b.Mul(b.Gather(self.x, taps.cells), b.Unsqueeze(b.cast_like(taps.weights, self.x), [2]))
        values = b.Where(b.Unsqueeze(taps.is_real, [2]), values, -float("inf"))
        best = b.ArgMax(values, axis=1, keepdims=0)
        cells, weights = (b.GatherElements(table, best, axis=1) for table in taps[:2])
        return cells, b.cast_like(weights, self.x), b.reduce("ReduceMax", values, [1])

    def gradient(self, cells: ir.Value, shares: ir.Value) -> ir.Value:
        """dX, from a matrix of shares and the cell that each goes to."""
        b, (batch, channels, height, width) = self.b, self._sizes
        zeros = b.zeros([batch * height * width, channels], shares)
        sums = b.ScatterElements(zeros, b.Expand(cells, b.shape(shares)), shares, axis=0, reduction="add")
        dx = b.Transpose(b.reshape(sums, [batch, height, width, channels]), perm=[0, 3, 1, 2])
        return b.cast_like(dx, self._stored)
