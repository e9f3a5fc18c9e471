"""The windows along one axis, as small integer tensors. Static sizes make constants of them."""

from __future__ import annotations

import abc
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import onnx_ir as ir

from onnx_poolgrad.errors import GeometryError
from onnx_poolgrad.graph.builder import Builder, Size
from onnx_poolgrad.graph.window import Axis, Window, adaptive_bounds, ceil_div

_SMALL_SIZES_TRIED = 64


class Table(NamedTuple):
    """A list of positions for each item along an axis, as a matrix with one column for each item.

    Short lists are filled up with `filler`, the first position past the end.
    """

    positions: ir.Value
    rows: Size
    filler: Size


class Sweep(abc.ABC):
    """`output` windows over the `size` cells of spatial axis `index` of a channels-first tensor."""

    dilation = 1

    def __init__(self, b: Builder, index: int, rank: int, size: Size, output: Size) -> None:
        self.b, self.size, self.output = b, size, output
        self.axis = 2 + index
        self._later_axes = rank - 1 - index

    @property
    @abc.abstractmethod
    def first_cells(self) -> ir.Value:
        """Each window's first cell inside the input."""

    @property
    @abc.abstractmethod
    def widest(self) -> Size:
        """No window has more cells inside the input than this."""

    @abc.abstractmethod
    def counts(self, include_pad: bool = False) -> Size | ir.Value:
        """Each window's number of cells: one size if all have the same, else a vector."""

    @abc.abstractmethod
    def windows_over_cells(self) -> Table:
        """For each cell, the windows that hold it."""

    @property
    def is_global(self) -> bool:
        """Whether there is one window, and it holds every cell."""
        return self.output == 1 and self.counts() == self.size

    def cells_of_windows(self) -> Table:
        """For each window, its cells inside the input, in order."""
        b, taps = self.b, column(self.b, self.widest)
        cells = b.Add(self.first_cells, times(b, taps, self.dilation))
        counts = self.counts()
        if isinstance(counts, ir.Value):
            cells = b.Where(b.Less(taps, counts), cells, self.size)
        return Table(cells, self.widest, self.size)

    def aligned(self, values: ir.Value, rank: int = 1) -> ir.Value:
        """A vector or table with axes of size 1 after it, so that it broadcasts along this axis."""
        if not self._later_axes:
            return values
        return self.b.Unsqueeze(values, list(range(rank, rank + self._later_axes)))


class WindowSweep(Sweep):
    """The rules of `Window.axis`, for a size that may be known only at run time."""

    def __init__(self, b: Builder, window: Window, index: int, size: Size) -> None:
        self.window, self.index = window, index
        self.kernel, self.stride = window.kernel_shape[index], window.strides[index]
        self.dilation, self.extent = window.dilations[index], window.extents[index]
        self.static: Axis | None = window.axis(index, size) if isinstance(size, int) else None
        output, self.begin, self.end = window.lay(index, size, b.maximum)
        super().__init__(b, index, window.rank, size, output)

    @property
    def may_overhang(self) -> bool:
        """Whether ceil_mode's last window may reach past the padding."""
        if (axis := self.static) is not None:
            return axis.reach > axis.pad_begin + axis.size + axis.pad_end
        return self.window.ceil_mode and self.stride > 1

    @property
    def may_be_empty(self) -> bool:
        """Whether some window may lie wholly in padding."""
        if self.static is not None:
            return _has_empty_window(self.static)
        if max(self.window.pads[self.index :: self.window.rank]) >= self.extent:
            return True
        # Otherwise a window misses the input only where all of it fits between two taps.
        for size in range(1, min(self.dilation, _SMALL_SIZES_TRIED)):
            try:
                if _has_empty_window(self.window.axis(self.index, size)):
                    return True
            except GeometryError:
                continue
        return self.dilation > _SMALL_SIZES_TRIED

    @functools.cached_property
    def starts(self) -> ir.Value:
        """The cell under each window's first tap; negative in the padding."""
        return plus(self.b, times(self.b, self.b.arange(self.output), self.stride), -self.begin)

    @functools.cached_property
    def first_cells(self) -> ir.Value:
        if self.begin == 0:
            return self.starts
        return self.b.Add(self.starts, times(self.b, self._taps_before(0), self.dilation))

    @property
    def widest(self) -> Size:
        if self.static is None or isinstance(counts := self.counts(), ir.Value):
            return self.kernel
        return counts

    def counts(self, include_pad: bool = False) -> Size | ir.Value:
        if (axis := self.static) is not None:
            distinct = {axis.count(window, include_pad) for window in range(axis.output)}
            if len(distinct) == 1 and 0 not in distinct:
                return distinct.pop()
        elif not self.may_overhang and (include_pad or (self.begin == 0 and self.end == 0)):
            return self.kernel
        if include_pad:
            return self._taps_before(self.size + self.end)
        return self.b.Sub(self._taps_before(self.size), self._taps_before(0))

    def _taps_before(self, cell: Size) -> ir.Value:
        """For each window, how many of its taps lie before this cell."""
        b = self.b
        taps = over(b, b.Sub(cell + (self.dilation - 1), self.starts), self.dilation)
        return b.Min(b.Max(taps, 0), self.kernel)

    def windows_over_cells(self) -> Table:
        b = self.b
        padded_cells = plus(b, b.arange(self.size), self.begin)
        if self.dilation == 1:
            rows = ceil_div(self.kernel, self.stride)
            windows = b.Sub(over(b, padded_cells, self.stride), column(b, rows))
            holds = b.Less(b.Sub(padded_cells, times(b, windows, self.stride)), self.kernel)
        else:
            rows = self.kernel
            starts = b.Sub(padded_cells, times(b, column(b, rows), self.dilation))
            windows = over(b, starts, self.stride)
            holds = b.Equal(times(b, windows, self.stride), starts)
        windows = b.Where(holds, b.Min(windows, self.output), self.output)
        return Table(b.Where(b.Less(windows, 0), self.output, windows), rows, self.output)


