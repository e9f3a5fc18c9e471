"""DeformConv: a product with cells that are read at moved places."""

from __future__ import annotations

import onnx_ir as ir

from onnx_poolgrad.autodiff.registry import Forward
from onnx_poolgrad.autodiff.rules.composite import defines
from onnx_poolgrad.graph.builder import Builder, Size, product
from onnx_poolgrad.operators.convolution.substitutes import filtered_columns
from onnx_poolgrad.operators.sampling import interpolated


@defines("DeformConv")
def _deformable(b: Builder, n: Forward) -> list[ir.Value]:
    (batch, channels, *spatial), kernel = b.sizes(n.x), b.sizes(n.input(1))[2:]
    counts, rank = b.sizes(n.input(2))[2:], len(spatial)
    moved, samples = n.attributes.get("offset_group", 1), product(kernel) * product(counts)
    x = b.reshape(n.x, [batch, moved, channels // moved, product(spatial)])
    offsets = b.reshape(n.input(2), [batch * moved, product(kernel), rank, product(counts)])
    offsets = b.widened(offsets)
    places = []
    for axis in range(rank):
        start = b.cast_like(_unmoved_places(b, n, axis, kernel, counts), offsets)
        places.append(b.reshape(b.Add(b.Gather(offsets, axis, axis=2), start), [batch, moved, 1, samples]))
    columns = interpolated(b, x, spatial, places, [batch, moved, channels // moved, samples], {})
    if (mask := n.optional(4)) is not None:
        columns = b.Mul(columns, b.reshape(mask, [batch, moved, 1, samples]))
    return [filtered_columns(b, n.node, columns, counts, n.optional(3))]


def _unmoved_places(b: Builder, n: Forward, axis: int, kernel: list[Size], counts: list[Size]) -> ir.Value:
    """Where each tap of each window lies on one axis, as [taps, windows]."""

    def along(sizes: list[Size], steps: str) -> ir.Value:
        numbers = b.Div(b.arange(product(sizes)), product(sizes[axis + 1 :]))
        return b.Mul(b.Mod(numbers, sizes[axis]), n.attributes.get(steps, [1] * len(sizes))[axis])

    pad = n.attributes.get("pads", [0] * len(kernel))[axis]
    return b.Add(b.Unsqueeze(along(kernel, "dilations"), [1]), b.Sub(along(counts, "strides"), pad))
