"""The activations of a recurrent cell, and their slopes, in operators that every float type has."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import onnx_ir as ir

from onnx_poolgrad.graph.builder import Builder

PARAMETERS: Mapping[str, tuple[float | None, ...]] = {
    "Sigmoid": (),
    "Tanh": (),
    "Relu": (),
    "Affine": (None, None),
    "LeakyRelu": (0.01,),
    "ThresholdedRelu": (None,),
    "ScaledTanh": (None, None),
    "HardSigmoid": (0.2, 0.5),
    "Elu": (1.0,),
    "Softsign": (),
    "Softplus": (),
}
"""Each activation's alpha and beta, if it has them: the default, or None where runtimes differ."""

ROLES = ("f", "g", "h")
"""ONNX's names for a cell's activations."""


class Curve(NamedTuple):
    name: str
    alpha: float
    beta: float
    clip: float
    """Bounds the argument, unless it is 0."""

    @classmethod
    def of(cls, given: Mapping[str, Any], role: str) -> Curve:
        name = given.get(role, "Sigmoid" if role == "f" else "Tanh")
        clip = 0.0 if role == "h" else given.get("clip", 0.0)
        return cls(name, given.get(f"{role}_alpha", 0.0), given.get(f"{role}_beta", 0.0), clip)

    def __call__(self, b: Builder, x: ir.Value) -> ir.Value:
        name, alpha, beta, _ = self
        x = b.Clip(x, -self.clip, self.clip) if self.clip else x
        if name in ("Affine", "HardSigmoid"):
            line = b.Add(b.Mul(x, alpha), beta)
            return line if name == "Affine" else b.Clip(line, 0, 1)
        if name == "LeakyRelu":
            return b.Where(b.Less(x, 0), b.Mul(x, alpha), x)
        if name == "ThresholdedRelu":
            return b.Where(b.LessOrEqual(x, alpha), 0, x)
        if name == "ScaledTanh":
            return b.Mul(b.Tanh(b.Mul(x, beta)), alpha)
        if name == "Elu":
            return b.Where(b.Less(x, 0), b.Mul(b.Sub(b.Exp(x), 1), alpha), x)
        if name == "Softsign":
            return b.Div(x, b.Add(b.Abs(x), 1))
        return b.op(name, x)

    def back(self, b: Builder, dy: ir.Value, x: ir.Value, y: ir.Value) -> ir.Value:
        """The gradient of X, where Y is the curve's value."""
        dx = self._unbounded_back(b, dy, x, y)
        return b.Where(b.Greater(b.Abs(x), self.clip), 0, dx) if self.clip else dx

    def _unbounded_back(self, b: Builder, dy: ir.Value, x: ir.Value, y: ir.Value) -> ir.Value:
        name, alpha, beta, _ = self
        if name == "Sigmoid":
            return b.Mul(dy, b.Mul(y, b.Sub(1, y)))
        if name == "Tanh":
            return b.Mul(dy, b.Sub(1, b.Mul(y, y)))
        if name in ("Relu", "ThresholdedRelu"):
            return b.Where(b.Greater(x, 0 if name == "Relu" else alpha), dy, 0)
        if name == "Affine":
            return b.Mul(dy, alpha)
        if name == "LeakyRelu":
            return b.Where(b.Greater(x, 0), dy, b.Mul(dy, alpha))
        if name == "ScaledTanh":
            plain = b.Tanh(b.Mul(x, beta))
            return b.Mul(b.Mul(dy, alpha * beta), b.Sub(1, b.Mul(plain, plain)))
        if name == "HardSigmoid":
            return b.Where(b.And(b.Greater(y, 0), b.Less(y, 1)), b.Mul(dy, alpha), 0)
        if name == "Elu":
            return b.Where(b.Greater(x, 0), dy, b.Mul(dy, b.Add(y, alpha)))
        if name == "Softsign":
            rest = b.Add(b.Abs(x), 1)
            return b.Div(dy, b.Mul(rest, rest))
        return b.Mul(dy, b.Sigmoid(x))
