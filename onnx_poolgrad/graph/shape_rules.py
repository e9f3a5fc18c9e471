"""Output types and shapes of the operators that onnx does not know, or infers wrongly."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from onnx_poolgrad.errors import GeometryError
from onnx_poolgrad.graph.domains import MICROSOFT
from onnx_poolgrad.graph.einsum import einsum_terms
from onnx_poolgrad.graph.facts import OWN_SYMBOL, Dim, Fact, fact_of, input_fact, listed_dims
from onnx_poolgrad.graph.fused_shapes import FUSED_SHAPES
from onnx_poolgrad.graph.known_values import constant_list
from onnx_poolgrad.graph.matching import ANY, match, op
from onnx_poolgrad.graph.nodes import OpKey, attributes, describe, optional_input
from onnx_poolgrad.graph.window import Window, adaptive_output_size

ShapeRule = Callable[[ir.Node], Sequence[Fact]]


def like(*inputs: int) -> ShapeRule:
    return lambda node: [input_fact(node, index) for index in inputs]


def shaped_by(index: int) -> ShapeRule:
    """A gradient of dY's type and rank, whose shape is the vector at input `index`."""

    def rule(node: ir.Node) -> list[Fact]:
        dy, listed = input_fact(node, 0), listed_dims(optional_input(node, index))
        if listed is None and dy.dims is not None:
            listed = [None] * len(dy.dims)
        return [Fact(dy.dtype, listed)]

    return rule


def takes_all(node: ir.Node) -> bool:
    """Whether a Slice is Python's `[:]`."""
    starts, ends = (constant_list(bound) or [-1] for bound in node.inputs[1:3])
    steps = [1] if optional_input(node, 4) is None else constant_list(node.inputs[4]) or []
    return set(starts) == {0} and min(ends) >= 2**31 - 1 and set(steps) == {1}


def pooled(second: ir.DataType | None = None) -> ShapeRule:
    def rule(node: ir.Node) -> list[Fact]:
        y = pooled_fact(node, input_fact(node, 0))
        return [y, Fact(second, y.dims)]

    return rule


def pooled_fact(node: ir.Node, x: Fact) -> Fact:
    """What the node's window, or its adaptive output size, makes of X."""
    given, where = attributes(node), describe(node)
    window = None if node.op_type.startswith("Adaptive") else Window.from_attributes(given, where)
    spatial: list[Dim] = list(window.kernel_shape if window else adaptive_output_size(given, where))
    shape = list(x.dims or [None] * (len(spatial) + 2))
    if len(shape) != len(spatial) + 2:
        raise GeometryError(f"{where}: X has rank {len(shape)}, expected {len(spatial) + 2}")
    axes = slice(1, -1) if given.get("channels_last") else slice(2, None)
    if window is not None:
        spatial = [window_count(window, index, size, where) for index, size in enumerate(shape[axes])]
    shape[axes] = spatial
    return Fact(x.dtype, shape)


def window_count(window: Window, index: int, size: Dim, where: str) -> Dim:
    if isinstance(size, int):
        return window.axis(index, size, where).output
    return symbolic_count(window, index, size)


def symbolic_count(window: Window, index: int, size: Dim) -> Dim:
    """A symbol for the number of windows, the same for all windows that step alike over that size."""
    stride, extent = window.strides[index], window.extents[index]
    begin, end = window.pads[index], window.pads[window.rank + index]
    if not isinstance(size, str) or (window.ceil_mode and end >= extent):
        return None
    offset = stride - 1 if window.is_same else begin + end - extent + stride
    if window.ceil_mode:
        offset = min(offset, begin) + stride - 1
    return size if (offset, stride) == (0, 1) else f"{OWN_SYMBOL}({size}{offset:+})/{stride}"


def misjudged_sizes(resize: ir.Node) -> dict[int, int]:
    """A Resize's true output size on each axis where onnx infers one less.

    Runtimes multiply in float32, where 10 * 0.7 is 7. onnx takes the exact product of the rounded scale.
    """
    sizes = input_fact(resize, 0).dims
    scales = constant_list(optional_input(resize, 2 if len(resize.inputs) > 2 else 1))
    if not sizes or not scales:
        return {}
    axes = [axis % len(sizes) for axis in attributes(resize).get("axes", range(len(sizes)))]
    return {
        axis: int(rounded)
        for axis, scale in zip(axes, scales, strict=False)
        if isinstance(size := sizes[axis], int) and 0 < size * scale < 2**24
        if int(rounded := np.float32(size * scale)) != int(size * scale)
    }


