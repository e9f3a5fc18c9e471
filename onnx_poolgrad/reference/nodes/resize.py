"""Resize and its gradient. Along each axis, an output cell is a weighted sum of a few input cells."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from onnx_poolgrad.errors import GeometryError, UnsupportedError
from onnx_poolgrad.reference.arrays import Array, Shape, along, like, wide
from onnx_poolgrad.reference.checks import check_shape

# A scale such as 1.3 is not exact in float32, so a coordinate this near to halfway counts as halfway.
TIE_WIDTH = 1e-6


class Sampling(NamedTuple):
    """Along `axis`, output cell i is the sum over k of weights[k, i] * input[cells[k, i]]."""

    axis: int
    cells: Array
    weights: Array
    extrapolated: Array


def resize(x: Array, *inputs: Array | None, opset: int, **attributes: Any) -> Array:
    if opset < 11:
        return upsample(x, inputs[0], **attributes)
    roi, scales, sizes = (_given(value) for value in (*inputs, None, None, None)[:3])
    return _resample(x, roi, scales, sizes, attributes)


def upsample(x: Array, scales: Any, mode: str = "nearest") -> Array:
    """Also Resize before opset 11."""
    attributes = {"mode": mode, "coordinate_transformation_mode": "asymmetric", "nearest_mode": "simple"}
    return _resample(x, None, np.asarray(scales), None, attributes)


def resize_grad(
    dy: Array, x: Array, roi: Array | None = None, scales: Array | None = None, **attributes: Any
) -> Array:
    """The transpose of the forward Resize. Without scales, that node was given dY's sizes."""
    sizes = None
    if _given(scales) is None:
        if attributes.get("keep_aspect_ratio_policy", "stretch") != "stretch":
            raise UnsupportedError(
                "ResizeGrad: dY does not tell the scale that keep_aspect_ratio_policy chose"
            )
        sizes = np.array([dy.shape[axis] for axis in _resized_axes(x.ndim, attributes)])
    shape = list(x.shape)
    samplings = list(_samplings(x.shape, _given(roi), _given(scales), sizes, attributes))
    for sampling in samplings:
        shape[sampling.axis] = sampling.cells.shape[1]
    check_shape("ResizeGrad", "dY", dy, tuple(shape))

    gradient = wide(dy)
    for axis, cells, weights, _ in samplings:
        outputs = np.moveaxis(gradient, axis, 0)
        inputs = np.zeros((x.shape[axis], *outputs.shape[1:]))
        for tap, output in zip(*np.nonzero(weights), strict=True):
            inputs[cells[tap, output]] += weights[tap, output] * outputs[output]
        gradient = np.moveaxis(inputs, 0, axis)
    return like(gradient, dy)


def _resample(
    x: Array, roi: Array | None, scales: Array | None, sizes: Array | None, attributes: Mapping[str, Any]
) -> Array:
    y, outside = wide(x), np.zeros((), bool)
    for axis, cells, weights, extrapolated in _samplings(x.shape, roi, scales, sizes, attributes):
        factors = [along(axis, x.ndim, weight) for weight in weights]
        terms = (np.where(f != 0, f * y.take(cell, axis), 0) for cell, f in zip(cells, factors, strict=True))
        y = wide(sum(terms))
        outside = outside | along(axis, x.ndim, extrapolated)
    return like(np.where(outside, attributes.get("extrapolation_value", 0.0), y), x)


def _given(value: Array | None) -> Array | None:
    """Before opset 13 an empty tensor stands for an absent input."""
    return value if value is not None and value.size else None


def _resized_axes(rank: int, attributes: Mapping[str, Any]) -> list[int]:
    return [axis % rank for axis in attributes.get("axes") or range(rank)]


def _samplings(
    shape: Shape, roi: Array | None, scales: Array | None, sizes: Array | None, attributes: Mapping[str, Any]
) -> Iterator[Sampling]:
    axes = _resized_axes(len(shape), attributes)
    lengths = [shape[axis] for axis in axes]
    transformation = attributes.get("coordinate_transformation_mode", "half_pixel")
    crops = transformation == "tf_crop_and_resize" and roi is not None
    spans = wide(roi).reshape(2, -1).T.tolist() if roi is not None and crops else [[0.0, 1.0]] * len(axes)
    targets = _targets(lengths, scales, sizes, attributes.get("keep_aspect_ratio_policy", "stretch"))
    for axis, length, span, (output, scale) in zip(axes, lengths, spans, targets, strict=True):
        if output == length and scale == 1 and span == [0, 1]:
            continue
        # Which cell is nearest can hang on the last bit, and the engines work in float32.
        is_nearest = attributes.get("mode", "nearest") == "nearest"
        outputs = np.arange(output, dtype=np.float32 if is_nearest else np.float64)
        source = wide(_source_coordinates(transformation, outputs, length, scale, span))
        if is_nearest:
            cells = _nearest(source, attributes.get("nearest_mode", "round_prefer_floor"), scale)[None]
            weights = np.ones(cells.shape)
        else:
            cells, weights = _interpolation(source, length, scale, attributes)
        extrapolated = crops & ((source < 0) | (source > length - 1))
        yield Sampling(
            axis, cells.clip(0, length - 1).astype(np.int64), weights * ~extrapolated, extrapolated
        )


