"""Item-by-item arithmetic. The driver sums over broadcast axes."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import onnx_ir as ir

from onnx_poolgrad.autodiff.broadcasting import unbroadcast
from onnx_poolgrad.autodiff.registry import Backward, Gradients, rule, rules
from onnx_poolgrad.autodiff.rules.common import comparable, drop, keep, scaled
from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.matching import single_number

# PyTorch gives these no gradient at 0, where the nodes that spell them out have an infinite one.
_NORMS = ("linalg_vector_norm", "_cdist_forward", "_pdist_forward", "std", "std.correction")


rules(
    {"broadcasts": True},
    **dict.fromkeys(("Add", "Sum"), lambda b, n: [n.dy] * len(n.inputs)),
    Mean=lambda b, n: [scaled(b, n.dy, 1 / len(n.inputs))] * len(n.inputs),
    Sub=lambda b, n: (n.dy, _negated(b, n.dy, n.input(1))),
    Where=lambda b, n: (None, keep(b, n.x, n.dy), drop(b, n.x, n.dy)),
)


@rule("Mul", broadcasts=True)
def _multiply(b: Builder, n: Backward) -> Gradients:
    if n.x is n.input(1):
        return [b.Mul(n.dy, n.x)] * 2
    return b.Mul(n.dy, n.input(1)), b.Mul(n.dy, n.x)


@rule("Div", broadcasts=True)
def _divide(b: Builder, n: Backward) -> Gradients:
    quotient = b.Div(n.dy, n.input(1))
    return quotient, _negated(b, b.Mul(quotient, n.y), n.input(1)) if n.wants(1) else None


@rule("Mod", broadcasts=True, settings=[1])
def _remainder(b: Builder, n: Backward) -> Gradients:
    times = b.Round(b.Div(b.Sub(n.x, n.y), n.input(1)))
    return n.dy, _negated(b, b.Mul(n.dy, times), n.input(1))


def _negated(b: Builder, gradient: ir.Value, x: ir.Value) -> ir.Value:
    """Sums first, which leaves less to negate."""
    return b.Neg(unbroadcast(b, gradient, x))


@rule("Pow", broadcasts=True, settings=[1])
def _power(b: Builder, n: Backward) -> Gradients:
    x, exponent = n.x, n.input(1)
    dx = _power_base(b, n.dy, x, b.cast_like(exponent, x)) if n.wants(0) else None
    if dx is not None and n.call.function in _NORMS:
        dx = drop(b, b.Equal(x, 0), dx)
    if not n.wants(1):
        return [dx]
    flat = b.And(b.Equal(x, 0), b.GreaterOrEqual(exponent, 0))
    return dx, b.cast_like(b.Mul(n.dy, drop(b, flat, b.Mul(n.y, b.Log(x)))), exponent)


def _power_base(b: Builder, dy: ir.Value, x: ir.Value, exponent: ir.Value) -> ir.Value:
    known = single_number(exponent)
    if known == 1:
        return dy
    lowered = x if known == 2 else b.Pow(x, b.Sub(exponent, 1))
    gradient = b.Mul(dy, b.Mul(lowered, exponent))
    return gradient if known else drop(b, b.Equal(exponent, 0), gradient)


@rule("Max", "Min", broadcasts=True)
def _extreme(b: Builder, n: Backward) -> Gradients:
    """Inputs that tie share the gradient, but clamp's bounds leave all of it to the input."""
    loses = "Less" if n.node.op_type == "Max" else "Greater"
    operands = [comparable(b, n.input(index)) for index in range(len(n.inputs))]
    # Not against the result: a compiler may compute an input again, with other last bits.
    rivals = [operands[:index] + operands[index + 1 :] or operands for index in range(len(operands))]
    bests = [b.op(n.node.op_type, *others) if others[1:] else others[0] for others in rivals]
    losers = [b.op(loses, x, best) for x, best in zip(operands, bests, strict=True)]
    if n.call.function.startswith("clamp") and len(losers) == 2:
        return drop(b, losers[0], n.dy), keep(b, losers[0], n.dy)
    winners = functools.reduce(b.Add, [b.cast_like(b.Not(lost), n.y) for lost in losers])
    share = b.Div(n.dy, winners)
    return [drop(b, lost, share) for lost in losers]


@rule("Cast", "CastLike", inert=[1])
def _cast(b: Builder, n: Backward) -> Gradients:
    return b.cast_like(n.dy, n.x)


@rule("Range", settings=[0, 2], inert=[1], broadcasts=True)
def _range(b: Builder, n: Backward) -> Gradients:
    return n.dy, None, b.Mul(n.dy, b.cast_like(b.Range(0, b.Size(n.dy), 1), n.dy))


def _one_minus_square(b: Builder, x: ir.Value) -> ir.Value:
    return b.Mul(b.Sub(1, x), b.Add(x, 1))


_Unary = Callable[[Builder, ir.Value, ir.Value, ir.Value], ir.Value]

_UNARY: dict[str, _Unary] = {
    "Abs": lambda b, dy, x, y: b.Mul(dy, b.Sign(x)),
    "Acos": lambda b, dy, x, y: b.Neg(b.Div(dy, b.Sqrt(_one_minus_square(b, x)))),
    "Acosh": lambda b, dy, x, y: b.Div(dy, b.Sqrt(b.Sub(b.Mul(x, x), 1))),
    "Asin": lambda b, dy, x, y: b.Div(dy, b.Sqrt(_one_minus_square(b, x))),
    "Asinh": lambda b, dy, x, y: b.Div(dy, b.Sqrt(b.Add(b.Mul(x, x), 1))),
    "Atan": lambda b, dy, x, y: b.Div(dy, b.Add(b.Mul(x, x), 1)),
    "Atanh": lambda b, dy, x, y: b.Div(dy, _one_minus_square(b, x)),
    "Cos": lambda b, dy, x, y: b.Mul(dy, b.Neg(b.Sin(x))),
    "Cosh": lambda b, dy, x, y: b.Mul(dy, b.Sinh(x)),
    "Erf": lambda b, dy, x, y: b.Mul(dy, b.Exp(b.Sub(math.log(2 / math.sqrt(math.pi)), b.Mul(x, x)))),
    "Exp": lambda b, dy, x, y: b.Mul(dy, y),
    "Expm1": lambda b, dy, x, y: b.Mul(dy, b.Exp(x)),
    "Log1p": lambda b, dy, x, y: b.Div(dy, b.Add(x, 1)),
    "Log": lambda b, dy, x, y: b.Div(dy, x),
    "Neg": lambda b, dy, x, y: b.Neg(dy),
    "Reciprocal": lambda b, dy, x, y: b.Neg(b.Mul(dy, b.Mul(y, y))),
    "Sin": lambda b, dy, x, y: b.Mul(dy, b.Cos(x)),
    "Sinh": lambda b, dy, x, y: b.Mul(dy, b.Cosh(x)),
    "Sqrt": lambda b, dy, x, y: b.Div(dy, b.Add(y, y)),
    "Tan": lambda b, dy, x, y: b.Mul(dy, b.Add(b.Mul(y, y), 1)),
}


@rule(*_UNARY)
def _unary(b: Builder, n: Backward) -> Gradients:
    dx = _UNARY[n.node.op_type](b, n.dy, n.x, n.y)
    return drop(b, b.Equal(n.x, 0), dx) if n.call.function in _NORMS else dx
