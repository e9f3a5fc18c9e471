"""ResamplingGrad, the gradient of Resize, and BandedProduct, a MatMul that skips the zeros of its weights.

Resize is linear and works on each axis alone. So its weights along an axis are found by resizing a probe with
the same attributes, and no rounding rule is written a second time.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, cast

import onnx_ir as ir

from onnx_poolgrad.errors import ModelError, UnsupportedError
from onnx_poolgrad.graph.builder import Builder, Operand, Size, product
from onnx_poolgrad.graph.domains import DOMAIN
from onnx_poolgrad.graph.facts import Dim, Fact, dims_of
from onnx_poolgrad.graph.known_values import constant_list
from onnx_poolgrad.graph.nodes import attributes, is_absent, optional_input, rank_of, required_inputs
from onnx_poolgrad.graph.shape_rules import shaped_by
from onnx_poolgrad.operators.indexing import listed_sizes, scatter_add
from onnx_poolgrad.operators.registry import Operator, never

_LONGEST_MATRIX_AXIS = 1024
_ATTRIBUTES = (
    *("axes", "mode", "coordinate_transformation_mode", "nearest_mode"),
    *("cubic_coeff_a", "exclude_outside", "antialias"),
)
_REPEATING_MODES = {
    ("asymmetric", "floor"),
    ("half_pixel", "round_prefer_ceil"),
    ("half_pixel", "round_prefer_floor"),
    ("pytorch_half_pixel", "round_prefer_floor"),
}


@dataclass(frozen=True)
class _Stretch:
    """One axis of a Resize. `scale` is a vector of one float, or None if the node was given sizes."""

    size: Size
    resized: Size
    scale: ir.Value | None
    settings: dict[str, Any]
    anything_changes: Size
    region: ir.Value | None = None
    """The start and the end, for tf_crop_and_resize."""

    @property
    def mode(self) -> str:
        return str(self.settings.get("mode", "nearest"))

    def apply(self, b: Builder, rows: ir.Value, count: Size) -> ir.Value:
        """Resizes each row of a float32 [count, size] matrix."""
        rows = b.reshape(rows, [count, 1, 1, self.size])
        if self.region is not None:
            roi = b.Gather(b.Concat([0, 1], self.region, axis=0), [0, 0, 0, 2, 1, 1, 1, 3])
            sizes = [count, 1, 1 + self.anything_changes, self.resized]
            resized = b.Slice(b.Resize(rows, roi, None, sizes, **self.settings), [0], [1], [2])
        elif self.scale is None:
            resized = b.Resize(rows, None, None, [count, 1, 1, self.resized], **self.settings)
        else:
            # onnxruntime merely copies when no size changes, whatever the scales. The probe must do the same.
            spare = b.cast(b.vector([1, 1, 1 + self.anything_changes]), ir.DataType.FLOAT)
            resized = b.Resize(rows, None, b.Concat(spare, self.scale, axis=0), **self.settings)
            resized = b.Slice(resized, [0], [1], [2])
        return b.reshape(resized, [count, self.resized])

    def weights(self, b: Builder) -> ir.Value:
        """What each cell gives to each resized one, as a [size, resized] matrix."""
        cells = b.arange(self.size)
        return self.apply(b, b.cast(b.Equal(b.Unsqueeze(cells, [1]), cells), ir.DataType.FLOAT), self.size)

    def repeats(self) -> int | None:
        """The whole factor by which each cell is just repeated, if that is what happens."""
        rounding = (
            self.settings.get("coordinate_transformation_mode", "half_pixel"),
            self.settings.get("nearest_mode", "round_prefer_floor"),
        )
        factor = (constant_list(self.scale) or [0])[0]
        if self.scale is None and isinstance(self.size, int) and isinstance(self.resized, int):
            factor = self.resized / max(self.size, 1)
        is_whole = factor >= 1 and factor == int(factor)
        return int(factor) if self.mode == "nearest" and rounding in _REPEATING_MODES and is_whole else None


def resize_gradient(
    b: Builder, node: ir.Node, dy: ir.Value, x: ir.Value, roi: Operand = None, scales: Operand = None
) -> ir.Value:
    """Adds a ResamplingGrad over the axes that change. The node has the Resize's attributes."""
    given, rank = attributes(node), rank_of(x)
    scales = None if scales is None or is_absent(scales) else scales
    if given.get("keep_aspect_ratio_policy", "stretch") != "stretch" and scales is None:
        raise UnsupportedError("keep_aspect_ratio_policy must be stretch")
    if given.get("coordinate_transformation_mode") != "tf_crop_and_resize":
        roi = None
    elif roi is None:
        raise ModelError("tf_crop_and_resize needs the input roi")
    axes = [axis % rank for axis in given.get("axes", range(rank))]

    def is_kept(place: int) -> bool:
        if roi is not None and constant_list(b.Gather(roi, [place, len(axes) + place])) != [0, 1]:
            return False
        return constant_list(b.Gather(scales, [place])) == [1] if scales else _keeps_size(axes[place], x, dy)

    if not (places := [place for place in range(len(axes)) if not is_kept(place)]):
        return b.reshape(dy, b.shape(x))
    ends, absent = [len(axes) + place for place in places], b.constant([], ir.DataType.FLOAT)
    inputs = b.Gather(roi, places + ends) if roi else absent, b.Gather(scales, places) if scales else absent
    settings = {name: given.get(name) for name in _ATTRIBUTES} | {"axes": [axes[place] for place in places]}
    return b.op("ResamplingGrad", dy, b.shape(x), *inputs, domain=DOMAIN, **settings)


