"""The experimental operators of opsets before 10, which ONNX has dropped and onnxruntime still runs."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import onnx_ir as ir

from onnx_poolgrad.errors import ModelError
from onnx_poolgrad.graph.builder import Builder

_END = 2**62


def _crop(b: Builder, x: ir.Value, *, border: Sequence[int], scale: Sequence[int] = ()) -> ir.Value:
    """`scale` is the result's height and width."""
    if len(border) != 4 or len(scale) not in (0, 2):
        raise ModelError("it needs four numbers in border, and none or two in scale")
    left, top, right, bottom = border
    ends = [top + scale[0], left + scale[1]] if scale else [-bottom or _END, -right or _END]
    return b.Slice(x, [top, left], ends, [2, 3])


def _image_scaler(b: Builder, x: ir.Value, *, scale: float = 1, bias: Sequence[float] = ()) -> ir.Value:
    scaled = b.Mul(x, scale)
    return b.Add(scaled, [[[shift]] for shift in bias]) if bias else scaled


def _standardised(
    b: Builder, x: ir.Value, *, across_channels: int = 0, normalize_variance: int = 1
) -> ir.Value:
    axes = [0, 1, 2, 3] if across_channels else [0, 2, 3]
    if normalize_variance:
        return b.MeanVarianceNormalization(x, axes=axes)
    return b.Sub(x, b.reduce("ReduceMean", x, axes, keepdims=True))


EXPERIMENTAL: dict[str, Callable[..., ir.Value]] = {
    "Affine": lambda b, x, *, alpha=1.0, beta=0.0: b.Add(b.Mul(x, alpha), beta),
    "Crop": _crop,
    "DynamicSlice": lambda b, x, starts, ends, axes=None: b.Slice(x, starts, ends, axes),
    "ImageScaler": _image_scaler,
    "MeanVarianceNormalization": _standardised,
    "ParametricSoftplus": lambda b, x, *, alpha, beta: b.Mul(b.Softplus(b.Mul(x, beta)), alpha),
    "Scale": lambda b, x, *, scale=1.0: b.Mul(x, scale),
    "ScaledTanh": lambda b, x, *, alpha, beta: b.Mul(b.Tanh(b.Mul(x, beta)), alpha),
}