def _fused_convolution(node: ir.Node) -> list[Fact]:
    x, weights = input_fact(node, 0), input_fact(node, 1).dims
    if not x.dims or not weights:
        return [Fact(x.dtype)]
    window = Window.from_attributes({"kernel_shape": weights[2:]} | attributes(node))
    spatial = [window_count(window, i, size, "Conv") for i, size in enumerate(x.dims[2:][: window.rank])]
    return [Fact(x.dtype, [x.dims[0], weights[0], *spatial])]


def _einsum(node: ir.Node) -> list[Fact]:
    """onnx overlooks that the operands broadcast."""
    shapes = [shape for value in node.inputs if (shape := fact_of(value).dims) is not None]
    if len(shapes) < len(node.inputs):
        return [Fact(input_fact(node, 0).dtype)]
    terms, result = einsum_terms(attributes(node).get("equation", ""), [len(shape) for shape in shapes])
    named = list(zip("".join(terms), itertools.chain(*shapes), strict=True))

    def size(letter: str) -> Dim:
        sizes = {dim for name, dim in named if name == letter and dim != 1} or {1}
        return sizes.pop() if len(sizes) == 1 else next((dim for dim in sizes if isinstance(dim, int)), None)

    return [Fact(input_fact(node, 0).dtype, [size(letter) for letter in result])]


def _words(node: ir.Node) -> list[Fact]:
    dims = input_fact(node, 0).dims
    return [Fact(ir.DataType.STRING, None if dims is None else [*dims, None])]


def _short_time_transform(node: ir.Node) -> list[Fact]:
    """onnx needs a static signal of three axes, and has had another default for `onesided`."""
    x, window = input_fact(node, 0), input_fact(node, 2).dims
    batch, samples, *_ = x.dims or (None, None)
    (hop,), (listed,) = (constant_list(optional_input(node, index)) or [None] for index in (1, 3))
    is_whole = not any(node.inputs[2:])
    length = listed or (window[0] if window else samples if is_whole else None)
    if not isinstance(length, int):
        return [Fact(x.dtype, [batch, None, None, 2])]
    frames = (samples - length) // hop + 1 if isinstance(samples, int) and hop else None
    bins = length // 2 + 1 if attributes(node).get("onesided", 1) else length
    return [Fact(x.dtype, [batch, frames, bins, 2])]


def _some_part(node: ir.Node) -> list[Fact]:
    dtype, dims = input_fact(node, 0)
    return [Fact(dtype, None if dims is None else [None] * len(dims))]


SHAPE_RULES: dict[OpKey, ShapeRule] = {
    **FUSED_SHAPES,
    # Before opset 22 onnx counts the ceil_mode window that every runtime drops.
    ("", "AveragePool"): pooled(),
    ("", "LpPool"): pooled(),
    ("", "MaxPool"): pooled(ir.DataType.INT64),
    ("", "Einsum"): _einsum,
    ("", "STFT"): _short_time_transform,
    # onnx infers nothing for these at some opsets.
    ("", "GroupNormalization"): like(0),
    ("", "MeanVarianceNormalization"): like(0),
    # It no longer knows these.
    **{("", op): like(0) for op in ("Affine", "ImageScaler", "ParametricSoftplus", "Scale", "ScaledTanh")},
    ("", "ThresholdedRelu"): like(0),
    ("", "Crop"): _some_part,
    ("", "DynamicSlice"): _some_part,
    (MICROSOFT, "Tokenizer"): _words,
    (MICROSOFT, "FusedConv"): _fused_convolution,
    (MICROSOFT, "BatchNormInternal"): like(0, 3, 4, 3, 4),
    **{(MICROSOFT, op): like(0) for op in ("BiasGelu", "FastGelu", "Gelu", "Inverse", "QuickGelu")},
}
"""The `operators` package adds the rules of our own, and `rewrites.read` those of gradient nodes."""


def only_waits(reshape: ir.Node) -> bool:
    """Whether it is a view from `waiting.delayed`, whose list of sizes ends in an empty token."""
    x, sizes = (optional_input(reshape, index) for index in (0, 1))
    found = sizes and match(op.Concat("copies", op.Cast(op.Reshape(op.Slice(ANY, 0, 0, 0), -1))), sizes)
    dims = None if attributes(reshape).get("allowzero") else fact_of(x).dims
    return bool(found and dims and constant_list(found["copies"]) == [0] * len(dims))
