"""A convolution in either direction, with exact sizes."""

from __future__ import annotations

import onnx_ir as ir

from onnx_poolgrad.builder import Builder, Size
from onnx_poolgrad.rewrites.lowering.convolution.geometry import Convolution, static


def convolve(b: Builder, conv: Convolution, wide: ir.Value, *weights: ir.Value | None) -> ir.Value:
    if (pads := static([*conv.pad_begin, *conv.pad_end])) and min(
        end + stride for end, stride in zip(pads[conv.window.rank :], conv.window.strides, strict=True)
    ) > 0:
        return b.Conv(wide, *weights, pads=[max(pad, 0) for pad in pads], **conv.attributes())
    return b.Conv(resize_margins(b, wide, conv.pad_begin, conv.pad_end), *weights, **conv.attributes())


def convolve_transposed(b: Builder, conv: Convolution, narrow: ir.Value, w: ir.Value) -> ir.Value:
    window = conv.window
    pads = static([*conv.pad_begin, *conv.pad_end])
    if pads is None and max(window.strides) == 1 and not window.is_same:
        pads = list(window.pads)
    if pads is None:
        full = b.ConvTranspose(narrow, w, **conv.attributes())
        return resize_margins(b, full, [-pad for pad in conv.pad_begin], [-pad for pad in conv.pad_end])
    left_over = [max(-pad, 0) for pad in pads[window.rank :]]
    return b.ConvTranspose(
        narrow, w, pads=[max(pad, 0) for pad in pads], output_padding=left_over, **conv.attributes()
    )


def resize_margins(b: Builder, x: ir.Value, begin: list[Size], end: list[Size]) -> ir.Value:
    """Pads each spatial axis with zeros, or crops it where the amount is negative."""
    amounts: list[Size] = [0, 0, *begin, 0, 0, *end]
    return x if all(amount == 0 for amount in amounts) else b.Pad(x, amounts)
