"""Reads an image between its cells, in operators that have gradients and that every device has."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import onnx_ir as ir

from onnx_poolgrad.graph.builder import Builder, Size, product

# The weights of four cells, as polynomials in the fraction by which a sample is past the second one.
_CUBIC = ((-0.75, 1.5, -0.75, 0), (1.25, -2.25, 0, 1), (-1.25, 1.5, 0.75, 0), (0.75, -0.75, 0, 0))


def grid_sampled(b: Builder, x: ir.Value, grid: ir.Value, given: Mapping[str, Any]) -> ir.Value:
    """GridSample with these attributes."""
    (batch, channels, *spatial), outputs = b.sizes(x), b.sizes(grid)[1:-1]
    # With the samples last, each axis' coordinates are one run, which is faster to take apart and to join.
    grid, places = b.Transpose(b.reshape(grid, [batch, product(outputs), len(spatial)]), perm=[0, 2, 1]), []
    for axis, size in enumerate(spatial):
        last, is_aligned = b.scalar(size - 1, grid), given.get("align_corners")
        coordinate = b.Gather(grid, [len(spatial) - 1 - axis], axis=1)  # The grid lists the last axis first.
        place = b.Mul(b.Add(coordinate, 1), b.Div(last if is_aligned else b.Add(last, 1), 2))
        place = place if is_aligned else b.Sub(place, 0.5)
        if given.get("padding_mode") == "border" and given.get("mode", "linear").endswith("linear"):
            # Unlike Clip, this passes no gradient on the border itself, as in PyTorch.
            place = b.Where(b.LessOrEqual(place, 0), 0, b.Where(b.GreaterOrEqual(place, last), last, place))
        places.append(place)
    planes = b.reshape(x, [batch, channels, product(spatial)])
    samples = interpolated(b, planes, spatial, places, [batch, channels, product(outputs)], given)
    return b.reshape(samples, [batch, channels, *outputs])


def interpolated(
    b: Builder,
    planes: ir.Value,
    sizes: Sequence[Size],
    places: Sequence[ir.Value],
    shape: list[Size],
    given: Mapping[str, Any],
) -> ir.Value:
    """The last axis of `planes` holds images of these sizes. Each axis' places broadcast to `shape`.

    `given` has GridSample's attributes. By default it is linear, with zeros outside the image.
    """
    sides = [
        _neighbours(b, place, sizes[axis], product(sizes[axis + 1 :]), given)
        for axis, place in enumerate(places)
    ]
    terms = []
    for corner in itertools.product(*sides):
        offsets, weights = zip(*corner, strict=True)
        cells = b.Expand(functools.reduce(b.Add, offsets), shape)
        items = b.GatherElements(planes, cells, axis=len(shape) - 1)
        terms.append(b.Mul(items, b.cast_like(functools.reduce(b.Mul, weights), planes)))
    return functools.reduce(b.Add, terms)


def _neighbours(
    b: Builder, place: ir.Value, size: Size, stride: Size, given: Mapping[str, Any]
) -> list[tuple[ir.Value, ir.Value]]:
    """For each cell that a sample reads along one axis, its share of a flat index, and its weight."""
    mode, padding = given.get("mode", "linear"), given.get("padding_mode", "zeros")
    last, is_aligned = b.scalar(size - 1, place), given.get("align_corners")
    low = b.Round(place) if mode == "nearest" else b.Floor(place)
    fraction, found = b.Sub(place, low), []
    if mode.endswith("cubic"):
        weights = {step: _polynomial(b, fraction, terms) for step, terms in enumerate(_CUBIC, -1)}
    elif mode == "nearest":
        weights = {0: b.constant_like(1, place)}
    else:
        weights = {0: b.Sub(1, fraction), 1: fraction}
    for step, weight in weights.items():
        cell = b.Add(low, step) if step else low
        if padding == "reflection":
            period = b.Max(b.Mul(last if is_aligned else b.Add(last, 1), 2), 1)
            cell = b.Sub(cell, b.Mul(b.Floor(b.Div(cell, period)), period))
            cell = b.Min(cell, b.Sub(b.Sub(period, 0 if is_aligned else 1), cell))
        clamped = b.Clip(cell, 0, last)
        weight = b.Mul(weight, b.cast_like(b.Equal(clamped, cell), cell)) if padding == "zeros" else weight
        found.append((b.Mul(b.cast(clamped, ir.DataType.INT64), stride), weight))
    return found


def _polynomial(b: Builder, x: ir.Value, coefficients: Sequence[float]) -> ir.Value:
    total = b.constant_like(coefficients[0], x)
    for coefficient in coefficients[1:]:
        total = b.Add(b.Mul(total, x), coefficient)
    return total
