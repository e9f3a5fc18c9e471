"""Steps that rules of several families share."""

from __future__ import annotations

from collections.abc import Iterable

import onnx_ir as ir

from onnx_poolgrad.errors import ModelError
from onnx_poolgrad.graph.builder import Builder, Size


def keep(b: Builder, condition: ir.Value, gradient: ir.Value) -> ir.Value:
    """Zero where the condition fails. A product with a mask would turn an infinite gradient into NaN."""
    return b.Where(condition, gradient, 0)


def drop(b: Builder, condition: ir.Value, gradient: ir.Value) -> ir.Value:
    """Zero where the condition holds."""
    return b.Where(condition, 0, gradient)


def comparable(b: Builder, x: ir.Value) -> ir.Value:
    """A half type as float32, in which a rule must redo any result that it compares with its input.

    onnxruntime runs chains of half-precision nodes in float32, and rounds only what leaves the chain. So a
    stored output need not equal the input that it was picked from.
    """
    return b.cast(x, ir.DataType.FLOAT) if x.dtype in (ir.DataType.FLOAT16, ir.DataType.BFLOAT16) else x


def scaled(b: Builder, x: ir.Value, factor: float) -> ir.Value:
    return x if factor == 1 else b.Mul(x, factor)


def plus(b: Builder, x: ir.Value, term: ir.Value | None) -> ir.Value:
    """For an optional term that broadcasts to X's shape."""
    return x if term is None else b.shaped_like(b.Add(x, term), x)


def is_diagonal(b: Builder, size: Size) -> ir.Value:
    """A square of booleans."""
    cells = b.arange(size)
    return b.Equal(b.Unsqueeze(cells, [1]), cells)


def mean_share(b: Builder, dy: ir.Value, count: ir.Value) -> ir.Value:
    """dy / count, for an integer count that may be too large for the half types."""
    if dy.dtype not in (ir.DataType.FLOAT16, ir.DataType.BFLOAT16):
        return b.Div(dy, b.cast_like(count, dy))
    return b.cast_like(mean_share(b, b.cast(dy, ir.DataType.FLOAT), count), dy)


def from_front(axes: Iterable[int], rank: int) -> list[int]:
    """Axes without negative numbers."""
    listed = list(axes)
    if any(not -rank <= axis < rank for axis in listed):
        raise ModelError(f"its axes {listed} do not fit a tensor of rank {rank}")
    return [axis % rank for axis in listed]


def norm_slope(b: Builder, x: ir.Value, p: int) -> ir.Value:
    """sign(x) |x|^(p-1): the part of a p-norm's derivative that depends on the item."""
    if p == 2:
        return x
    return b.Sign(x) if p == 1 else b.Mul(b.Sign(x), b.Pow(b.Abs(x), b.constant_like(p - 1, x)))


def over_norm(b: Builder, dy: ir.Value, norm: ir.Value, p: int) -> ir.Value:
    """dy / norm^(p-1), the other part. A norm of zero passes no gradient."""
    if p == 1:
        return dy
    power = norm if p == 2 else b.Pow(norm, b.constant_like(p - 1, norm))
    return drop(b, b.Equal(power, 0), b.Div(dy, power))
