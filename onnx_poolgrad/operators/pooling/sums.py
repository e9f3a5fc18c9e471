"""Sums over windows, and their transposes. No form multiplies by a zero weight, so an inf stays local."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnx_poolgrad.graph.builder import Builder, Size, product
from onnx_poolgrad.graph.window import Window
from onnx_poolgrad.operators.pooling.sweeps import Sweep, Table, WindowSweep

_MOST_SEPARATE_GATHERS = 3
_MOST_WEIGHTS_STORED = 4096
_MOST_TAPS_POOLED_BLIND = 49
_LONGEST_RESIZED = 2**22  # Resize finds its cells in float32


def divided_by_counts(
    b: Builder, values: ir.Value, sweeps: Sequence[Sweep], include_pad: bool = False, scale: int = 1
) -> ir.Value:
    """One value for each window, times `scale`, over the window's number of cells."""
    counts = [(sweep, sweep.counts(include_pad)) for sweep in sweeps]
    common = product([count for _, count in counts if not isinstance(count, ir.Value)])
    # An empty window has nothing to divide, and gets 1.
    factors = [
        sweep.aligned(b.cast_like(b.Max(count, 1), values))
        for sweep, count in counts
        if isinstance(count, ir.Value)
    ]
    if common != scale:
        factors.insert(0, b.Div(b.scalar(common, values), scale) if scale > 1 else b.scalar(common, values))
    return b.Div(values, functools.reduce(b.Mul, factors)) if factors else values


def window_sums(b: Builder, x: ir.Value, sweeps: Sequence[Sweep]) -> ir.Value:
    # Early axes first: their gathers copy whole rows, and shrink what the last axis picks cell by cell.
    for sweep in sweeps:
        if sweep.is_global:
            x = b.reduce("ReduceSum", x, [sweep.axis], keepdims=True)
        else:
            x = _listed_sums(b, x, sweep.cells_of_windows(), sweep.axis, len(sweeps) + 2)
    return x


def spread_by_gathers(b: Builder, shares: ir.Value, sweeps: Sequence[Sweep]) -> ir.Value:
    """Gives each cell the sum of its windows' shares. Serves any geometry and type."""
    if all(sweep.is_global for sweep in sweeps):
        return b.Expand(shares, [sweep.size for sweep in sweeps])
    for sweep in reversed(sweeps):
        shares = _listed_sums(b, shares, sweep.windows_over_cells(), sweep.axis, len(sweeps) + 2)
    return shares


def _listed_sums(b: Builder, x: ir.Value, table: Table, axis: int, rank: int) -> ir.Value:
    with_zero = b.Pad(x, [int(place == rank + axis) for place in range(2 * rank)])
    if isinstance(table.rows, int) and table.rows <= _MOST_SEPARATE_GATHERS:
        terms = [b.Gather(with_zero, b.Gather(table.positions, row), axis=axis) for row in range(table.rows)]
        return functools.reduce(b.Add, terms)
    return b.reduce("ReduceSum", b.Gather(with_zero, table.positions, axis=axis), [axis])


def average_gradient(
    b: Builder,
    dy: ir.Value,
    planes: Sequence[Size],
    sweeps: Sequence[WindowSweep],
    include_pad: bool = False,
    divisor: int = 0,
) -> ir.Value:
    """dX by the fastest form that serves. `planes` are the batch and the channels."""

    def shares(scale: int = 1) -> ir.Value:
        if divisor:
            return b.Div(dy, divisor / scale)
        return divided_by_counts(b, dy, sweeps, include_pad, scale)

    # onnxruntime has no float64 pool, Resize or convolution.
    if dy.dtype == ir.DataType.DOUBLE or all(sweep.is_global for sweep in sweeps):
        return spread_by_gathers(b, shares(), sweeps)
    window, channels, can_convolve = sweeps[0].window, planes[1], len(sweeps) <= b.engine.conv_transpose_axes
    if _is_own_transpose(sweeps):
        pads = [s.kernel - 1 - s.begin for s in sweeps] + [s.kernel - 1 - s.end for s in sweeps]
        given = {"kernel_shape": window.kernel_shape, "pads": pads}
        if not can_convolve or _pool_is_fast(b.opset, channels, window.rank):
            return b.AveragePool(shares(scale=window.taps), count_include_pad=1, **given)
        if isinstance(channels, int) and channels:
            return b.Conv(shares(), _ones(b, channels, window), group=channels, **given)
    if _is_tiling(sweeps):
        return _spread_by_resize(b, shares(), planes, sweeps)
    if can_convolve:
        return _spread_by_convolution(b, shares(), planes, sweeps)
    return spread_by_gathers(b, shares(), sweeps)


