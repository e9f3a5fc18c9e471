"""A convolution's sizes and padding, static or known only at run time."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from onnx_poolgrad.errors import UnsupportedError
from onnx_poolgrad.graph.builder import Builder, Size, product
from onnx_poolgrad.graph.nodes import attributes, describe
from onnx_poolgrad.graph.window import Window


@dataclass(frozen=True)
class Convolution:
    """A Conv from the wide tensor to the narrow one; a ConvTranspose runs the same windows backwards.

    `pad_end` is exactly what the last window needs, and so is negative where cells are left over.
    """

    window: Window
    groups: int
    batch: Size
    group_channels: Size
    narrow_channels: Size
    wide: list[Size]
    narrow: list[Size]
    pad_begin: list[Size]

    @classmethod
    def of_conv(cls, b: Builder, node: ir.Node, x: ir.Value, w: ir.Value) -> Convolution:
        window, groups = window_of(node, w), attributes(node).get("group", 1)
        return cls.over(
            b, window, groups, b.size(x, 0), b.size(w, 1), b.size(w, 0), b.sizes(x, window.rank + 2)[2:]
        )

    @classmethod
    def over(
        cls,
        b: Builder,
        window: Window,
        groups: int,
        batch: Size,
        group_channels: Size,
        filters: Size,
        wide: list[Size],
    ) -> Convolution:
        narrow, pad_begin, _ = zip(
            *(window.lay(i, size, b.maximum) for i, size in enumerate(wide)), strict=True
        )
        return cls(window, groups, batch, group_channels, filters, wide, list(narrow), list(pad_begin))

    @staticmethod
    def transposed_sizes(window: Window, narrow: list[Size], given: Mapping[str, Any]) -> list[Size]:
        """What a ConvTranspose with explicit pads gives."""
        extra = given.get("output_padding") or [0] * window.rank
        return [
            size * window.strides[i]
            + (window.extents[i] - window.strides[i] + extra[i] - sum(window.pads[i :: window.rank]))
            for i, size in enumerate(narrow)
        ]

    @classmethod
    def of_conv_transpose(
        cls, b: Builder, node: ir.Node, x: ir.Value, w: ir.Value, dy: ir.Value
    ) -> Convolution:
        window, given = window_of(node, w), attributes(node)
        wide, narrow = (b.sizes(value, window.rank + 2)[2:] for value in (dy, x))
        pad_begin: list[Size] = list(window.pads[: window.rank])
        if window.is_same or given.get("output_shape"):
            extra = given.get("output_padding") or [0] * window.rank
            pad_begin = [
                _leading_half(
                    b, (narrow[i] - 1) * window.strides[i] + window.extents[i] + extra[i] - wide[i], window
                )
                for i in range(window.rank)
            ]
        return cls(
            window, given.get("group", 1), b.size(x, 0), b.size(w, 1), b.size(w, 0), wide, narrow, pad_begin
        )

    @property
    def narrow_shape(self) -> list[Size]:
        return [self.batch, self.narrow_channels, *self.narrow]

    @functools.cached_property
    def cells(self) -> Size:
        """The cells of one narrow plane."""
        return product(self.narrow)

    @functools.cached_property
    def reach(self) -> list[Size]:
        """Cells from the start of the first window to the end of the last."""
        axes = zip(self.narrow, self.window.strides, self.window.extents, strict=True)
        return [count * stride + (extent - stride) for count, stride, extent in axes]

    @functools.cached_property
    def pad_end(self) -> list[Size]:
        window = self.window
        return [self.reach[i] - self.pad_begin[i] - self.wide[i] for i in range(window.rank)]

    @functools.cached_property
    def wide_channels(self) -> Size:
        return self.group_channels * self.groups

    @property
    def is_depthwise(self) -> bool:
        """Whether each group turns one channel into one."""
        return at_most(self.group_channels, 1) and at_most(self.narrow_channels, self.groups)

    @property
    def is_bottleneck(self) -> bool:
        """Whether it has a mirror, whose input has at most half as many channels as its own."""
        is_plain = self.groups == 1 and max(self.window.strides) == 1
        return (
            is_plain
            and isinstance(self.wide_channels, int)
            and at_most(2 * self.narrow_channels, self.wide_channels)
        )

    def mirrored(self) -> Convolution:
        """At stride 1 and in one group, the Conv that gives dX, if its weights are reversed."""
        pads = [extent - 1 - pad for extent, pad in zip(self.window.extents, self.pad_begin, strict=True)]
        return Convolution(
            self.window, 1, self.batch, self.narrow_channels, self.wide_channels, self.narrow, self.wide, pads
        )

    def attributes(self) -> dict[str, Any]:
        """All of a Conv's or ConvTranspose's attributes but the padding."""
        window = self.window
        return {
            "kernel_shape": window.kernel_shape,
            "strides": window.strides,
            "dilations": window.dilations,
            "group": self.groups,
        }


def static(sizes: list[Size]) -> list[int] | None:
    known = [size for size in sizes if isinstance(size, int)]
    return known if len(known) == len(sizes) else None


def at_least(size: Size, bound: int) -> bool:
    return isinstance(size, int) and size >= bound


def at_most(size: Size, bound: int) -> bool:
    return isinstance(size, int) and size <= bound


def window_of(node: ir.Node, w: ir.Value) -> Window:
    given = attributes(node)
    if not given.get("kernel_shape"):
        if w.shape is None or not ir.Shape(w.shape[2:]).is_static():
            raise UnsupportedError("it has no kernel_shape, and its weight's shape is not static")
        given["kernel_shape"] = w.shape[2:]
    if given.get("auto_pad", "NOTSET") != "NOTSET":
        given.pop("pads", None)
    return Window.from_attributes(given, describe(node))


def skips_cells(window: Window) -> bool:
    """Whether its SAME padding may be less than none, where onnxruntime shifts the windows and we do not."""
    pairs = zip(window.strides, window.extents, strict=True)
    return window.is_same and any(stride > extent + 1 for stride, extent in pairs)


def is_input_gradient(window: Window, given: Mapping[str, Any]) -> bool:
    """Whether a ConvTranspose is the input gradient of the Conv that has the same window."""
    extras = zip(given.get("output_padding") or (), window.strides, strict=False)
    return not (window.is_same or given.get("output_shape")) and all(
        extra < stride for extra, stride in extras
    )


def _leading_half(b: Builder, excess: Size, window: Window) -> Size:
    total = b.maximum(excess, 0)
    return total // 2 if window.auto_pad == "SAME_UPPER" else total - total // 2
