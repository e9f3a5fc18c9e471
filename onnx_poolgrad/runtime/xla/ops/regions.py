"""Pools over boxes and their gradients. The boxes decide how many samples a bin has, so XLA loops over them.

A box may lie anywhere, which is why these gradients scatter.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from onnx_poolgrad.errors import GeometryError
from onnx_poolgrad.graph.domains import DOMAIN
from onnx_poolgrad.operators.regions.taps import LARGEST_COORDINATE
from onnx_poolgrad.runtime.xla.ops.arithmetic import exact_quotient
from onnx_poolgrad.runtime.xla.ops.table import Scope, Tensor, register, where


class _Side(NamedTuple):
    """The bins along one axis. All is [boxes, bins], or broadcasts to that."""

    counts: Tensor
    """Of samples."""
    taps: Callable[[Tensor], list[tuple[Tensor, Tensor]]]
    """The cells that a sample reads, with their weights."""


class _Boxes:
    """X becomes a row of channels for each cell, and Y [boxes, rows of bins, columns of bins, channels]."""

    def __init__(self, scope: Scope, x: Tensor, corners: Tensor, images: Tensor, bins: Sequence[int]) -> None:
        if x.ndim != 4 or corners.shape != (*images.shape, 4):
            raise GeometryError(f"X {list(x.shape)} does not fit its boxes {list(corners.shape)}")
        is_sane = abs(corners) <= LARGEST_COORDINATE
        scope.fail_if(~is_sane.all(), "has a box that is not finite or too large")
        scope.fail_if(
            ~((images >= 0) & (images < len(x))).all(), f"has a batch index outside 0 to {len(x) - 1}"
        )
        self.scope, self.corners, self.bins, self.sizes = scope, where(is_sane, corners, 0), bins, x.shape[2:]
        self._images, self._shape = images.astype(np.int32)[:, None, None], (len(x), *self.sizes, x.shape[1])
        self._x = jnp.moveaxis(x, 1, -1).reshape(len(x) * x.shape[2] * x.shape[3], x.shape[1])
        self._zeros = jnp.zeros((len(corners), *bins, x.shape[1]), x.dtype)
        self.sides: list[_Side] = []

    def ends(self, axis: int) -> tuple[Tensor, Tensor]:
        return self.corners[:, 1 - axis, None], self.corners[:, 3 - axis, None]

    def over(self, x: Tensor, y: Any) -> Tensor:
        return exact_quotient(x, jnp.asarray(y, x.dtype), self.scope)

    def _fold(self, add: Callable[..., Any], start: Any) -> Any:
        """Over the samples in row-major order, and within each over its corners."""
        if not self._zeros.size:
            return start
        (rows, columns), (down, across) = (
            self.sides,
            (side.counts.max().astype(np.int64) for side in self.sides),
        )

        def sample(number: Tensor, total: Any) -> Any:
            i, j = (place.astype(self.corners.dtype) for place in (number // across, number % across))
            is_real = (i < rows.counts)[:, :, None, None] & (j < columns.counts)[:, None, :, None]
            for (p, v), (q, w) in itertools.product(rows.taps(i), columns.taps(j)):
                row = self._images * self.sizes[0] + p.astype(np.int32)[:, :, None]
                cells = row * self.sizes[1] + q.astype(np.int32)[:, None]
                total = add(total, cells, v[:, :, None, None] * w[:, None, :, None], is_real)
            return total

        return lax.fori_loop(np.int64(0), down * across, sample, start)

    def _samples(self) -> Tensor:
        return jnp.maximum(self.sides[0].counts * self.sides[1].counts, 1)[:, :, None, None]

    def _read(self, cells: Tensor) -> Tensor:
        return jnp.take(self._x, cells, 0, mode="clip")

    def _winners(self, floor: Tensor) -> tuple[Tensor, ...]:
        """The first largest weighted value above the floor, its cell and weight, and whether it has any."""

        def add(best: Any, cells: Tensor, weights: Tensor, is_real: Tensor) -> Any:
            values = self._read(cells) * weights
            wins, rivals = is_real & (values > best[0]), (values, cells[..., None], weights)
            return *(where(wins, *pair) for pair in zip(rivals, best, strict=False)), best[3] | is_real

        zeros = self._zeros
        return tuple(self._fold(add, (zeros + floor, zeros.astype(np.int32), zeros, zeros != 0)))

    def pooled(self, floor: Tensor) -> Tensor:
        """Without a floor, the mean."""
        if floor is None:
            y = self._fold(lambda y, at, w, is_real: y + where(is_real, self._read(at) * w, 0), self._zeros)
            return jnp.moveaxis(y / self._samples(), -1, 1)
        best, _, _, is_real = self._winners(floor)
        return jnp.moveaxis(where(is_real, best, 0), -1, 1)

    def gradient(self, dy: Tensor, floor: Tensor) -> Tensor:
        dy, dx = jnp.moveaxis(dy, 1, -1), jnp.zeros_like(self._x)
        if dy.shape != self._zeros.shape:
            raise GeometryError("dY does not fit X and the boxes")
        if floor is None:
            dy = dy / self._samples()
            dx = self._fold(
                lambda dx, at, w, is_real: dx.at[at].add(where(is_real & (w != 0), dy * w, 0)), dx
            )
        elif dy.size:
            _, cells, weights, _ = self._winners(floor)
            dx = dx.at[cells, jnp.arange(dy.shape[-1])].add(where(weights != 0, dy * weights, 0))
        return jnp.moveaxis(dx.reshape(self._shape), -1, 1)


def _aligned_side(boxes: _Boxes, axis: int, ratio: int, is_centred: bool) -> _Side:
    (start, end), size = (place - 0.5 * is_centred for place in boxes.ends(axis)), boxes.sizes[axis]
    step = boxes.over(end - start if is_centred else jnp.maximum(end - start, 1), boxes.bins[axis])
    counts = jnp.full_like(step, ratio) if ratio else jnp.maximum(jnp.ceil(step), 0)
    firsts = start + lax.iota(step.dtype, boxes.bins[axis]) * step

    def taps(number: Tensor) -> list[tuple[Tensor, Tensor]]:
        place = firsts + (number + 0.5) * step / jnp.maximum(counts, 1)
        is_inside, place = (place >= -1) & (place <= size), place.clip(0, size - 1)
        fraction = place - (low := jnp.floor(place))
        return [(low, (1 - fraction) * is_inside), (jnp.minimum(low + 1, size - 1), fraction * is_inside)]

    return _Side(counts, taps)


def _roi_align(
    *inputs: Tensor,
    coordinate_transformation_mode: str = "",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    scope: Scope,
) -> Tensor:
    """With dY in front, its gradient."""
    *dy, x, rois, images = inputs
    is_centred = coordinate_transformation_mode == "half_pixel"
    is_centred |= not coordinate_transformation_mode and (bool(dy) or scope.opset >= 16)
    bins = dy[0].shape[2:] if dy else (output_height, output_width)
    boxes = _Boxes(scope, x, rois.astype(x.dtype) * x.dtype.type(spatial_scale), images, bins)
    boxes.sides = [_aligned_side(boxes, axis, sampling_ratio, is_centred) for axis in (0, 1)]
    floor = x.dtype.type(-np.inf) if mode == "max" else None
    return boxes.gradient(dy[0], floor) if dy else boxes.pooled(floor)


def _whole_side(boxes: _Boxes, axis: int) -> _Side:
    def rounded(x: Tensor) -> Tensor:
        return lax.round(x, lax.RoundingMethod.AWAY_FROM_ZERO)

    (start, end), size, bins = map(rounded, boxes.ends(axis)), boxes.sizes[axis], boxes.bins[axis]
    step, numbers = boxes.over(jnp.maximum(end - start + 1, 1), bins), lax.iota(np.float32, bins)
    first, stop = (
        (start + x).clip(0, size) for x in (jnp.floor(numbers * step), jnp.ceil((numbers + 1) * step))
    )
    return _Side(stop - first, lambda number: [(jnp.minimum(first + number, size - 1), jnp.ones_like(first))])


def _max_roi_pool(
    *inputs: Tensor, pooled_shape: Sequence[int] = (), spatial_scale: float = 1.0, scope: Scope
) -> Tensor:
    """With dY in front, its gradient."""
    *dy, x, rois = inputs
    corners = rois[:, 1:].astype(np.float32) * np.float32(spatial_scale)
    boxes = _Boxes(scope, x, corners, jnp.trunc(rois[:, 0]), dy[0].shape[2:] if dy else pooled_shape)
    boxes.sides = [_whole_side(boxes, axis) for axis in (0, 1)]
    floor = np.finfo(x.dtype).min
    return boxes.gradient(dy[0], floor) if dy else boxes.pooled(floor)


register(MaxRoiPool=_max_roi_pool, RoiAlign=_roi_align)
register(DOMAIN, MaxRoiPoolGrad=_max_roi_pool, RoiAlignGrad=_roi_align)
