"""A convolution's weight gradient: for each tap, the narrow tensor times the wide cells under that tap.

ONNX has no operator for it. Each form below collects those cells in another way. They give the same sums, so
`_choose_form` goes by speed, among those that the engine has. Its thresholds come from timings on
onnxruntime's CPU provider.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

import onnx_ir as ir

from onnx_poolgrad.engines import Engine
from onnx_poolgrad.graph.builder import Builder, Size, product
from onnx_poolgrad.graph.nodes import transposition
from onnx_poolgrad.operators.convolution.geometry import Convolution, at_least, at_most, static
from onnx_poolgrad.operators.convolution.inputs import pad_channels_last, pad_to_reach

Form = Callable[[Builder, Convolution, ir.Value, ir.Value], ir.Value]

_SHORTEST_RUN = 16
"""Gather is slow for each run that it copies, unless the run has about this many elements."""
_SMALL_IMAGE = 2**16
_MOST_CELLS_AT_ONCE = 2**22
_MOST_SEPARATE_TAPS = 27
_TO_THE_END = 2**63 - 1


def weight_gradient(b: Builder, conv: Convolution, wide: ir.Value, narrow: ir.Value) -> ir.Value:
    gradient = _choose_form(conv, b.engine)(b, conv, wide, narrow)
    return b.reshape(gradient, [conv.narrow_channels, conv.group_channels, *conv.window.kernel_shape])


def _choose_form(conv: Convolution, engine: Engine) -> Form:
    if conv.groups == 1 and conv.window.taps == 1:
        return _pointwise
    if conv.is_bottleneck and at_least(conv.wide_channels, _SHORTEST_RUN):
        return _by_narrow_channel_runs
    if conv.groups == 1 and at_least(conv.wide_channels, _SHORTEST_RUN):
        return _by_channel_runs
    if conv.is_depthwise and conv.groups >= _SHORTEST_RUN // 2 and conv.window.taps <= _MOST_SEPARATE_TAPS:
        return _tap_by_tap
    # Nets on small images are trained in large batches, and a small batch of them is cheap in any form.
    if at_most(conv.wide_channels * conv.window.taps * conv.cells, _SMALL_IMAGE) and not at_most(
        conv.batch, 4
    ):
        return _by_batch_runs
    is_static = static([conv.batch, *conv.narrow]) is not None
    has_groups = conv.groups == 1 or conv.window.rank <= engine.grouped_conv_axes
    return _as_convolution if has_groups and (is_static or engine.has_dynamic_filters) else _by_batch_runs


def _as_convolution(b: Builder, conv: Convolution, wide: ir.Value, narrow: ir.Value) -> ir.Value:
    """Batch and channels change places, and the narrow tensor is the kernel."""
    window, spatial = conv.window, range(2, conv.window.rank + 2)
    grouped = b.reshape(
        pad_to_reach(b, conv, wide), [conv.batch, conv.groups, conv.group_channels, product(conv.reach)]
    )
    swapped = b.Transpose(grouped, perm=[2, 1, 0, 3])
    images = b.reshape(swapped, [conv.group_channels, conv.groups * conv.batch, *conv.reach])
    kernels = b.Transpose(narrow, perm=[1, 0, *spatial])
    taps = b.Conv(images, kernels, strides=window.dilations, dilations=window.strides, group=conv.groups)
    return b.Transpose(taps, perm=[1, 0, *spatial])


def _pointwise(b: Builder, conv: Convolution, wide: ir.Value, narrow: ir.Value) -> ir.Value:
    rank, strides, padded = conv.window.rank, list(conv.window.strides), pad_to_reach(b, conv, wide)
    if max(strides) > 1:
        padded = b.Slice(padded, [0] * rank, conv.reach, list(range(2, rank + 2)), strides)
    if at_most(conv.cells, 256):
        rows = _channel_rows(b, conv, narrow, conv.narrow_channels)
        return b.Gemm(rows, _channel_rows(b, conv, padded, conv.wide_channels), transB=1)
    # Large images outweigh their products, so each is multiplied where it lies.
    rows = b.reshape(narrow, [conv.batch, conv.narrow_channels, conv.cells])
    columns = b.reshape(padded, [conv.batch, conv.wide_channels, conv.cells])
    return b.reduce("ReduceSum", b.MatMul(rows, b.Transpose(columns, perm=[0, 2, 1])), [0])


def _by_channel_runs(b: Builder, conv: Convolution, wide: ir.Value, narrow: ir.Value) -> ir.Value:
    """With channels last, Gather copies all of a cell's channels at once."""
    rank, taps = conv.window.rank, _offsets(b, conv, conv.window.kernel_shape, conv.window.dilations)
    return b.Transpose(_sums_by_tap(b, conv, wide, narrow, taps), perm=[0, rank + 1, *range(1, rank + 1)])


