"""Operators on images that a device may lack, in gathers, scatters and reshapes."""

from __future__ import annotations

import functools
import math
from typing import Any

import onnx_ir as ir

from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.editing import Form, Replacement
from onnx_poolgrad.graph.known_values import constant_list
from onnx_poolgrad.graph.nodes import attributes, optional_input, rank_of, required_inputs
from onnx_poolgrad.operators.convolution.substitutes import window_columns
from onnx_poolgrad.operators.indexing import space_to_depth
from onnx_poolgrad.operators.sampling import grid_sampled


def _local_response_norm(b: Builder, x: ir.Value, *, size: int, **given: float) -> ir.Value:
    channels, rank = b.size(x, 1), rank_of(x)
    pads = [0] * 2 * rank
    pads[1], pads[rank + 1] = (size - 1) // 2, size // 2
    squares = b.Pad(b.Mul(x, x), pads)
    total = functools.reduce(b.Add, (b.Slice(squares, [i], [channels + i], [1]) for i in range(size)))
    base = b.Add(b.Mul(total, given.get("alpha", 1e-4) / size), given.get("bias", 1.0))
    return b.Div(x, b.Pow(base, b.constant_like(given.get("beta", 0.75), x)))


def _unpool(b: Builder, node: ir.Node) -> Replacement | None:
    """Only for windows side by side. In others two values may go to one cell, and their order would count."""
    (x, indices), given, shape = required_inputs(node, 2), attributes(node), node.outputs[0].shape
    kernel = given["kernel_shape"]
    overlaps = any(k > s for k, s in zip(kernel, given.get("strides", [1] * len(kernel)), strict=True))
    if overlaps or shape is None or not shape.is_static():
        return None
    zeros = b.zeros([math.prod(shape.numpy())], x)
    return b.reshape(b.ScatterElements(zeros, b.Reshape(indices, [-1]), b.Reshape(x, [-1])), shape.numpy())


def _columns_to_image(b: Builder, x: ir.Value, *shapes: ir.Value, **given: Any) -> ir.Value | None:
    image, kernel = map(constant_list, shapes)
    if image is None or kernel is None:
        return None
    rank = len(image)
    pads = given.get("pads", [0] * 2 * rank)
    padded = [size + pads[axis] + pads[rank + axis] for axis, size in enumerate(image)]
    numbers = b.reshape(b.arange(math.prod(padded)), [1, 1, *padded])
    cells = b.Reshape(window_columns(b, numbers, kernel, given | {"pads": ()})[0], [-1])
    batch, channels = b.size(x, 0), b.size(x, 1) // math.prod(kernel)
    sizes = [batch, channels, b.size(cells, 0)]
    items = b.reshape(b.widened(x), sizes)
    zeros = b.zeros([batch, channels, math.prod(padded)], items)
    sums = b.cast_like(b.ScatterElements(zeros, b.Expand(cells, sizes), items, axis=2, reduction="add"), x)
    ends = [begin + size for begin, size in zip(pads, image, strict=False)]
    return b.Slice(b.reshape(sums, [batch, channels, *padded]), pads[:rank], ends, list(range(2, rank + 2)))


def _grid_sample(b: Builder, x: ir.Value, grid: ir.Value, **given: Any) -> ir.Value | None:
    is_linear = given.get("mode", "linear") in ("linear", "bilinear")
    if not is_linear or given.get("padding_mode") == "reflection" or grid.dtype != ir.DataType.FLOAT:
        return None
    # All beyond these bounds is padding, where an infinite place would give NaN.
    return grid_sampled(b, x, b.Clip(grid, -4, 4), given)


def _antialiased_resize(b: Builder, node: ir.Node) -> Replacement | None:
    """Each axis gets the matrix that resizing makes of the identity, which onnxruntime folds."""
    (x,), shape, given = required_inputs(node, 1), node.outputs[0].shape, attributes(node)
    is_plain = given.get("keep_aspect_ratio_policy", "stretch") == "stretch" and given.get("antialias")
    if not is_plain or given.get("coordinate_transformation_mode") == "tf_crop_and_resize":
        return None
    last, scales = rank_of(x) - 1, constant_list(optional_input(node, 2))
    if shape is None or not shape.is_static():
        return None
    for index, axis in enumerate(axis % (last + 1) for axis in given.get("axes", range(last + 1))):
        size = b.size(x, axis)
        if scales[index] == 1 if scales else size == shape[axis]:
            continue
        cells = b.arange(size)
        identity = b.cast(b.Equal(b.Reshape(cells, [1, 1, -1, 1]), cells), ir.DataType.FLOAT)
        target = [b.constant([1.0, 1, 1, scales[index]])] if scales else [None, [1, 1, size, shape[axis]]]
        matrix = b.Squeeze(b.Resize(identity, None, *target, **given | {"axes": None}), [0, 1])
        order = [{axis: last, last: axis}.get(place, place) for place in range(last + 1)]
        x = b.transpose(b.MatMul(b.transpose(x, order), b.cast_like(matrix, x)), order)
    return x


RULES: dict[str, Form] = {
    "Col2Im": _columns_to_image,
    "GridSample": _grid_sample,
    "LRN": _local_response_norm,
    "MaxUnpool": _unpool,
    "Resize": _antialiased_resize,
    "SpaceToDepth": space_to_depth,
}
