"""Pooling and convolution attributes as checked window geometry."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from onnx_poolgrad.errors import GeometryError

WINDOW_ATTRIBUTES = ("kernel_shape", "strides", "pads", "dilations", "auto_pad", "ceil_mode")
AUTO_PADS = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
MAX_SPATIAL_AXES = 3
NO_POSITION = 255
"""The byte that marks a window with no winner, and so also the most taps that Positions can number."""


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


@dataclass(frozen=True)
class Axis:
    """One spatial axis of a window laid over an input of known size, with automatic padding resolved."""

    size: int
    kernel: int
    stride: int
    dilation: int
    pad_begin: int
    pad_end: int
    output: int

    @property
    def extent(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    @property
    def reach(self) -> int:
        """Cells from the start of the first window to the end of the last."""
        return (self.output - 1) * self.stride + self.extent

    def start(self, window: int) -> int:
        """The input cell under a window's first tap; negative in the left padding."""
        return window * self.stride - self.pad_begin

    def taps_within(self, window: int, low: int, high: int) -> range:
        """The taps of a window that land on cells low <= cell < high."""
        start = self.start(window)
        first = max(0, ceil_div(low - start, self.dilation))
        return range(first, max(first, min(self.kernel, ceil_div(high - start, self.dilation))))

    def count(self, window: int, include_pad: bool) -> int:
        """An average's divisor along this axis. The ceil_mode overhang never counts."""
        low, high = (-self.pad_begin, self.size + self.pad_end) if include_pad else (0, self.size)
        return len(self.taps_within(window, low, high))


@dataclass(frozen=True)
class Window:
    """ONNX's window attributes, with defaults filled in."""

    kernel_shape: tuple[int, ...]
    strides: tuple[int, ...]
    pads: tuple[int, ...]
    dilations: tuple[int, ...]
    auto_pad: str = "NOTSET"
    ceil_mode: bool = False

    @classmethod
    def from_attributes(cls, attributes: Mapping[str, Any], op: str = "pooling") -> Window:
        """Checks the window attributes and ignores all others. `op` opens each error message."""
        kernel = _spatial_sizes(attributes, op, "kernel_shape")

        def listed(name: str, length: int, least: int) -> tuple[int, ...]:
            given = attributes.get(name)
            values = () if given is None else integers(op, name, given, least)
            if values and len(values) != length:
                raise GeometryError(f"{op}: {name} is {list(values)}, expected {length} values")
            return values or (least,) * length

        auto_pad = attributes.get("auto_pad") or "NOTSET"
        auto_pad = auto_pad.decode(errors="replace") if isinstance(auto_pad, bytes) else auto_pad
        if auto_pad not in AUTO_PADS:
            raise GeometryError(f"{op}: auto_pad is {auto_pad!r}, expected one of {', '.join(AUTO_PADS)}")
        pads = listed("pads", 2 * len(kernel), 0)
        if auto_pad != "NOTSET" and any(pads):
            raise GeometryError(f"{op}: pads is {list(pads)}, expected none with auto_pad={auto_pad}")
        return cls(
            kernel_shape=kernel,
            strides=listed("strides", len(kernel), 1),
            pads=pads,
            dilations=listed("dilations", len(kernel), 1),
            auto_pad=auto_pad,
            ceil_mode=flag(op, "ceil_mode", attributes.get("ceil_mode")) and auto_pad == "NOTSET",
        )

    @property
    def rank(self) -> int:
        return len(self.kernel_shape)

    @property
    def taps(self) -> int:
        return math.prod(self.kernel_shape)

    @property
    def extents(self) -> tuple[int, ...]:
        return tuple((k - 1) * d + 1 for k, d in zip(self.kernel_shape, self.dilations, strict=True))

    @property
    def is_pointwise(self) -> bool:
        """Whether each window is just the cell in its own place."""
        return self.taps == 1 and max(self.strides) == 1 and not any(self.pads)

    @property
    def is_same(self) -> bool:
        return self.auto_pad.startswith("SAME")

    def attributes(self) -> dict[str, Any]:
        """The attributes to write on a node; defaults are left out, as old opsets lack some."""
        written: dict[str, Any] = {"kernel_shape": list(self.kernel_shape), "strides": list(self.strides)}
        if self.is_same:
            written["auto_pad"] = self.auto_pad
        else:
            written["pads"] = list(self.pads)
        if any(d != 1 for d in self.dilations):
            written["dilations"] = list(self.dilations)
        if self.ceil_mode:
            written["ceil_mode"] = 1
        return written

    def lay(self, index: int, size: Any, maximum: Callable[[Any, Any], Any] = max) -> tuple[Any, Any, Any]:
        """The number of windows over `size` cells of a spatial axis, and the padding before and after them.

        The size may be one that is known only at run time, if `maximum` takes such sizes.
        """
        stride, extent = self.strides[index], self.extents[index]
        begin, end = self.pads[index :: self.rank]
        if self.is_same:
            output = (size + (stride - 1)) // stride
            total = extent - 1 if 1 in (stride, extent) else maximum((output - 1) * stride + extent - size, 0)
            begin = total // 2 if self.auto_pad == "SAME_UPPER" else total - total // 2
            return output, begin, total - begin
        spare = stride - 1 if self.ceil_mode else 0
        output = (size + (begin + end + spare + stride - extent)) // stride
        if self.ceil_mode:
            # A last window that would start beyond the input is dropped.
            room = maximum(size + begin - (output - 1) * stride, 0)
            output = output - maximum(1 - room, 0)
        return output, begin, end

    def axis(self, index: int, size: int, op: str = "pooling") -> Axis:
        """Lays spatial axis `index` over `size` cells."""
        stride, extent = self.strides[index], self.extents[index]
        if size < 1:
            raise GeometryError(f"{op}: spatial axis {index} has size {size}, expected at least 1")
        output, begin, end = self.lay(index, size)
        if output < 1:
            raise GeometryError(
                f"{op}: the window spans {extent} cells on spatial axis {index}, "
                f"expected at most the padded input's {size + begin + end}"
            )
        return Axis(size, self.kernel_shape[index], stride, self.dilations[index], begin, end, output)

    def axes(self, sizes: Sequence[int], op: str = "pooling") -> tuple[Axis, ...]:
        """Lays the window over an input's spatial sizes."""
        if len(sizes) != self.rank:
            raise GeometryError(
                f"{op}: X has {len(sizes)} spatial axes, expected {self.rank} as kernel_shape"
            )
        return tuple(self.axis(index, int(size), op) for index, size in enumerate(sizes))

    def input_sizes(self, index: int, output: int) -> range:
        """All input sizes for which spatial axis `index` has `output` windows."""
        stride = self.strides[index]
        extent, (begin, end) = self.extents[index], self.pads[index :: self.rank]
        centre = output * stride if self.is_same else (output - 1) * stride + extent - begin - end

        def fits(size: int) -> bool:
            try:
                return self.axis(index, size).output == output
            except GeometryError:
                return False

        # The count of windows only steps at these sizes, so no search over the stride is needed.
        edges = {1, centre - stride + 1, centre, centre + 1, centre + stride - 1, centre + stride}
        edges |= {(output - 1) * stride - begin + 1, output * stride - begin}
        fitting = [size for size in edges if fits(size)]
        return range(min(fitting), max(fitting) + 1) if fitting else range(0)


