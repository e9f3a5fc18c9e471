"""Sums in standard operators, without the rounding error of one long sum.

Over the cells of an image whose channels are last, onnxruntime adds cell after cell, and is 1% off after a
million. So each axis is summed alone.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import onnx_ir as ir

from onnx_poolgrad.graph.builder import Builder, product
from onnx_poolgrad.graph.facts import dims_of

MOST_AT_ONCE = 256
_LONGEST_AXIS = 4096


def is_long(x: ir.Value, axis: int) -> bool:
    """An open size counts only in a signal, since an image's sides stay short."""
    cells = dims_of(x)[1:-1]
    if isinstance(size := cells[axis - 1], int):
        return size > _LONGEST_AXIS
    return cells.count(1) == len(cells) - 1


def sum_in_stages(b: Builder, x: ir.Value, axes: Sequence[int]) -> ir.Value:
    """It keeps its axes, which count from the front."""
    sizes = b.sizes(x)
    cells = [axis for axis in axes if 0 < axis < len(sizes) - 1]
    count = math.prod(size if isinstance(size := sizes[axis], int) else math.inf for axis in axes)
    if not cells or count <= MOST_AT_ONCE:
        return b.reduce("ReduceSum", x, axes, keepdims=True)
    for axis, in_blocks in [(axis, is_long(x, axis)) for axis in reversed(cells)]:
        x = _in_blocks(b, x, axis) if in_blocks else b.reduce("ReduceSum", x, [axis], keepdims=True)
    return b.reduce("ReduceSum", x, [axis for axis in axes if axis not in cells], keepdims=True)


def _in_blocks(b: Builder, x: ir.Value, axis: int) -> ir.Value:
    sizes = b.sizes(x)
    length, rank = sizes[axis], len(sizes)
    blocks = (length + MOST_AT_ONCE - 1) // MOST_AT_ONCE
    if (missing := blocks * MOST_AT_ONCE - length) != 0:
        x = b.Pad(x, [missing if place == rank + axis else 0 for place in range(2 * rank)])
    x = b.reshape(x, [product(sizes[:axis]), MOST_AT_ONCE, blocks, product(sizes[axis + 1 :])])
    for _ in range(2):
        x = b.reduce("ReduceSum", x, [1])
    return b.reshape(x, [*sizes[:axis], 1, *sizes[axis + 1 :]])
