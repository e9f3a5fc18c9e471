"""Ops that only move items. Each is linear, so its gradient is its transpose."""

from __future__ import annotations

from onnx_poolgrad.autodiff.registry import Backward, Gradients, rule
from onnx_poolgrad.graph.builder import Builder, Size
from onnx_poolgrad.operators.indexing import slice_gradient


@rule("Identity", sequences=True)
@rule("Expand", broadcasts=True)
def _identity(b: Builder, n: Backward) -> Gradients:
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
    return slice_gradient(b, n.dy, b.shape(n.x), n.input(1), n.input(2), *n.inputs[3:])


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


@rule("ReverseSequence")
def _reverse(b: Builder, n: Backward) -> Gradients:
    return b.ReverseSequence(n.dy, n.input(1), **n.attributes)
