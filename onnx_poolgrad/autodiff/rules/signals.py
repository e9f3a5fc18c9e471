"""Fourier transforms. The last axis holds a number's real part, and its imaginary part if it has one."""

from __future__ import annotations

import onnx_ir as ir

from onnx_poolgrad.autodiff.registry import Backward, Forward, Gradients, rule
from onnx_poolgrad.autodiff.rules.composite import defines
from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.nodes import rank_of

_INT64 = ir.DataType.INT64


def _transform(b: Builder, x: ir.Value, axis: ir.Value | int, **settings: int) -> ir.Value:
    return b.DFT(x, axis=axis, **settings) if b.opset < 20 else b.DFT(x, None, axis, **settings)


@rule("DFT")
def _fourier(b: Builder, n: Backward) -> Gradients:
    """The transpose of a transform is the opposite one, but for the factor of its length."""
    axis = n.optional(2) or n.attributes.get("axis", 1 if b.opset < 20 else -2)
    rank, is_inverse = rank_of(n.x), bool(n.attributes.get("inverse"))
    place = b.Mod(axis, rank) if isinstance(axis, ir.Value) else b.constant(axis % rank)
    on_axis = b.cast(b.Equal(b.Range(0, rank, 1), place), _INT64)

    def length_of(x: ir.Value) -> ir.Value:
        return b.Gather(b.shape(x), place)

    def grown(x: ir.Value, amounts: ir.Value) -> ir.Value:
        return b.Pad(x, b.Concat([0] * rank, amounts, axis=0))

    given = n.optional(1)
    length = length_of(n.y if is_inverse else n.x) if given is None else b.cast(b.Reshape(given, []), _INT64)
    count = b.cast_like(length, n.dy)
    if not is_inverse:
        dy = grown(n.dy, b.Mul(on_axis, b.Sub(length, length_of(n.y))))
        dx = b.Mul(_transform(b, dy, axis, inverse=1), count)
    elif not n.attributes.get("onesided"):
        dx = b.Div(_transform(b, n.dy, axis), count)
    else:
        # A bin stands for its mirror image too, unless it is its own.
        dx = _transform(b, n.dy, axis, onesided=1)
        bins = b.Range(0, b.Add(b.Div(length, 2), 1), 1)
        copies = b.Sub(2, b.cast_like(b.Equal(b.Mod(b.Mul(bins, 2), length), 0), dx))
        dx = b.Mul(dx, b.Reshape(b.Div(copies, count), b.Sub(1, b.Mul(on_axis, 2))))
    # This cuts off what was padded, the imaginary part of a real signal too, and pads what was cut off.
    return grown(dx, b.Sub(b.shape(n.x), b.Shape(dx)))


@defines("STFT", settings=[2])
def _short_time(b: Builder, n: Forward) -> list[ir.Value]:
    signal, window = b.Unsqueeze(n.x, [2]) if rank_of(n.x) == 2 else n.x, n.optional(2)
    samples = b.size(signal, 1)
    hop, listed = b.as_size(n.input(1)), n.optional(3)
    length = b.as_size(listed) if listed else b.size(window, 0) if window else samples
    starts = b.Range(0, b.scalar(samples - length + 1), hop)
    frames = b.Gather(signal, b.Add(b.Unsqueeze(starts, [1]), b.arange(length)), axis=1)
    if window is not None:
        frames = b.shaped_like(b.Mul(frames, b.Unsqueeze(window, [1])), frames)
    return [_transform(b, frames, 2, onesided=n.attributes.get("onesided", 1))]
