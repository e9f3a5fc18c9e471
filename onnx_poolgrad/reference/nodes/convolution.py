"""Convolutions and their gradients, each a sum of one matrix product for each tap."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from onnx_poolgrad.errors import GeometryError
from onnx_poolgrad.graph.window import Axis, Window
from onnx_poolgrad.reference.arrays import Array, along, like, wide
from onnx_poolgrad.reference.checks import check_shape
from onnx_poolgrad.reference.taps import output_shape, taps


def conv(x: Array, w: Array, b: Array | None = None, group: int = 1, **attributes: Any) -> Array:
    _check_channels("Conv", x, w, w.shape[1] * group, group)
    return like(_with_bias(_correlate(x, w, _conv_axes(x, w, attributes), group), b), x)


def conv_transpose(x: Array, w: Array, b: Array | None = None, group: int = 1, **attributes: Any) -> Array:
    _check_channels("ConvTranspose", x, w, w.shape[0], group)
    return like(_with_bias(_spread(x, w, _transpose_axes(x, w, attributes), group), b), x)


def conv_grad(dy: Array, x: Array, w: Array, group: int = 1, **attributes: Any) -> tuple[Array, ...]:
    """dX, dW and dB."""
    _check_channels("ConvGrad", x, w, w.shape[1] * group, group)
    axes = _conv_axes(x, w, attributes)
    check_shape("ConvGrad", "dY", dy, (len(x), len(w), *(axis.output for axis in axes)))
    dx, dw = _spread(dy, w, axes, group), _weight_gradient(x, dy, w, axes, group)
    return like(dx, x), dw, _bias_gradient(dy)


def conv_transpose_grad(
    dy: Array, x: Array, w: Array, group: int = 1, **attributes: Any
) -> tuple[Array, ...]:
    """dX, dW and dB: Conv's rules, with input and output swapped."""
    _check_channels("ConvTransposeGrad", x, w, w.shape[0], group)
    axes = _transpose_axes(x, w, attributes)
    check_shape("ConvTransposeGrad", "dY", dy, (len(x), w.shape[1] * group, *(axis.size for axis in axes)))
    dx, dw = _correlate(dy, w, axes, group), _weight_gradient(dy, x, w, axes, group)
    return like(dx, x), dw, _bias_gradient(dy)


def _correlate(x: Array, w: Array, axes: Sequence[Axis], group: int) -> Array:
    y, filters = np.zeros(output_shape((len(x), len(w)), axes)), _filters(w, group)
    for tap in taps(axes):
        windows = y[tap.windows]
        windows += (filters[tap.number] @ _by_group(x[tap.cells], group)).reshape(windows.shape)
    return y


def _spread(y: Array, w: Array, axes: Sequence[Axis], group: int) -> Array:
    """The transpose of `_correlate` in x."""
    x, filters = np.zeros((len(y), w.shape[1] * group, *(axis.size for axis in axes))), _filters(w, group)
    for tap in taps(axes):
        cells = x[tap.cells]
        cells += (filters[tap.number].swapaxes(1, 2) @ _by_group(y[tap.windows], group)).reshape(cells.shape)
    return x


def _weight_gradient(x: Array, y: Array, w: Array, axes: Sequence[Axis], group: int) -> Array:
    """The transpose of `_correlate` in w."""
    dw = np.zeros_like(_filters(w, group))
    for tap in taps(axes):
        windows, cells = _by_group(y[tap.windows], group), _by_group(x[tap.cells], group)
        dw[tap.number] = sum(map(np.matmul, windows, cells.swapaxes(2, 3)))
    return like(np.moveaxis(dw, 0, -1).reshape(w.shape), w)


def _filters(w: Array, group: int) -> Array:
    """[tap, group, a group's outputs, a group's inputs]."""
    grouped = wide(w).reshape(group, len(w) // group, w.shape[1], math.prod(w.shape[2:]))
    return np.ascontiguousarray(np.moveaxis(grouped, -1, 0))


def _by_group(x: Array, group: int) -> Array:
    return wide(x).reshape(len(x), group, x.shape[1] // group, math.prod(x.shape[2:]))


def _with_bias(y: Array, b: Array | None) -> Array:
    return y if b is None else y + along(1, y.ndim, wide(b))


def _bias_gradient(dy: Array) -> Array:
    return like(wide(dy).sum(axis=(0, *range(2, dy.ndim))), dy)


def _windows(w: Array, attributes: Mapping[str, Any], op: str) -> list[Window]:
    """One 1-D window for each spatial axis, since a convolution may have more axes than a pool."""
    rank = w.ndim - 2
    if tuple(attributes.get("kernel_shape") or w.shape[2:]) != w.shape[2:]:
        raise GeometryError(f"{op}: kernel_shape is {attributes['kernel_shape']}, expected {w.shape[2:]}")
    auto_pad = attributes.get("auto_pad")
    per_axis = {name: attributes.get(name) or [] for name in ("strides", "dilations", "pads")}
    return [
        Window.from_attributes(
            {"kernel_shape": [kernel], "auto_pad": auto_pad}
            | {name: values[index::rank] for name, values in per_axis.items()},
            op,
        )
        for index, kernel in enumerate(w.shape[2:])
    ]


def _conv_axes(x: Array, w: Array, attributes: Mapping[str, Any]) -> list[Axis]:
    windows = _windows(w, attributes, "Conv")
    return [window.axis(0, size, "Conv") for window, size in zip(windows, x.shape[2:], strict=True)]


def _transpose_axes(x: Array, w: Array, attributes: Mapping[str, Any]) -> list[Axis]:
    """The axes of the Conv that this ConvTranspose is the transpose of."""
    rank, axes = w.ndim - 2, []
    extra = attributes.get("output_padding") or [0] * rank
    wanted = (attributes.get("output_shape") or [])[-rank:]
    for index, window in enumerate(_windows(w, attributes, "ConvTranspose")):
        count, (stride,), (begin, end) = x.shape[2 + index], window.strides, window.pads
        unpadded = (count - 1) * stride + window.extents[0] + extra[index]
        size = unpadded - begin - end
        if wanted or window.is_same:
            size = wanted[index] if wanted else count * stride
            total = max(0, unpadded - size)
            begin = total // 2 if window.auto_pad == "SAME_UPPER" else total - total // 2
            end = total - begin
        if size < 1:
            raise GeometryError(f"ConvTranspose: spatial axis {index} gets size {size}, expected at least 1")
        axes.append(Axis(size, window.taps, stride, window.dilations[0], begin, end, count))
    return axes


def _check_channels(op: str, x: Array, w: Array, channels: int, group: int) -> None:
    if x.ndim != w.ndim or x.ndim < 3 or group < 1 or x.shape[1] != channels or len(w) % group:
        raise GeometryError(
            f"{op}: W of shape {list(w.shape)} in {group} groups does not fit {list(x.shape)}"
        )
