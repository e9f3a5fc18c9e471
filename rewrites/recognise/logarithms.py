"""Gives exact forms to the logarithms that exporters spell out naively, as they do `logsigmoid`.

onnxruntime's Sigmoid is 0 from -18 down, and its Exp overflows at 89. A Log makes infinities of both.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection

import onnx_ir as ir

from onnx_poolgrad.autodiff.registry import RULES
from onnx_poolgrad.graph import traits
from onnx_poolgrad.graph.builder import Builder, WeightKeepingBuilder
from onnx_poolgrad.graph.editing import become_last, discard
from onnx_poolgrad.graph.facts import fact_of
from onnx_poolgrad.graph.matching import (
    ANY,
    Match,
    Matcher,
    Pattern,
    made_by,
    match,
    number,
    op,
    single_number,
)
from onnx_poolgrad.graph.nodes import attributes, is_used, label, op_key, required_inputs

_PASSING = {*traits.ARITHMETIC, *traits.CASTS, *traits.MOVING, "Clip", "Concat", "Max", "Min", "Neg", "Where"}
_MOST_STEPS = 6
_REWRITTEN = ("Exp", "Log", "Sigmoid", "Softmax")


def _beside_one(pattern: Pattern) -> Pattern:
    """The 1 must not widen the other term."""
    return pattern.named("sum").where(lambda m: fact_of(m["term"]) == fact_of(m["sum"]))


def _one_plus(x: Pattern) -> Pattern:
    return _beside_one(op.Add(1, x.named("term")) | op.Sub(1, op.Neg(x).named("term")))


def _one_minus(x: Pattern) -> Pattern:
    return _beside_one(op.Sub(1, x.named("term")) | op.Add(1, op.Neg(x).named("term")))


def _exponential(x: str) -> Pattern:
    """An Exp, or a constant's power."""
    power = op.Pow(number(lambda base: 0 < base < math.inf).named(f"{x} base"), x).named(f"{x} power")
    return op.Exp(x) | power.where(lambda m: fact_of(m[x]) == fact_of(m[f"{x} power"]))


def _exponent(b: Builder, m: Match, x: str) -> ir.Value:
    return b.Mul(m[x], math.log(m.number(f"{x} base"))) if f"{x} base" in m else m[x]


def _log_add_exp(b: Builder, m: Match) -> ir.Value:
    first, second = _exponent(b, m, "x"), _exponent(b, m, "y")
    # Two equal infinities have no difference.
    gap = b.Where(b.Equal(first, second), 0, b.Neg(b.Abs(b.Sub(first, second))))
    return b.Add(b.Max(first, second), b.Softplus(gap))


_LOGARITHM_OF: list[tuple[Pattern, Callable[[Builder, Match], ir.Value]]] = [
    (op.Softmax("x").named("p"), lambda b, m: b.LogSoftmax(m["x"], **attributes(m.node("p")))),
    (op.Sigmoid("x"), lambda b, m: b.Neg(b.Softplus(b.Neg(m["x"])))),
    (_one_minus(op.Sigmoid("x")), lambda b, m: b.Neg(b.Softplus(m["x"]))),
    (_one_plus(_exponential("x")), lambda b, m: b.Softplus(_exponent(b, m, "x"))),
    (op.Add(_exponential("x"), _exponential("y")), _log_add_exp),
]


def stabilise_logarithms(model: ir.Model, wrt: Collection[ir.Value]) -> None:
    """Takes an inferred forward model. Every value stays, and gradients still pass through those in `wrt`."""
    if any(RULES["", op_type].is_users for op_type in _REWRITTEN):
        return
    matcher = Matcher(functools.partial(_producer, set(wrt)))

    def exact_logarithm(b: Builder, node: ir.Node) -> ir.Value | None:
        for pattern, build in _LOGARITHM_OF:
            if found := matcher.match(pattern, *required_inputs(node, 1)):
                return build(b, found)
        return None

    for op_type, form in (("Log", exact_logarithm), ("Sigmoid", _exact_sigmoid)):
        for node in [node for node in model.graph.all_nodes() if op_key(node) == ("", op_type)]:
            b = WeightKeepingBuilder(model.opset_imports[""], label(node))
            if node.outputs[0].dtype is not None and form(b, node) is not None:
                become_last(node, b)
            discard(b)


def may_be_inexact(node: ir.Node) -> bool:
    """Whether a node of a file as it was read may give other numbers than its exact form does."""
    if op_key(node) == ("", "Sigmoid"):
        return _is_magnified(node.outputs[0], _MOST_STEPS)
    if op_key(node) != ("", "Log"):
        return False
    argument = op(("Exp", "Pow", "Softmax"))
    for _ in range(2):
        argument |= op.Add(argument, ANY) | op(traits.CASTS, argument)
    return match(op.Log(argument), node) is not None


def _producer(wrt: set[ir.Value], value: ir.Value) -> ir.Node | None:
    """Past casts that change nothing."""
    if value in wrt:
        return None
    if (cast := made_by(value, *traits.CASTS)) and (source := cast.inputs[0]) and source.dtype == value.dtype:
        return _producer(wrt, source)
    return value.producer()


def _exact_sigmoid(b: Builder, node: ir.Node) -> ir.Value | None:
    """Slower, but with a small relative error, as log(sigmoid(x) + 1e-12) needs."""
    if node.outputs[0].dtype != ir.DataType.FLOAT or not _is_magnified(node.outputs[0], _MOST_STEPS):
        return None
    return b.Exp(b.Neg(b.Softplus(b.Neg(*node.inputs))))


def _is_magnified(value: ir.Value, steps: int) -> bool:
    """Whether the value soon reaches a function that is infinitely steep at 0."""
    for reader, place in value.uses():
        op_type, results = reader.op_type, list(filter(is_used, reader.outputs))
        if reader.domain or not results:
            continue
        is_root = op_type == "Pow" and not place and (single_number(reader.inputs[1]) or 0) < 1
        if op_type in ("Log", "Reciprocal", "Sqrt") or is_root or (op_type, place) == ("Div", 1):
            return True
        # A gate, as in SiLU, is left for the native kernels.
        is_gate = op_type == "Mul" and (maker := value.producer()) and maker.inputs[0] in reader.inputs
        goes_on = steps and not is_gate and op_type in _PASSING
        if goes_on and any(_is_magnified(y, steps - 1) for y in results):
            return True
    return False
