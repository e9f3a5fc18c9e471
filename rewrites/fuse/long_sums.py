"""Sums over the cells of an image whose channels are last, without the rounding error of one long sum.

In that layout onnxruntime adds cell after cell, and is 1% off after a million. So each axis is summed alone.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import onnx_ir as ir

from onnx_poolgrad.graph.builder import Builder, product
from onnx_poolgrad.graph.facts import dims_of

_MOST_AT_ONCE = 256
_LONGEST_AXIS = 4096


def is_long(x: ir.Value, axis: int) -> bool:
    """An open size counts only in a signal, since an image's sides stay short."""
    cells = dims_of(x)[1:-1]
    if isinstance(size := cells[axis - 1], int):
        return size > _LONGEST_AXIS
    return cells.count(1) == len(cells) - 1


def reduce_in_stages(b: Builder, op_type: str, x: ir.Value, axes: Sequence[int]) -> ir.Value:
    """A reduction that keeps its axes, which count from the front."""
    sizes = b.sizes(x)
    cells = [axis for axis in axes if 0 < axis < len(sizes) - 1]
    count = math.prod(size if isinstance(size := sizes[axis], int) else math.inf for axis in axes)
    is_sum = op_type in ("ReduceMean", "ReduceSum") and x.dtype == ir.DataType.FLOAT
    if not is_sum or not cells or len(sizes) - 1 in axes or count <= _MOST_AT_ONCE:
        return b.reduce(op_type, x, axes, keepdims=True)
    for axis, in_blocks in [(axis, is_long(x, axis)) for axis in cells]:
        x = _in_blocks(b, op_type, x, axis) if in_blocks else b.reduce(op_type, x, [axis], keepdims=True)
    return b.reduce(op_type, x, [0] if 0 in axes else [], keepdims=True)


def _in_blocks(b: Builder, op_type: str, x: ir.Value, axis: int) -> ir.Value:
    sizes = b.sizes(x)
    length, rank = sizes[axis], len(sizes)
    blocks = (length + _MOST_AT_ONCE - 1) // _MOST_AT_ONCE
    if (missing := blocks * _MOST_AT_ONCE - length) != 0:
        x = b.Pad(x, [missing if place == rank + axis else 0 for place in range(2 * rank)])
    x = b.reshape(x, [product(sizes[:axis]), _MOST_AT_ONCE, blocks, product(sizes[axis + 1 :])])
    for _ in range(2):
        x = b.reduce("ReduceSum", x, [1])
    total = b.reshape(x, [*sizes[:axis], 1, *sizes[axis + 1 :]])
    return total if op_type == "ReduceSum" else b.Div(total, length)
