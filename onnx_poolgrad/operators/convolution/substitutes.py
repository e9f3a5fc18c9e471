"""Convolutions in other operators, for the cases that an engine lacks or gets wrong."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import onnx_ir as ir

from onnx_poolgrad.errors import UnsupportedError
from onnx_poolgrad.graph.builder import Builder, Size, product
from onnx_poolgrad.graph.nodes import attributes, optional_input, required_inputs
from onnx_poolgrad.operators.pooling.sweeps import column, times


def window_columns(
    b: Builder, x: ir.Value, kernel: Sequence[Size], given: Mapping[str, Any]
) -> tuple[ir.Value, list[Size]]:
    """Each window's cells as [batch, channels, *kernel, *windows], and the numbers of windows."""
    rank, pads = len(kernel), given.get("pads", ())
    x = b.Pad(x, [0, 0, *pads[:rank], 0, 0, *pads[rank:]]) if any(pads) else x
    sizes = b.sizes(x, rank + 2)[2:]
    counts: list[Size] = []
    for index in reversed(range(rank)):
        stride, dilation = (given.get(name, [1] * rank)[index] for name in ("strides", "dilations"))
        counts.insert(0, (sizes[index] - (kernel[index] - 1) * dilation - 1) // stride + 1)
        cells = b.Add(times(b, column(b, kernel[index]), dilation), times(b, b.arange(counts[0]), stride))
        x = b.Gather(x, cells, axis=2 + index)
    return b.Transpose(x, perm=[0, 1, *range(2, 2 + 2 * rank, 2), *range(3, 3 + 2 * rank, 2)]), counts


def filtered_columns(
    b: Builder, node: ir.Node, columns: ir.Value, counts: Sequence[Size], bias: ir.Value | None
) -> ir.Value:
    """A convolution's result, from the cells of its windows. The node's first inputs are X and W."""
    (x, weights), groups = required_inputs(node, 2), attributes(node).get("group", 1)
    batch, (filters, _, *kernel) = b.size(x, 0), b.sizes(weights)
    depth = b.size(x, 1) // groups * product(kernel)
    columns = b.reshape(columns, [batch, groups, depth, product(counts)])
    y = b.MatMul(b.reshape(weights, [groups, filters // groups, depth]), columns)
    y = b.reshape(y, [batch, filters, *counts])
    return y if bias is None else b.Add(y, b.Unsqueeze(bias, list(range(1, len(counts) + 1))))


def conv_as_matmul(b: Builder, node: ir.Node) -> ir.Value:
    x, weights = required_inputs(node, 2)
    columns, counts = window_columns(b, x, b.sizes(weights)[2:], _explicit_attributes(node))
    return filtered_columns(b, node, columns, counts, optional_input(node, 2))


def conv_transpose_as_conv(b: Builder, node: ir.Node) -> ir.Value:
    """Sets the cells a stride apart, with zeros between them, and convolves with the mirrored weights."""
    (x, weights), given = required_inputs(node, 2), _explicit_attributes(node)
    channels, filters, *kernel = b.sizes(weights)
    rank, groups = len(kernel), given.get("group", 1)
    strides, dilations = (given.get(name, [1] * rank) for name in ("strides", "dilations"))
    pads, extras = given.get("pads", [0] * 2 * rank), given.get("output_padding", [0] * rank)
    sizes, spatial = b.sizes(x, rank + 2), list(range(2, rank + 2))

    borders: list[Size] = []
    stops: list[Size] = []
    for index, axis in enumerate(spatial):
        if strides[index] > 1:
            gaps = [0] * (2 * rank + 6)
            gaps[rank + 3 + axis + 1] = strides[index] - 1
            sizes[axis] = sizes[axis] * strides[index]
            x = b.reshape(b.Pad(b.Unsqueeze(x, [axis + 1]), gaps), sizes)
        borders.append((kernel[index] - 1) * dilations[index])
        stops.append(sizes[axis] - strides[index] + 1 + 2 * borders[-1] + extras[index] - pads[rank + index])
    x = b.Pad(x, [0, 0, *borders, 0, 0, *(size + extra for size, extra in zip(borders, extras, strict=True))])
    x = b.Slice(x, list(pads[:rank]), stops, spatial)

    grouped = b.reshape(weights, [groups, channels // groups, filters, product(kernel)])
    mirrored = b.Slice(b.Transpose(grouped, perm=[0, 2, 1, 3]), [-1], [-(2**31)], [3], [-1])
    weights = b.reshape(mirrored, [groups * filters, channels // groups, *kernel])
    return b.Conv(x, weights, optional_input(node, 2), group=groups, dilations=dilations)


def _explicit_attributes(node: ir.Node) -> dict[str, Any]:
    given = attributes(node)
    if given.get("auto_pad", "NOTSET").startswith("SAME") or "output_shape" in given:
        raise UnsupportedError("this engine needs its padding given as pads")
    return given
