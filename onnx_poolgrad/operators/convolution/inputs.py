"""A convolution in either direction, with exact sizes."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnx_poolgrad.graph.builder import Builder, Size
from onnx_poolgrad.operators.convolution.geometry import Convolution, at_least, at_most, static


def convolve(b: Builder, conv: Convolution, wide: ir.Value, *weights: ir.Value | None) -> ir.Value:
    begin, end = static(conv.pad_begin), static(conv.pad_end)
    # Conv skips left-over cells by itself, as long as they make no further window.
    is_skipped = end and all(pad + stride > 0 for pad, stride in zip(end, conv.window.strides, strict=True))
    if begin and end and is_skipped and min(begin) >= 0:
        return b.Conv(wide, *weights, pads=[max(pad, 0) for pad in begin + end], **conv.attributes())
    return b.Conv(pad_to_reach(b, conv, wide), *weights, **conv.attributes())


def convolve_transposed(b: Builder, conv: Convolution, narrow: ir.Value, w: ir.Value) -> ir.Value:
    window = conv.window
    # onnxruntime's ConvTranspose rearranges the whole weight on each run, which outweighs small images.
    if conv.groups == 1 and at_most(conv.cells, 64) and at_least(conv.narrow_channels, 128):
        return _by_one_product(b, conv, narrow, w)
    if conv.groups == 1 and conv.window.is_pointwise:
        return b.Conv(narrow, b.Transpose(w, perm=[1, 0, *range(2, window.rank + 2)]))
    if conv.is_bottleneck and not at_most(conv.cells, 64):
        taps = b.reshape(w, [conv.narrow_channels, conv.wide_channels, window.taps])
        turned = b.Transpose(b.Gather(taps, list(range(window.taps))[::-1], axis=2), perm=[1, 0, 2])
        shape = [conv.wide_channels, conv.narrow_channels, *window.kernel_shape]
        return convolve(b, conv.mirrored(), narrow, b.reshape(turned, shape))
    return _spread(b, conv, narrow, w, conv.groups)


def _by_one_product(b: Builder, conv: Convolution, narrow: ir.Value, w: ir.Value) -> ir.Value:
    """Every cell of the batch times the weight as it lies; then each tap's share is moved to its place."""
    window, width = conv.window, conv.wide_channels * conv.window.taps
    cells = b.Transpose(b.reshape(narrow, [conv.batch, conv.narrow_channels, conv.cells]), perm=[0, 2, 1])
    rows = b.reshape(cells, [conv.batch * conv.cells, conv.narrow_channels])
    products = b.Gemm(rows, b.reshape(w, [conv.narrow_channels, width]))
    shares = b.Transpose(b.reshape(products, [conv.batch, conv.cells, width]), perm=[0, 2, 1])
    if not conv.window.is_pointwise:
        planes = b.reshape(shares, [conv.batch * conv.wide_channels, window.taps, *conv.narrow])
        one_hot = np.eye(window.taps).reshape(window.taps, 1, *window.kernel_shape)
        shares = _spread(b, conv, planes, b.constant_like(one_hot, w), groups=1)
    return b.reshape(shares, [conv.batch, conv.wide_channels, *conv.wide])


def _spread(b: Builder, conv: Convolution, narrow: ir.Value, w: ir.Value, groups: int) -> ir.Value:
    window, given = conv.window, conv.attributes() | {"group": groups}
    pads = static([*conv.pad_begin, *conv.pad_end])
    if pads is None and max(window.strides) == 1 and not window.is_same:
        pads = list(window.pads)
    if pads is None:
        full = b.ConvTranspose(narrow, w, **given)
        return _resize_margins(
            b, conv, full, [-pad for pad in conv.pad_begin], [-pad for pad in conv.pad_end]
        )
    left_over = [max(-pad, 0) for pad in pads[window.rank :]]
    return b.ConvTranspose(narrow, w, pads=[max(pad, 0) for pad in pads], output_padding=left_over, **given)


def pad_to_reach(b: Builder, conv: Convolution, wide: ir.Value) -> ir.Value:
    """Exactly the cells that the windows cover."""
    return _resize_margins(b, conv, wide, conv.pad_begin, conv.pad_end)


def pad_channels_last(b: Builder, conv: Convolution, wide: ir.Value) -> ir.Value:
    """`pad_to_reach`, with the channels moved last beforehand, as Pad is slow on short rows."""
    return _resize_margins(b, conv, b.channels_last(wide), conv.pad_begin, conv.pad_end, is_last=True)


def _resize_margins(
    b: Builder, conv: Convolution, x: ir.Value, begin: list[Size], end: list[Size], is_last: bool = False
) -> ir.Value:
    """Pads each spatial axis with zeros, or crops it where the amount is negative."""
    window = conv.window
    steps = [[0, *begin, 0, 0, *end, 0] if is_last else [0, 0, *begin, 0, 0, *end]]
    # With such pads the crop may take every cell, and then an older onnxruntime leaves the padding unwritten.
    if any(pad >= extent for pad, extent in zip(window.pads, window.extents * 2, strict=True)):
        steps = [[bound(amount, 0) for amount in steps[0]] for bound in (b.maximum, b.minimum)]
    for amounts in steps:
        x = x if all(amount == 0 for amount in amounts) else b.Pad(x, amounts)
    return x
