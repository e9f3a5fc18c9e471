"""Ops that only move items. Each is linear, so its gradient is its transpose."""

from __future__ import annotations

from onnx_poolgrad.autodiff.registry import Backward, Gradients, rule, rules
from onnx_poolgrad.graph.builder import Builder, Size
from onnx_poolgrad.graph.traits import RESHAPING
from onnx_poolgrad.operators.indexing import slice_gradient, space_to_depth


@rule("Identity", sequences=True)
@rule("Expand", broadcasts=True)
def _identity(b: Builder, n: Backward) -> Gradients:
    return n.dy


rules(
    **dict.fromkeys(RESHAPING, lambda b, n: b.reshape(n.dy, b.shape(n.x))),
    **dict.fromkeys(("ReverseSequence", "Trilu"), lambda b, n: b.copy(n.node, n.dy, *n.inputs[1:])),
    Slice=lambda b, n: slice_gradient(b, n.dy, b.shape(n.x), n.input(1), n.input(2), *n.inputs[3:]),
    SpaceToDepth=lambda b, n: b.DepthToSpace(n.dy, **n.attributes),
)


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


@rule("Tile")
def _tile(b: Builder, n: Backward) -> Gradients:
    sizes = b.sizes(n.x)
    shape: list[Size] = []
    for copies, size in zip(b.unpack(n.input(1), len(sizes)), sizes, strict=True):
        shape += [copies, size]
    return b.reduce("ReduceSum", b.reshape(n.dy, shape), range(0, len(shape), 2))


@rule("DepthToSpace")
def _depth_to_space(b: Builder, n: Backward) -> Gradients:
    block = n.attributes["blocksize"]
    if n.attributes.get("mode", "DCR") == "DCR":
        return b.SpaceToDepth(n.dy, blocksize=block)
    return b.shaped_like(space_to_depth(b, n.dy, blocksize=block, mode="CRD"), n.x)