def _targets(
    lengths: list[int], scales: Array | None, sizes: Array | None, policy: str
) -> list[tuple[int, float]]:
    """Each axis's output size and scale."""
    if scales is not None:
        pairs = zip(lengths, scales.astype(np.float32), strict=True)
        return [(int(np.float32(length) * scale), float(scale)) for length, scale in pairs]
    if sizes is None:
        raise GeometryError("Resize: neither scales nor sizes is given")
    ratios = [size / length if length else 1.0 for size, length in zip(sizes.tolist(), lengths, strict=True)]
    if policy == "stretch":
        return list(zip(sizes.tolist(), ratios, strict=True))
    scale = {"not_larger": min, "not_smaller": max}[policy](ratios)
    return [(math.floor(scale * length + 0.5), scale) for length in lengths]


def _source_coordinates(mode: str, outputs: Array, length: int, scale: float, span: list[float]) -> Array:
    """Where in the input each output cell lies."""
    steps = len(outputs) - 1
    match mode:
        case "asymmetric":
            return outputs / scale
        case "half_pixel":
            return (outputs + 0.5) / scale - 0.5
        case "pytorch_half_pixel":
            return (outputs + 0.5) / scale - 0.5 if steps else outputs
        case "half_pixel_symmetric":
            return (length - len(outputs) / scale) / 2 + (outputs + 0.5) / scale - 0.5
        case "tf_half_pixel_for_nn":
            return (outputs + 0.5) / scale
        case "align_corners":
            return outputs * (length - 1) / steps if steps else outputs
        case "tf_crop_and_resize" if steps:
            return span[0] * (length - 1) + outputs * (span[1] - span[0]) * (length - 1) / steps
        case "tf_crop_and_resize":
            return outputs + (span[0] + span[1]) / 2 * (length - 1)
    raise GeometryError(f"Resize: unknown coordinate_transformation_mode {mode!r}")


def _nearest(source: Array, rounding: str, scale: float) -> Array:
    rounded: dict[str, Array] = {
        "floor": np.floor(source),
        "ceil": np.ceil(source),
        "round_prefer_floor": np.ceil(source - 0.5 - TIE_WIDTH),
        "round_prefer_ceil": np.floor(source + 0.5 + TIE_WIDTH),
        "simple": np.floor(source) if scale >= 1 else np.ceil(source),
    }
    if rounding not in rounded:
        raise GeometryError(f"Resize: unknown nearest_mode {rounding!r}")
    return rounded[rounding]


def _interpolation(
    source: Array, length: int, scale: float, attributes: Mapping[str, Any]
) -> tuple[Array, Array]:
    """The cells around each source coordinate, and their weights. Antialiasing widens the filter."""
    mode = attributes["mode"]
    if mode not in ("linear", "cubic"):
        raise GeometryError(f"Resize: mode is {mode!r}, expected nearest, linear or cubic")
    width = max(1, 1 / scale) if attributes.get("antialias") else 1
    reach = math.ceil(width * (1 if mode == "linear" else 2))
    cells = np.floor(source) + np.arange(1 - reach, reach + 1)[:, None]
    distance = np.abs(cells - source) / width
    if mode == "linear":
        weights = np.maximum(0, 1 - distance)
    else:
        a = float(attributes.get("cubic_coeff_a", -0.75))
        near, far = np.polyval([a + 2, -(a + 3), 0, 1], distance), a * np.polyval([1, -5, 8, -4], distance)
        weights = np.select([distance <= 1, distance < 2], [near, far])
    if attributes.get("exclude_outside"):
        weights = np.where((cells >= 0) & (cells < length), weights, 0)
    total = weights.sum(axis=0)
    return cells, weights / np.where(total == 0, 1, total)
