"""Sums a gradient over the axes along which its value was broadcast."""

from __future__ import annotations

import onnx_ir as ir

from onnx_poolgrad.autodiff.shared_sizes import doubtful_sizes
from onnx_poolgrad.graph.builder import Builder, Size
from onnx_poolgrad.graph.facts import fact_of


def unbroadcast(b: Builder, gradient: ir.Value, x: ir.Value) -> ir.Value:
    """The gradient in X's shape. It costs nothing where the two are known to agree."""
    wide, narrow = fact_of(gradient).dims, fact_of(x).dims
    if wide is None or narrow is None:
        return b.shaped_like(for_any_shapes(b, gradient, x), x)
    lead = len(wide) - len(narrow)
    if lead < 0:
        return gradient  # No broadcast gives this; the driver reports it.
    pairs = list(enumerate(zip(wide, [*[1] * lead, *narrow], strict=True)))
    summed = [axis for axis, (w, n) in pairs if n == 1 and w != 1]
    unsure = {None, *doubtful_sizes(x)}
    doubtful = [
        axis for axis, (w, n) in pairs if not isinstance(n, int) and w != 1 and (w != n or n in unsure)
    ]
    if doubtful:
        return b.shaped_like(_for_unknown_sizes(b, gradient, x, summed, doubtful), x)
    if all(axis < lead for axis in summed):
        return b.reduce("ReduceSum", gradient, range(lead))
    # Summing the axes of size 1 too lets runtimes merge neighbouring axes.
    kept = b.reduce("ReduceSum", gradient, [axis for axis, (_, n) in pairs if n == 1], keepdims=True)
    return b.Squeeze(kept, list(range(lead))) if lead else kept


def _for_unknown_sizes(
    b: Builder, gradient: ir.Value, x: ir.Value, summed: list[int], doubtful: list[int]
) -> ir.Value:
    """Parts each doubtful axis into [copies, X's size], one of which is 1 when the graph runs.

    So the summed axes are constants, which more engines accept than axes chosen at run time.
    """
    wide = b.sizes(gradient)
    narrow: list[Size] = [*[1] * (len(wide) - len(b.sizes(x))), *b.sizes(x)]
    shape: list[Size] = []
    axes = []
    for axis, size in enumerate(wide):
        if axis in summed or axis in doubtful:
            axes.append(len(shape))
        if axis in doubtful:
            shape += [size - narrow[axis] + 1, narrow[axis]]
        else:
            shape.append(size)
    return b.reshape(b.reduce("ReduceSum", b.reshape(gradient, shape), axes), b.shape(x))


def for_any_shapes(b: Builder, gradient: ir.Value, x: ir.Value) -> ir.Value:
    """`unbroadcast` that trusts no size, and finds the axes as the graph runs."""
    if x.shape is not None and len(x.shape) == 0:
        return b.ReduceSum(gradient, keepdims=0)
    axes = stretched_axes(b, b.shape(x), b.shape(gradient))
    return b.reshape(b.ReduceSum(gradient, axes, noop_with_empty_axes=1), b.shape(x))


def stretched_axes(b: Builder, shape: ir.Value, other: ir.Value) -> ir.Value:
    """The axes of a broadcast result along which a tensor of `shape` was repeated, or had size 1 anyway."""
    rank = b.size(shape, 0)
    missing = b.maximum(b.size(other, 0) - rank, 0)
    aligned = b.Concat(b.Expand(b.constant([1]), [missing]), shape, axis=0)
    return b.Reshape(b.NonZero(b.Equal(aligned, 1)), [-1])