class AdaptiveSweep(Sweep):
    def __init__(self, b: Builder, index: int, rank: int, size: Size, output: Size) -> None:
        super().__init__(b, index, rank, size, output)
        self._place = index, rank
        self._widths: set[int] = set()
        if isinstance(size, int) and isinstance(output, int):
            self._widths = {stop - start for start, stop in adaptive_bounds(size, output)}

    @functools.cached_property
    def first_cells(self) -> ir.Value:
        return over(self.b, times(self.b, self.b.arange(self.output), self.size), self.output)

    @functools.cached_property
    def widest(self) -> Size:
        return max(self._widths) if self._widths else (self.size + 2 * self.output - 2) // self.output

    def counts(self, include_pad: bool = False) -> Size | ir.Value:
        if len(self._widths) == 1:
            return self.widest
        if self.output == 1:
            return self.size
        b = self.b
        rounded_up = plus(b, times(b, b.arange(self.output), self.size), self.size + self.output - 1)
        return b.Sub(over(b, rounded_up, self.output), self.first_cells)

    def windows_over_cells(self) -> Table:
        # Window i holds cell c exactly when, with sizes swapped, window c holds cell i.
        return AdaptiveSweep(self.b, *self._place, self.output, self.size).cells_of_windows()


def window_sweeps(b: Builder, window: Window, sizes: Sequence[Size]) -> list[WindowSweep]:
    return [WindowSweep(b, window, index, size) for index, size in enumerate(sizes)]


def adaptive_sweeps(b: Builder, sizes: Sequence[Size], outputs: Sequence[Size]) -> list[Sweep]:
    if any(size == 0 for size in (*sizes, *outputs)):
        raise GeometryError("a spatial axis has size 0, expected at least 1")
    pairs = enumerate(zip(sizes, outputs, strict=True))
    return [AdaptiveSweep(b, index, len(sizes), size, output) for index, (size, output) in pairs]


def column(b: Builder, rows: Size) -> ir.Value:
    return b.Unsqueeze(b.arange(rows), [1])


def plus(b: Builder, values: ir.Value, amount: Any) -> ir.Value:
    return values if amount == 0 else b.Add(values, amount)


def times(b: Builder, values: ir.Value, factor: Size) -> ir.Value:
    return values if factor == 1 else b.Mul(values, factor)


def over(b: Builder, values: ir.Value, divisor: Size) -> ir.Value:
    """Integer division, rounding towards zero."""
    return values if divisor == 1 else b.Div(values, divisor)


def _has_empty_window(axis: Axis) -> bool:
    windows = range(axis.output) if axis.size < axis.dilation else (0, axis.output - 1)
    return any(axis.count(window, False) == 0 for window in windows)
