"""Ops that only move items. Each is linear, so its gradient is its transpose."""

from __future__ import annotations

import onnx_ir as ir

from onnx_poolgrad.autodiff.registry import Backward, Gradients, rule
from onnx_poolgrad.autodiff.rules.common import constant_integers, from_front
from onnx_poolgrad.builder import Builder, Size
from onnx_poolgrad.graph.nodes import rank_of
from onnx_poolgrad.schemas import MICROSOFT


@rule("Identity")
def _identity(b: Builder, n: Backward) -> Gradients:
    return n.dy


@rule("Expand", broadcasts=True)
def _expand(b: Builder, n: Backward) -> Gradients:
    return n.dy


@rule("Reshape", "Flatten", "Squeeze", "Unsqueeze")
def _reshape(b: Builder, n: Backward) -> Gradients:
    return b.reshape(n.dy, b.shape(n.x))


@rule("Transpose")
def _transpose(b: Builder, n: Backward) -> Gradients:
    if (perm := n.attributes.get("perm")) is None:
        return b.Transpose(n.dy)
    return b.Transpose(n.dy, perm=sorted(range(len(perm)), key=perm.__getitem__))


@rule("Concat")
def _concat(b: Builder, n: Backward) -> Gradients:
    axis, count = n.attributes["axis"], len(n.inputs)
    if count == 1:
        return n.dy
    sizes = [b.size(n.input(index), axis) for index in range(count)]
    return b.multi("Split", n.dy, b.vector(sizes), outputs=count, axis=axis)


@rule("Split", all_outputs=True)
def _split(b: Builder, n: Backward) -> Gradients:
    parts = zip(n.outputs, n.output_gradients, strict=True)
    filled = [b.zeros(b.shape(y), y) if dy is None else dy for y, dy in parts]
    return b.Concat(*filled, axis=n.attributes.get("axis", 0))


@rule("Slice")
def _slice(b: Builder, n: Backward) -> Gradients:
    return b.op("SliceGrad", n.dy, b.shape(n.x), *n.inputs[1:], domain=MICROSOFT)


@rule("Tile")
def _tile(b: Builder, n: Backward) -> Gradients:
    sizes = b.sizes(n.x)
    shape: list[Size] = []
    for copies, size in zip(b.unpack(n.input(1), len(sizes)), sizes, strict=True):
        shape += [copies, size]
    return b.reduce("ReduceSum", b.reshape(n.dy, shape), range(0, len(shape), 2))


@rule("Trilu")
def _triangle(b: Builder, n: Backward) -> Gradients:
    return b.Trilu(n.dy, n.optional(1), **n.attributes)


@rule("DepthToSpace")
def _depth_to_space(b: Builder, n: Backward) -> Gradients:
    block = n.attributes["blocksize"]
    if n.attributes.get("mode", "DCR") == "DCR":
        return b.SpaceToDepth(n.dy, blocksize=block)
    batch, channels, height, width = b.sizes(n.x, 4)
    blocks = b.reshape(n.dy, [batch, channels // block**2, height, block, width, block])
    return b.reshape(b.Transpose(blocks, perm=[0, 1, 3, 5, 2, 4]), b.shape(n.x))


@rule("SpaceToDepth")
def _space_to_depth(b: Builder, n: Backward) -> Gradients:
    return b.DepthToSpace(n.dy, **n.attributes)


@rule("Pad", settings=[2])
def _pad(b: Builder, n: Backward) -> Gradients:
    pads, axes = n.input(1), n.optional(3)
    if (mode := n.attributes.get("mode", "constant")) != "constant":
        return _fold_padding(b, n, mode), None, b.zeros(b.shape(n.input(2)), n.x) if n.wants(2) else None
    dx = b.Pad(n.dy, b.Neg(pads), None, axes)
    if not n.wants(2):
        return dx
    border = b.Pad(b.zeros(b.shape(n.x), n.x), pads, 1, axes)
    return dx, None, b.reshape(b.ReduceSum(b.Mul(n.dy, border), keepdims=0), b.shape(n.input(2)))


def _fold_padding(b: Builder, n: Backward, mode: str) -> ir.Value:
    """Padding the numbers 0, 1, 2... the same way tells which cell each padded cell copies."""
    rank, listed = rank_of(n.x), n.optional(3)
    axes = list(range(rank)) if listed is None else from_front(constant_integers(listed, "axes"), rank)
    pads, gradient, shape = b.unpack(n.input(1), 2 * len(axes)), n.dy, b.sizes(n.y, rank)
    for axis, begin, end in zip(axes, pads, pads[len(axes) :], strict=False):
        if begin == 0 and end == 0:
            continue
        shape[axis] = b.size(n.x, axis)
        copied = b.Pad(b.Range(0, b.scalar(shape[axis]), 1), [begin, end], mode=mode)
        gradient = b.op("GatherGrad", b.vector(shape), copied, gradient, domain=MICROSOFT, axis=axis)
    return gradient