def _keeps_size(axis: int, x: ir.Value, dy: ir.Value) -> bool:
    def has_same_size(y: ir.Value) -> bool:
        return x.shape is not None and y.shape is not None and y.shape[axis] == x.shape[axis]

    forward = [reader.outputs[0] for reader in x.consumers() if reader.op_type == "Resize"]
    return has_same_size(dy) or (bool(forward) and all(map(has_same_size, forward)))


def nearest_by_repeating(b: Builder, node: ir.Node) -> ir.Value | None:
    """A Resize that only repeats cells as an Expand, which onnxruntime runs on all threads."""
    (x,), given, scales = required_inputs(node, 1), attributes(node), optional_input(node, 2)
    if not _is_plain(given):
        return None
    factors = []
    for axis, (old, new) in enumerate(zip(dims_of(x), dims_of(node.outputs[0]), strict=True)):
        scale = None if scales is None or is_absent(scales) else b.Gather(scales, [axis])
        sizes = (
            (1, 1) if old == new else (old, new) if isinstance(old, int) and isinstance(new, int) else (1, 0)
        )
        if not (factor := _Stretch(*sizes, scale, given, 1).repeats()):
            return None
        factors.append(factor)
    if factors[-1] > 1:  # Expand is slow on single items.
        return None
    spaced = b.Unsqueeze(x, list(range(1, 2 * len(factors), 2)))
    repeated = b.Expand(spaced, [count for factor in factors for count in (1, factor)])
    return b.reshape(repeated, [size * factor for size, factor in zip(b.sizes(x), factors, strict=True)])


def interpolated(b: Builder, node: ir.Node, x: ir.Value) -> ir.Value | None:
    """A float32 Resize of known spatial sizes as products, given its input with the channels last."""
    given, scales = attributes(node), optional_input(node, 2)
    old, new = dims_of(node.inputs[0]), dims_of(node.outputs[0])
    factors = None if scales is None or is_absent(scales) else constant_list(scales) or []
    pairs = [pair for pair in zip(old[2:], new[2:], strict=False) if all(_is_short(size) for size in pair)]
    if (
        given.get("mode", "nearest") == "nearest"
        or not _is_plain(given)
        or not (old[:2] == new[:2] and (factors is None or factors[:2] == [1, 1]))
        or len(pairs) != len(old) - 2
        or old == new
    ):
        return None
    settings, sizes = {name: given.get(name) for name in _ATTRIBUTES}, b.sizes(x)
    # The outer axis has the longer rows, and so takes the larger tensor.
    grows = math.prod(cast(list[int], new[2:])) > math.prod(cast(list[int], old[2:]))
    for axis in range(1, len(old) - 1)[:: -1 if grows else 1]:
        size, resized = cast(tuple[int, int], pairs[axis - 1])
        scale = None if factors is None else b.constant([factors[axis + 1]], ir.DataType.FLOAT)
        if size != resized or (factors is not None and factors[axis + 1] != 1):
            weights = b.Transpose(_Stretch(size, resized, scale, settings, 1).weights(b), perm=[1, 0])
            stack = b.reshape(x, [product(sizes[:axis]), size, product(sizes[axis + 1 :])])
            x, sizes[axis] = b.op("BandedProduct", weights, stack, domain=DOMAIN), resized
    return b.reshape(x, sizes)


def _is_short(size: Dim) -> bool:
    return isinstance(size, int) and 1 < size <= _LONGEST_MATRIX_AXIS