def _by_narrow_channel_runs(b: Builder, conv: Convolution, wide: ir.Value, narrow: ir.Value) -> ir.Value:
    """The same from the other side, where that has fewer channels to gather."""
    rank, mirror = conv.window.rank, conv.mirrored()
    taps = _offsets(b, mirror, conv.window.kernel_shape, conv.window.dilations)
    sums = _sums_by_tap(b, mirror, narrow, wide, b.Sub(b.Gather(taps, -1), taps))
    return b.Transpose(sums, perm=[rank + 1, *range(rank + 1)])


def _sums_by_tap(b: Builder, conv: Convolution, wide: ir.Value, narrow: ir.Value, taps: ir.Value) -> ir.Value:
    """The gradient as [narrow channels, *kernel, wide channels]."""
    channels, window = conv.wide_channels, conv.window
    source = b.reshape(pad_channels_last(b, conv, wide), [conv.batch, product(conv.reach), channels])
    is_last = transposition(narrow) is not None
    rows = (
        b.Flatten(b.channels_last(narrow), axis=-1)
        if is_last
        else _channel_rows(b, conv, narrow, conv.narrow_channels)
    )
    starts = b.Unsqueeze(_offsets(b, conv, conv.narrow, window.strides), [1])

    # A large image's cells are gathered for one row of taps at a time, which bounds the memory.
    fits = at_most(channels * window.taps * conv.cells, _MOST_CELLS_AT_ONCE)
    width = window.taps if fits else window.kernel_shape[-1]
    sums = []
    for first in range(0, window.taps, width):
        cells = b.Gather(source, b.Add(starts, b.Slice(taps, [first], [first + width])), axis=1)
        sums.append(
            b.Gemm(rows, b.reshape(cells, [conv.batch * conv.cells, width * channels]), transA=is_last)
        )
    joined = sums[0] if len(sums) == 1 else b.Concat(*sums, axis=1)
    return b.reshape(joined, [conv.narrow_channels, *window.kernel_shape, channels])


def _tap_by_tap(b: Builder, conv: Convolution, wide: ir.Value, narrow: ir.Value) -> ir.Value:
    """No channels mix in a depthwise layer, so each tap is a product, cell by cell, and its sum."""
    window, summed = conv.window, b.accumulator_type(narrow)
    source = pad_channels_last(b, conv, b.cast(wide, summed))
    factors = b.channels_last(b.cast(narrow, summed))
    spatial, columns = list(range(1, window.rank + 1)), []
    for tap in itertools.product(*map(range, window.kernel_shape)):
        starts = [place * dilation for place, dilation in zip(tap, window.dilations, strict=True)]
        ends = [
            start + 1 - extent or _TO_THE_END for start, extent in zip(starts, window.extents, strict=True)
        ]
        cells = b.Slice(source, starts, ends, spatial, list(window.strides))
        # The last axis is summed apart, which keeps the chains of additions short.
        columns.append(b.reduce("ReduceSum", b.Mul(cells, factors), range(window.rank), keepdims=True))
    sums = b.reduce("ReduceSum", b.Concat(*columns, axis=0), spatial)
    return b.cast_like(b.Transpose(sums, perm=[1, 0]), narrow)


def _by_batch_runs(b: Builder, conv: Convolution, wide: ir.Value, narrow: ir.Value) -> ir.Value:
    """With the batch last, Gather copies one cell of every image at once."""

    def batch_last(x: ir.Value, length: Size) -> ir.Value:
        return b.Transpose(b.reshape(x, [conv.batch, length]), perm=[1, 0])

    window, area, points = conv.window, product(conv.reach), conv.cells * conv.batch
    source = b.reshape(
        batch_last(pad_to_reach(b, conv, wide), conv.wide_channels * area),
        [conv.wide_channels, area, conv.batch],
    )
    taps = b.Unsqueeze(_offsets(b, conv, window.kernel_shape, window.dilations), [1])
    cells = b.Gather(source, b.Add(taps, _offsets(b, conv, conv.narrow, window.strides)), axis=1)
    columns = b.reshape(cells, [conv.groups, conv.group_channels * window.taps, points])
    rows = batch_last(narrow, conv.narrow_channels * conv.cells)
    rows = b.reshape(rows, [conv.groups, conv.narrow_channels // conv.groups, points])
    return b.MatMul(rows, b.Transpose(columns, perm=[0, 2, 1]))


def _offsets(b: Builder, conv: Convolution, counts: Sequence[Size], steps: Sequence[int]) -> ir.Value:
    """Where the points of a grid lie in the flattened padded image."""
    offsets = b.constant([0])
    for axis, (count, step) in enumerate(zip(counts, steps, strict=True)):
        along = b.Mul(b.Range(0, count, 1), step * product(conv.reach[axis + 1 :]))
        offsets = b.Reshape(b.Add(b.Unsqueeze(offsets, [1]), along), [-1])
    return offsets


def _channel_rows(b: Builder, conv: Convolution, x: ir.Value, channels: Size) -> ir.Value:
    """One row for each channel, from a tensor with the narrow one's batch and cells."""
    swapped = b.Transpose(b.reshape(x, [conv.batch, channels, conv.cells]), perm=[1, 0, 2])
    return b.reshape(swapped, [channels, conv.batch * conv.cells])
