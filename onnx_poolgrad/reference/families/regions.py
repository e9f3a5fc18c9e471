"""The gradients of RoiAlign and MaxRoiPool, box by box and bin by bin."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from onnx_poolgrad.errors import GeometryError
from onnx_poolgrad.operators.registry import check_attributes
from onnx_poolgrad.reference.arrays import Array

_LARGEST_COORDINATE = 2**20


def roi_align_grad(dy: Array, x: Array, rois: Array, batch_indices: Array, **attributes: Any) -> Array:
    check_attributes("RoiAlignGrad", attributes)
    real: Any = np.float64 if x.dtype == np.float64 else np.float32
    corners = rois.astype(real) * real(attributes.get("spatial_scale", 1))
    _check_boxes("RoiAlignGrad", dy, x, corners, batch_indices)
    is_centred = attributes.get("coordinate_transformation_mode", "half_pixel") == "half_pixel"
    dx, channels = np.zeros(x.shape), np.arange(x.shape[1])
    for box, image in enumerate(batch_indices):
        left, top, right, bottom = corners[box] - real(0.5 * is_centred)
        sides = [side if is_centred else max(side, real(1)) for side in (bottom - top, right - left)]
        axes = zip((top, left), sides, dy.shape[2:], x.shape[2:], strict=True)
        rows, columns = (list(_samples(*axis, attributes.get("sampling_ratio", 0))) for axis in axes)
        for (i, down), (j, across) in itertools.product(enumerate(rows), enumerate(columns)):
            samples = list(itertools.product(down, across))
            taps = [(p, q, v * w) for one, other in samples for p, v in one for q, w in other]
            if attributes.get("mode") != "max":
                for p, q, weight in (tap for tap in taps if tap[2]):
                    dx[image, :, p, q] += dy[box, :, i, j].astype(float) * weight / len(samples)
            elif taps:
                # The maximum is over the weighted corners, not over the interpolated samples.
                ps, qs, weights = map(np.array, zip(*taps, strict=True))
                best = (x[image][:, ps, qs].astype(real) * weights.astype(real)).argmax(1)
                shares = np.where(weights[best] == 0, 0, dy[box, :, i, j].astype(float) * weights[best])
                dx[image, channels, ps[best], qs[best]] += shares
    return dx.astype(x.dtype)


def _samples(
    start: Any, side: Any, bins: int, size: int, ratio: int
) -> Iterator[list[list[tuple[int, Any]]]]:
    """For each bin, for each sample, its two cells and their weights."""
    real = type(start)
    step = side / real(bins)
    count = ratio or math.ceil(step)
    for number in range(bins):
        samples = []
        for sample in range(count):
            place = start + real(number) * step + real(sample + 0.5) * step / real(count)
            is_inside, place = real(-1 <= place <= size), min(max(place, real(0)), real(size - 1))
            low = int(place)
            fraction = place - real(low)
            samples.append(
                [(low, (1 - fraction) * is_inside), (min(low + 1, size - 1), fraction * is_inside)]
            )
        yield samples


def max_roi_pool_grad(dy: Array, x: Array, rois: Array, **attributes: Any) -> Array:
    check_attributes("MaxRoiPoolGrad", attributes)
    if rois.ndim != 2 or rois.shape[1] != 5:
        raise GeometryError(f"MaxRoiPoolGrad: rois has shape {list(rois.shape)}, expected [boxes, 5]")
    corners = rois[:, 1:].astype(np.float32) * np.float32(attributes.get("spatial_scale", 1))
    images = np.trunc(rois[:, 0].astype(float))
    _check_boxes("MaxRoiPoolGrad", dy, x, corners, images)
    dx, channels = np.zeros(x.shape), np.arange(x.shape[1])
    for box, image in enumerate(images.astype(int)):
        left, top, right, bottom = (int(math.copysign(abs(float(side)) + 0.5, side)) for side in corners[box])
        rows, columns = (
            _bins(top, bottom, dy.shape[2], x.shape[2]),
            _bins(left, right, dy.shape[3], x.shape[3]),
        )
        for (i, down), (j, across) in itertools.product(enumerate(rows), enumerate(columns)):
            if down and across:
                cells = x[image, :, down.start : down.stop, across.start : across.stop].astype(float)
                best = cells.reshape(len(channels), len(down) * len(across)).argmax(1)
                ps, qs = down.start + best // len(across), across.start + best % len(across)
                dx[image, channels, ps, qs] += np.where(cells.max((1, 2)) > -np.inf, dy[box, :, i, j], 0)
    return dx.astype(x.dtype)


def _bins(first: int, last: int, bins: int, size: int) -> list[range]:
    step = np.float32(max(last - first + 1, 1)) / np.float32(bins)
    edges = ((math.floor(np.float32(i) * step), math.ceil(np.float32(i + 1) * step)) for i in range(bins))
    return [range(max(first + low, 0), min(first + high, size)) for low, high in edges]


def _check_boxes(op: str, dy: Array, x: Array, corners: Array, images: Array) -> None:
    expected = (len(corners), x.shape[1]) if x.ndim == dy.ndim == 4 else None
    if dy.shape[:2] != expected or corners.shape[1:] != (4,) or images.shape != corners.shape[:1]:
        raise GeometryError(f"{op}: dY {list(dy.shape)} does not fit X {list(x.shape)} and the boxes")
    for box, (sides, image) in enumerate(zip(corners, images, strict=True)):
        if not (np.abs(sides) <= _LARGEST_COORDINATE).all():
            raise GeometryError(f"{op}: rois holds {sides.tolist()} in box {box}, expected at most 2^20")
        if not 0 <= image < len(x):
            raise GeometryError(f"{op}: batch index {image} for box {box}, expected 0 to {len(x) - 1}")


FUNCTIONS = {"RoiAlignGrad": roi_align_grad, "MaxRoiPoolGrad": max_roi_pool_grad}
