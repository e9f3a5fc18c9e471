"""Spells a float32 element-wise node in the steps that Elementwise has."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from onnx_poolgrad.graph import traits
from onnx_poolgrad.graph.domains import DOMAIN
from onnx_poolgrad.graph.nodes import attributes, is_absent
from onnx_poolgrad.operators.elementwise import BINARY, UNARY, bits_of

_LARGEST = float(np.finfo(np.float32).max)


class Term(NamedTuple):
    step: str
    operands: tuple[Term | ir.Value, ...] = ()
    bits: int | None = None


Operand = Term | ir.Value
_Spelling = Callable[..., Operand | None]


def constant(number: float) -> Term:
    return Term("Constant", (), bits_of(number))


def _t(step: str, *operands: Operand | float, number: float | None = None) -> Term:
    given = tuple(x if isinstance(x, Term | ir.Value) else constant(x) for x in operands)
    return Term(step, given, None if number is None else bits_of(number))


def _not(x: Operand) -> Term:
    return _t("Equal", x, 0)


def _clip(x: Operand, low: Operand | float | None = None, high: Operand | float | None = None) -> Operand:
    return _t("Min", _t("Max", x, -_LARGEST if low is None else low), _LARGEST if high is None else high)


def _power(x: Operand, exponent: Operand) -> Term | None:
    square = _t("Mul", x, x)
    forms: dict[Operand, Term] = {constant(2): square, constant(3): _t("Mul", square, x)}
    return _t("Reciprocal", x) if exponent == constant(-1) else forms.get(exponent)


def _elu(x: Operand, alpha: float = 1.0, width: float = 1.0) -> Term:
    below = _t("Mul", _t("Sub", _t("Exp", x if width == 1 else _t("Div", x, width)), 1), alpha)
    return _t("Where", _t("GreaterOrEqual", x, 0), x, below)


def _leaky(x: Operand, slope: Operand | float) -> Term:
    return _t("Where", _t("Greater", x, 0), x, _t("Mul", x, slope))


def _folded(step: str) -> _Spelling:
    return lambda *operands: functools.reduce(functools.partial(_t, step), operands)


_SPELLINGS: dict[str, _Spelling] = {
    **{name: functools.partial(_t, name) for name in UNARY if name not in traits.VIEWS},
    **{name: _folded(name) for name in BINARY},
    "And": _folded("Mul"),
    "Cast": lambda x, **_: x,
    "Ceil": lambda x: _t("Neg", _t("Floor", _t("Neg", x))),
    "Celu": lambda x, alpha=1.0: _elu(x, alpha, alpha) if alpha > 0 else None,
    "Clip": _clip,
    "Elu": _elu,
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: _clip(_t("Add", _t("Mul", x, alpha), beta), 0, 1),
    "IsNaN": lambda x: _not(_t("Equal", x, x)),
    "LeakyRelu": lambda x, alpha=0.01: _leaky(x, alpha),
    "Less": lambda x, y: _t("Greater", y, x),
    "LessOrEqual": lambda x, y: _t("GreaterOrEqual", y, x),
    "Not": _not,
    "Or": _folded("Max"),
    "Pow": _power,
    "PRelu": _leaky,
    "Selu": lambda x, alpha=1.6732632423543772, gamma=1.0507009873554805: _t("Mul", _elu(x, alpha), gamma),
    "Softsign": lambda x: _t("Div", x, _t("Add", _t("Abs", x), 1)),
    "ThresholdedRelu": lambda x, alpha=1.0: _t("Where", _t("Greater", x, alpha), x, 0),
    "Where": functools.partial(_t, "Where"),
    "Xor": lambda x, y: _not(_t("Equal", x, y)),
}
_ACTIVATIONS = ("Activation", "ActivationGrad")


def has_terms(node: ir.Node) -> bool:
    if node.op_type not in (_ACTIVATIONS if node.domain == DOMAIN else () if node.domain else _SPELLINGS):
        return False
    values = filter(None, (*node.inputs, *node.outputs))
    if node.op_type == "Cast":
        return [x.dtype for x in values] == [ir.DataType.BOOL, ir.DataType.FLOAT]
    return all(x.dtype in (ir.DataType.FLOAT, ir.DataType.BOOL) and x.shape is not None for x in values)


def term_of(node: ir.Node, operand_for: Callable[[ir.Value], Operand]) -> Term | None:
    """The first output of a node that `has_terms`. None if its settings have no form."""
    if node.domain == DOMAIN:
        present = [operand_for(x) for x in node.inputs if x is not None and not is_absent(x)]
        has_gate = len(present) == len(node.inputs)
        return _activation(node.op_type, present, has_gate, **attributes(node)) if present else None
    term = _SPELLINGS[node.op_type](*(x and operand_for(x) for x in node.inputs), **attributes(node))
    return term if isinstance(term, Term) else None


def _activation(
    op_type: str,
    operands: list[Operand],
    has_gate: bool,
    activation: str = "none",
    alpha: float = 1.0,
    **_: Any,
) -> Term | None:
    """A gated gradient stays as it is: its own kernel gets both results from one exponential."""
    if not has_gate:
        return _t(f"{op_type}:{activation}", *operands, number=alpha)
    if op_type == "ActivationGrad":
        return None
    return _t("Mul", _t(f"{op_type}:{activation}", operands[0], number=alpha), operands[1])


def parts_of(term: Operand) -> list[Operand]:
    """The term and all that it is made of, each once and after its operands."""
    found: dict[Operand, None] = {}

    def visit(part: Operand) -> None:
        if part not in found:
            for operand in part.operands if isinstance(part, Term) else ():
                visit(operand)
            found[part] = None

    visit(term)
    return list(found)