def _is_plain(given: Mapping[str, Any]) -> bool:
    """Whether the Resize takes all of each axis, by its own scale or size."""
    crops = given.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    return not crops and "axes" not in given and given.get("keep_aspect_ratio_policy", "stretch") == "stretch"


def resampling_form(b: Builder, node: ir.Node, has_kernels: bool = False) -> ir.Value:
    (dy, x_shape, roi, scales), settings = required_inputs(node, 4), attributes(node)
    axes, old = settings.pop("axes"), listed_sizes(b, x_shape)
    new = b.sizes(dy, len(old))
    changes = b.minimum(sum((new[axis] - old[axis]) * (new[axis] - old[axis]) for axis in axes), 1)
    dx = b.widened(dy)
    for axis, place in sorted((axis, place) for place, axis in enumerate(axes)):
        scale = None if is_absent(scales) else b.Gather(scales, [place])
        region = None if is_absent(roi) else b.Gather(roi, [place, len(axes) + place])
        stretch = _Stretch(old[axis], new[axis], scale, settings, changes, region)
        outer, inner = product(old[:axis]), product(new[axis + 1 :])
        dx = _transpose_axis(b, stretch, dx, outer, inner, len(old) == 3, has_kernels)
    return b.cast_like(b.reshape(dx, x_shape), dy)


def _transpose_axis(
    b: Builder, stretch: _Stretch, dy: ir.Value, outer: Size, inner: Size, is_signal: bool, has_kernels: bool
) -> ir.Value:
    """From [outer, resized, inner] to [outer, size, inner], in any shape."""
    if factor := stretch.repeats():
        return b.reduce("ReduceSum", b.reshape(dy, [outer * stretch.size, factor, inner]), [1])
    is_long = stretch.size > _LONGEST_MATRIX_AXIS if isinstance(stretch.size, int) else is_signal
    reads_two = stretch.mode != "cubic" and not stretch.settings.get("antialias") and stretch.region is None
    if is_long and reads_two and b.opset >= 16:
        return _scatter_to_neighbours(b, stretch, b.reshape(dy, [outer, stretch.resized, inner]))
    weights = b.cast_like(stretch.weights(b), dy)
    if inner == 1:
        return b.MatMul(b.reshape(dy, [outer, stretch.resized]), b.Transpose(weights, perm=[1, 0]))
    stack = b.reshape(dy, [outer, stretch.resized, inner])
    return b.op("BandedProduct", weights, stack, domain=DOMAIN) if has_kernels else b.MatMul(weights, stack)


def _scatter_to_neighbours(b: Builder, stretch: _Stretch, dy: ir.Value) -> ir.Value:
    """For long axes, where a matrix of weights would be huge. Resizing 0, 1, 2... tells each source."""
    cells = b.arange(stretch.size)
    source = b.Reshape(stretch.apply(b, b.cast(cells, ir.DataType.FLOAT), 1), [1, -1, 1])
    shape = [b.size(dy, 0), stretch.size, b.size(dy, 2)]

    def spread(places: ir.Value, values: ir.Value) -> ir.Value:
        return scatter_add(b, shape, b.Expand(places, b.shape(dy)), values, axis=1)

    if stretch.mode == "nearest":
        return spread(b.cast(source, ir.DataType.INT64), dy)
    # Of two neighbours one is odd. Resizing 0, 1, 0, 1... gives its weight to full precision.
    parity = b.cast(b.Mod(cells, 2), ir.DataType.FLOAT)
    odd_share = b.Mul(dy, b.cast_like(b.Reshape(stretch.apply(b, parity, 1), [1, -1, 1]), dy))
    last = stretch.size - 1
    odd = b.Add(b.Mul(b.cast(b.Div(source, 2), ir.DataType.INT64), 2), 1)
    even = b.Mul(b.cast(b.Div(b.Add(source, 1), 2), ir.DataType.INT64), 2)
    return b.Add(spread(b.Min(odd, last), odd_share), spread(b.Min(even, last), b.Sub(dy, odd_share)))


def _product_shape(node: ir.Node) -> list[Fact]:
    w, x = ([*dims_of(value), None, None, None] for value in required_inputs(node, 2))
    return [Fact(ir.DataType.FLOAT, [x[0], w[0], x[2]])]


_INPUTS = ("dY", "x_shape", "roi", "scales")
OPERATORS = [
    Operator(
        "ResamplingGrad", _INPUTS, ("dX",), _ATTRIBUTES, shaped_by(1), resampling_form, has_kernel=never
    ),
    Operator("BandedProduct", ("W", "X"), ("Y",), (), _product_shape, lambda b, node: b.MatMul(*node.inputs)),
]
