"""Pad. The modes that copy cells add each copy's gradient back to its original."""

from __future__ import annotations

import onnx_ir as ir

from onnx_poolgrad.autodiff.registry import Backward, Gradients, rule
from onnx_poolgrad.autodiff.rules.common import from_front
from onnx_poolgrad.errors import UnsupportedError
from onnx_poolgrad.graph.builder import Builder, Size
from onnx_poolgrad.graph.known_values import constant_list
from onnx_poolgrad.graph.nodes import rank_of
from onnx_poolgrad.operators.indexing import gather_gradient


@rule("Pad", settings=[2])
def _pad(b: Builder, n: Backward) -> Gradients:
    pads, axes = n.input(1), n.optional(3)
    if (mode := n.attributes.get("mode", "constant")) != "constant":
        return _fold(b, n, mode), None, b.zeros(b.shape(n.input(2)), n.x) if n.wants(2) else None
    dx = b.Pad(n.dy, b.Neg(pads), None, axes)
    if not n.wants(2):
        return dx
    border = b.Pad(b.zeros(b.shape(n.x), n.x), pads, 1, axes)
    return dx, None, b.reshape(b.ReduceSum(b.Mul(n.dy, border), keepdims=0), b.shape(n.input(2)))


def _fold(b: Builder, n: Backward, mode: str) -> ir.Value:
    rank, listed = rank_of(n.x), n.optional(3)
    if (given := range(rank) if listed is None else constant_list(listed)) is None:
        raise UnsupportedError("its axes must be constant")
    axes = from_front(given, rank)
    pads, gradient = b.unpack(n.input(1), 2 * len(axes)), n.dy
    for axis, begin, end in zip(axes, pads, pads[len(axes) :], strict=False):
        if begin == 0 and end == 0:
            continue
        size = b.size(n.x, axis)
        fold = _fold_by_slices if _copies_once(mode, size, begin, end) else _fold_by_scatter
        gradient = fold(b, gradient, mode, axis, size, begin, end)
    return gradient


def _copies_once(mode: str, size: Size, begin: Size, end: Size) -> bool:
    """Whether each margin is one run of X's cells, or one cell."""
    if not (isinstance(begin, int) and isinstance(end, int)) or min(begin, end) < 0:
        return False
    if mode == "edge":
        return True
    if isinstance(size, int):
        return max(begin, end) < size
    # onnxruntime and PyTorch refuse to reflect more cells than there are, but onnxruntime wraps round again.
    return mode == "reflect" or max(begin, end) == 1


def _fold_by_slices(
    b: Builder, dy: ir.Value, mode: str, axis: int, size: Size, begin: Size, end: Size
) -> ir.Value:
    rank = rank_of(dy)
    dx = b.Slice(dy, [begin], [size + begin], [axis])
    for is_left, start, width in ((True, 0, begin), (False, size + begin, end)):
        if width == 0:
            continue
        margin = b.Slice(dy, [start], [start + width], [axis])
        if mode == "edge":
            margin, width = b.reduce("ReduceSum", margin, [axis], keepdims=True), 1
        elif mode == "reflect":
            margin = b.Slice(margin, [-1], [-width - 1], [axis], [-1])
        gap = int(mode == "reflect")
        zeros: list[Size] = [0] * (2 * rank)
        near, far = (axis, rank + axis) if is_left != (mode == "wrap") else (rank + axis, axis)
        zeros[near], zeros[far] = gap, size - width - gap
        dx = b.Add(dx, b.Pad(margin, zeros))
    return dx


def _fold_by_scatter(
    b: Builder, dy: ir.Value, mode: str, axis: int, size: Size, begin: Size, end: Size
) -> ir.Value:
    """General, and twenty times slower. Padding 0, 1, 2... the same way tells each cell's original."""
    originals = b.Pad(b.arange(size), [begin, end], mode=mode)
    shape = b.sizes(dy)
    shape[axis] = size
    return gather_gradient(b, dy, originals, b.vector(shape), axis)
