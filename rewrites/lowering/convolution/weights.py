"""A convolution's weight gradient."""

from __future__ import annotations

import onnx_ir as ir

from onnx_poolgrad.builder import Builder
from onnx_poolgrad.rewrites.lowering.convolution.geometry import Convolution
from onnx_poolgrad.rewrites.lowering.convolution.inputs import resize_margins


def weight_gradient(b: Builder, conv: Convolution, wide: ir.Value, narrow: ir.Value) -> ir.Value:
    window, spatial = conv.window, list(range(2, conv.window.rank + 2))
    padded = resize_margins(b, wide, conv.pad_begin, conv.pad_end)
    sizes, each = b.sizes(padded, window.rank + 2)[2:], conv.wide_channels // conv.groups
    grouped = b.reshape(padded, [conv.batch, conv.groups, each, *sizes])
    swapped = b.Transpose(grouped, perm=[2, 1, 0, *(axis + 1 for axis in spatial)])
    images = b.reshape(swapped, [each, conv.groups * conv.batch, *sizes])
    kernels = b.Transpose(narrow, perm=[1, 0, *spatial])
    taps = b.Conv(images, kernels, strides=window.dilations, dilations=window.strides, group=conv.groups)
    return b.Transpose(taps, perm=[1, 0, *spatial])
