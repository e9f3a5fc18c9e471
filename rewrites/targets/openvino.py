"""Other forms of the standard operators that OpenVINO takes only in part."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from onnx_poolgrad.builder import Builder, Size, product
from onnx_poolgrad.errors import UnsupportedError
from onnx_poolgrad.graph import contents
from onnx_poolgrad.graph.editing import Replacement, Rule
from onnx_poolgrad.graph.nodes import attributes, optional_input, rank_of, required_inputs
from onnx_poolgrad.rewrites.targets.standard.sweeps import column, count_to, times


def _has_static_shape(value: ir.Value) -> bool:
    return value.shape is not None and value.shape.is_static()


def _conv(b: Builder, node: ir.Node) -> Replacement | None:
    """A matrix product, if the weights' shape is not static. A weight gradient's "weights" are dY."""
    (x, weights), given = required_inputs(node, 2), attributes(node)
    if _has_static_shape(weights):
        return None
    if given.get("auto_pad", "NOTSET").startswith("SAME"):
        raise UnsupportedError("OpenVINO needs its weights' shape to be static")
    filters, _, *kernel = b.sizes(weights)
    rank, groups = len(kernel), given.get("group", 1)
    if any(pads := given.get("pads", ())):
        x = b.Pad(x, [0, 0, *pads[:rank], 0, 0, *pads[rank:]])
    batch, channels, *sizes = b.sizes(x, rank + 2)

    outputs: list[Size] = []
    for index in reversed(range(rank)):
        stride, dilation = (given.get(name, [1] * rank)[index] for name in ("strides", "dilations"))
        outputs.insert(0, (sizes[index] - (kernel[index] - 1) * dilation - 1) // stride + 1)
        cells = b.Add(times(b, column(b, kernel[index]), dilation), times(b, count_to(b, outputs[0]), stride))
        x = b.Gather(x, cells, axis=2 + index)
    taps_first = [0, 1, *range(2, 2 + 2 * rank, 2), *range(3, 3 + 2 * rank, 2)]
    depth = channels // groups * product(kernel)
    patches = b.reshape(b.Transpose(x, perm=taps_first), [batch, groups, depth, product(outputs)])
    y = b.MatMul(b.reshape(weights, [groups, filters // groups, depth]), patches)
    y = b.reshape(y, [batch, filters, *outputs])
    bias = optional_input(node, 2)
    return y if bias is None else b.Add(y, b.Unsqueeze(bias, list(range(1, rank + 1))))


def _conv_transpose(b: Builder, node: ir.Node) -> None:
    if not _has_static_shape(required_inputs(node, 2)[1]):
        raise UnsupportedError("OpenVINO needs its weights' shape to be static")


def _dropout(b: Builder, node: ir.Node) -> Replacement | None:
    """OpenVINO has Dropout for inference only."""
    (x,), ratio, is_training = required_inputs(node, 1), optional_input(node, 1), optional_input(node, 2)
    if is_training is None or contents.constant_list(is_training) == [False]:
        return None
    single = ir.DataType.FLOAT
    share = b.Mul(b.constant(0.5) if ratio is None else b.cast(ratio, single), b.cast(is_training, single))
    seed: Any = attributes(node).get("seed")
    noise = b.RandomUniformLike(x, dtype=int(single), seed=None if seed is None else float(seed))
    mask = b.GreaterOrEqual(noise, share)
    return b.Where(mask, b.Div(x, b.cast_like(b.Sub(1, share), x)), 0), mask


def _reduce_sum(b: Builder, node: ir.Node) -> Replacement | None:
    """Axis by axis, if even the number of axes is known only at run time, as after a symbolic broadcast."""
    (x,), axes, given = required_inputs(node, 1), optional_input(node, 1), attributes(node)
    if axes is None or _has_static_shape(axes):
        return None
    if not given.get("keepdims", 1) or not given.get("noop_with_empty_axes"):
        raise UnsupportedError("OpenVINO needs the number of its axes to be static")
    rank = rank_of(x)
    # The filler, which names no axis, keeps the list from being empty.
    listed = b.Concat(axes, [rank], axis=0)
    for axis, size in enumerate(b.sizes(x)):
        if size == 1:
            continue
        is_named = b.cast(b.Or(b.Equal(listed, axis), b.Equal(listed, axis - rank)), ir.DataType.INT64)
        start = b.ReduceMax(is_named, keepdims=1)
        # The axis' items are followed by their sum, and the slice takes the ones or the other.
        both = b.Concat(x, b.reduce("ReduceSum", x, [axis], keepdims=True), axis=axis)
        x = b.Slice(both, b.Mul(start, size), b.Add(start, size), [axis])
    return x


RULES: dict[str, Rule] = {
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "Dropout": _dropout,
    "ReduceSum": _reduce_sum,
}