def adaptive_bounds(size: int, output: int) -> list[tuple[int, int]]:
    """The half-open cell range of each of `output` adaptive windows over `size` cells."""
    return [(i * size // output, ceil_div((i + 1) * size, output)) for i in range(output)]


def adaptive_output_size(attributes: Mapping[str, Any], op: str) -> tuple[int, ...]:
    return _spatial_sizes(attributes, op, "output_size")


def _spatial_sizes(attributes: Mapping[str, Any], op: str, name: str) -> tuple[int, ...]:
    if attributes.get(name) is None:
        raise GeometryError(f"{op}: {name} is required")
    sizes = integers(op, name, attributes[name], least=1)
    if not 1 <= len(sizes) <= MAX_SPATIAL_AXES:
        raise GeometryError(f"{op}: {name} is {list(sizes)}, expected 1 to 3 values")
    return sizes


def integers(op: str, name: str, values: Any, least: int) -> tuple[int, ...]:
    """A list attribute whose items are integers of at least `least`."""
    is_list = hasattr(values, "__iter__") and not isinstance(values, str | bytes)
    if not is_list or not all(isinstance(value, Integral) for value in values):
        raise GeometryError(f"{op}: {name} is {values!r}, expected a list of integers")
    result = tuple(int(value) for value in values)
    if any(value < least for value in result):
        raise GeometryError(f"{op}: {name} is {list(result)}, expected values of at least {least}")
    return result


def flag(op: str, name: str, value: Any) -> bool:
    """A 0-or-1 attribute; absent means 0."""
    if value is not None and not (isinstance(value, Integral) and int(value) in (0, 1)):
        raise GeometryError(f"{op}: {name} is {value!r}, expected 0 or 1")
    return bool(value)
