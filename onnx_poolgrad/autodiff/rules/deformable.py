"""DeformConv: a product with cells that are read at moved places."""

from __future__ import annotations

import functools
import itertools

import onnx_ir as ir

from onnx_poolgrad.autodiff.registry import Forward
from onnx_poolgrad.autodiff.rules.composite import defines
from onnx_poolgrad.graph.builder import Builder, Size, product


@defines("DeformConv")
def _deformable(b: Builder, n: Forward) -> list[ir.Value]:
    (batch, channels, *spatial), (filters, _, *kernel) = b.sizes(n.x), b.sizes(n.input(1))
    counts, rank = b.sizes(n.input(2))[2:], len(spatial)
    moved, groups = n.attributes.get("offset_group", 1), n.attributes.get("group", 1)
    samples = product(kernel) * product(counts)
    x = b.reshape(n.x, [batch, moved, channels // moved, product(spatial)])
    offsets = b.reshape(n.input(2), [batch * moved, product(kernel), rank, product(counts)])
    offsets = b.cast(offsets, b.accumulator_type(offsets))
    sides = []
    for axis, size in enumerate(spatial):
        start = b.cast_like(_unmoved_places(b, n, axis, kernel, counts), offsets)
        place = b.reshape(b.Add(b.Gather(offsets, axis, axis=2), start), [batch, moved, 1, samples])
        sides.append(_two_cells(b, place, size, product(spatial[axis + 1 :])))
    terms, shape = [], [batch, moved, channels // moved, samples]
    for corner in itertools.product(*sides):
        cells, weights = zip(*corner, strict=True)
        read = b.GatherElements(x, b.Expand(functools.reduce(b.Add, cells), shape), axis=3)
        terms.append(b.Mul(read, b.cast_like(functools.reduce(b.Mul, weights), x)))
    columns = functools.reduce(b.Add, terms)
    if (mask := n.optional(4)) is not None:
        columns = b.Mul(columns, b.reshape(mask, [batch, moved, 1, samples]))
    depth = channels // groups * product(kernel)
    y = b.MatMul(
        b.reshape(n.input(1), [groups, filters // groups, depth]),
        b.reshape(columns, [batch, groups, depth, product(counts)]),
    )
    y, bias = b.reshape(y, [batch, filters, *counts]), n.optional(3)
    return [y if bias is None else b.Add(y, b.reshape(bias, [filters, *[1] * rank]))]


def _unmoved_places(b: Builder, n: Forward, axis: int, kernel: list[Size], counts: list[Size]) -> ir.Value:
    """Where each tap of each window lies on one axis, as [taps, windows]."""

    def along(sizes: list[Size], steps: str) -> ir.Value:
        numbers = b.Div(b.Range(0, b.scalar(product(sizes)), 1), product(sizes[axis + 1 :]))
        return b.Mul(b.Mod(numbers, sizes[axis]), n.attributes.get(steps, [1] * len(sizes))[axis])

    pad = n.attributes.get("pads", [0] * len(kernel))[axis]
    return b.Add(b.Unsqueeze(along(kernel, "dilations"), [1]), b.Sub(along(counts, "strides"), pad))


def _two_cells(b: Builder, place: ir.Value, size: Size, stride: Size) -> list[tuple[ir.Value, ir.Value]]:
    """For each neighbour, its share of a flat index and its weight, which is zero outside the image."""
    low = b.Floor(place)
    fraction, found = b.Sub(place, low), []
    for cell, weight in ((low, b.Sub(1, fraction)), (b.Add(low, 1), fraction)):
        clamped = b.Clip(cell, 0, b.scalar(size - 1, cell))
        inside = b.cast_like(b.Equal(clamped, cell), cell)
        found.append((b.Mul(b.cast(clamped, ir.DataType.INT64), stride), b.Mul(weight, inside)))
    return found