def _pool_is_fast(opset: int, channels: Size, rank: int) -> bool:
    """From opset 19 onnxruntime's AveragePool is vectorised only in its blocked layout."""
    return opset < 19 or (rank == 2 and isinstance(channels, int) and channels % 16 == 0)


def _ones(b: Builder, channels: int, window: Window) -> ir.Value:
    """A depthwise convolution's weights."""
    shape = [channels, 1, *window.kernel_shape]
    if math.prod(shape) <= _MOST_WEIGHTS_STORED:
        return b.constant(np.ones(shape, np.float32))
    return b.Expand(b.constant(1.0), shape)


def _is_own_transpose(sweeps: Sequence[WindowSweep]) -> bool:
    def serves(sweep: WindowSweep) -> bool:
        if sweep.stride > 1 or sweep.dilation > 1 or sweep.may_be_empty:
            return False
        assert isinstance(sweep.begin, int) and isinstance(sweep.end, int)
        if max(sweep.begin, sweep.end) >= sweep.kernel:
            return False
        # A pool visits every tap for each cell, which is waste where there are few windows.
        if sweep.static is not None:
            return sweep.static.size <= 2 * sweep.static.output
        return sweep.begin + sweep.end >= sweep.kernel - 1 or sweep.window.taps <= _MOST_TAPS_POOLED_BLIND

    return all(map(serves, sweeps))


def _is_tiling(sweeps: Sequence[WindowSweep]) -> bool:
    """Whether windows lie side by side from the first cell on, and none reaches past the last."""

    def serves(sweep: WindowSweep) -> bool:
        is_short = sweep.static.size <= _LONGEST_RESIZED if sweep.static else len(sweeps) > 1
        is_inside = sweep.begin == 0 and sweep.end == 0 and not sweep.may_overhang
        return is_short and is_inside and sweep.kernel == sweep.extent == sweep.stride

    return all(map(serves, sweeps))


def _spread_by_resize(
    b: Builder, shares: ir.Value, planes: Sequence[Size], sweeps: Sequence[WindowSweep]
) -> ir.Value:
    covered = [sweep.output * sweep.stride for sweep in sweeps]
    if len(sweeps) == 3:
        # Resize is slow on three axes, while Expand copies whole slices.
        depth, *rest = sweeps
        flat = b.reshape(shares, [product(planes), *(sweep.output for sweep in sweeps)])
        slices = b.Unsqueeze(_repeated(b, flat, [sweep.stride for sweep in rest]), [2])
        dx = b.reshape(b.Expand(slices, [depth.stride, 1, 1]), [*planes, *covered])
    else:
        dx = _repeated(b, shares, [sweep.stride for sweep in sweeps])
    left_over = [sweep.size - cells for sweep, cells in zip(sweeps, covered, strict=True)]
    if all(cells == 0 for cells in left_over):
        return dx
    return b.Pad(dx, [*[0] * (len(sweeps) + 4), *left_over])


def _repeated(b: Builder, x: ir.Value, factors: Sequence[int]) -> ir.Value:
    scales = np.array([1, 1, *factors], np.float32)
    if math.prod(factors).bit_count() == 1:
        return b.Resize(x, None, scales, coordinate_transformation_mode="asymmetric", nearest_mode="floor")
    # Rounding from cell centres stays right on engines whose division is not exact.
    return b.Resize(x, None, scales)


def _spread_by_convolution(
    b: Builder, shares: ir.Value, planes: Sequence[Size], sweeps: Sequence[WindowSweep]
) -> ir.Value:
    window, channels = sweeps[0].window, planes[1]
    # `group` is an attribute, so channels known only at run time join the batch.
    groups = channels if isinstance(channels, int) and channels else 1
    if is_folded := groups != channels:
        shares = b.reshape(shares, [product(planes), 1, *(sweep.output for sweep in sweeps)])

    # The cells past the last window are fewer than a stride, so output_padding can always add them.
    begins, ends, extras = [0] * len(sweeps), [0] * len(sweeps), [stride - 1 for stride in window.strides]
    for index, axis in enumerate(sweep.static for sweep in sweeps):
        if axis is not None:
            surplus = axis.reach - axis.pad_begin - axis.size
            begins[index], ends[index], extras[index] = axis.pad_begin, max(surplus, 0), max(-surplus, 0)
    dx = b.ConvTranspose(
        shares,
        _ones(b, groups, window),
        group=groups,
        kernel_shape=window.kernel_shape,
        strides=window.strides,
        dilations=window.dilations,
        pads=begins + ends,
        output_padding=extras,
    )
    if loose := [sweep for sweep in sweeps if sweep.static is None]:
        dx = b.Slice(dx, [s.begin for s in loose], [s.begin + s.size for s in loose], [s.axis for s in loose])
    return b.reshape(dx, [*planes, *(sweep.size for sweep in sweeps)]) if is_folded else dx
