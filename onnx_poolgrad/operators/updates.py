"""The optimizers' arithmetic for one weight, which is PyTorch's."""

from __future__ import annotations

import onnx_ir as ir

from onnx_poolgrad.builder import Builder


def adamw_update(
    b: Builder, weight: ir.Value, gradient: ir.Value, *moments_and_factors: ir.Value
) -> list[ir.Value]:
    """The next weight and moments. Each rate is 1 - beta; the step size and eps hold the bias corrections."""
    mean, square, mean_rate, square_rate, retained, step_size, eps = moments_and_factors
    mean = b.Add(b.Mul(mean, b.Sub(1, mean_rate)), b.Mul(gradient, mean_rate))
    square = b.Add(b.Mul(square, b.Sub(1, square_rate)), b.Mul(b.Mul(gradient, square_rate), gradient))
    change = b.Mul(b.Div(mean, b.Add(b.Sqrt(square), eps)), step_size)
    return [b.Sub(b.Mul(weight, retained), change), mean, square]
