"""Recognises a sigmoid or a softmax that is written as arithmetic."""

from __future__ import annotations

from collections.abc import Collection

import onnx_ir as ir

from onnx_poolgrad.export.layers import stored_source
from onnx_poolgrad.graph import known_values, traits
from onnx_poolgrad.graph.facts import dims_of, is_float, reduced_axes
from onnx_poolgrad.graph.fills import fill_of
from onnx_poolgrad.graph.matching import (
    ANY,
    Match,
    Matcher,
    Operand,
    Pattern,
    made_by,
    number,
    op,
    optional,
    past,
)
from onnx_poolgrad.graph.nodes import attributes, optional_input

_GUARD = 2e-3
"""A bound or a summand up to this size only keeps a probability off 0 or 1."""
_PASSING = {*traits.CASTS, "DequantizeLinear", "Dropout", "Identity"}


def bare(value: ir.Value) -> ir.Value:
    """The value before the nodes that hand it on, in whatever precision."""
    while (node := value.producer()) and node.op_type in _PASSING and value is node.outputs[0]:
        source = node.inputs[0]
        if source is not None and node.op_type == "DequantizeLinear":
            rounding = source.producer()
            source = rounding.inputs[0] if rounding and rounding.op_type == "QuantizeLinear" else None
        if source is None or not is_float(source):
            break
        value = source
    return value


def number_in(value: ir.Value | None) -> float | None:
    """The one number that a constant holds. A stored one counts even if it has been made an input."""
    if value is None:
        return None
    if (array := known_values.constant(value)) is None:
        if made_by(value, "ConstantOfShape"):
            return fill_of(value)
        source = stored_source(value, ["Expand"])
        tensor = None if source is None else source.const_value
        if tensor is None or tensor.size > known_values.LARGEST_TRACKED:
            return None
        array = tensor.numpy()
    return float(array.flat[0]) if array.size and (array == array.flat[0]).all() else None


def is_same(one: ir.Value | None, other: ir.Value | None, depth: int = 4) -> bool:
    """Tracing writes exp(x) twice if the program does."""
    if one is None or other is None:
        return one is other
    if (one := bare(one)) is (other := bare(other)):
        return True
    if (known := known_values.constant_list(one)) is not None:
        return known == known_values.constant_list(other)
    first, second = one.producer(), other.producer()
    if not depth or first is None or second is None or one.index() != other.index():
        return False
    kinds = [(node.op_type, attributes(node), len(node.inputs)) for node in (first, second)]
    pairs = zip(first.inputs, second.inputs, strict=False)
    return kinds[0] == kinds[1] and all(is_same(a, b, depth - 1) for a, b in pairs)


_MATCHER = Matcher(lambda value: bare(value).producer(), number_in, is_same)
match, strip = _MATCHER.match, _MATCHER.strip


def _with_number(op_types: Collection[str], x: Operand, constant: Operand) -> Pattern:
    def keeps_rank(node: ir.Node) -> bool:
        other, held = sorted(node.inputs, key=lambda value: number_in(value) is not None)
        return len(dims_of(held)) <= len(dims_of(other))

    return op(op_types, x, constant, when=keeps_rank)


def _plus_one(x: Operand) -> Pattern:
    return _with_number(("Add", "Sum"), x, 1)


def _times(x: Operand, factor: float) -> Pattern:
    return op.Div(x, 1 / factor) | _with_number(["Mul"], x, factor)


def _minus(x: Operand) -> Pattern:
    return _times(x, -1) | op.Neg(x)


def _inverse(x: Operand) -> Pattern:
    plain = op.Div(1, x) | op.Reciprocal(x) | op.Pow(x, -1)
    return plain | op.Mul(1, plain)


def _quotient(x: Operand, divisor: Operand) -> Pattern:
    return op.Div(x, divisor) | op.Mul(x, _inverse(divisor))


def _reduction(x: Operand, *op_types: str) -> Pattern:
    """One that broadcasts against its source."""

    def keeps_places(found: Match) -> bool:
        node, dims = found.node("total"), dims_of(found["kept"])
        axes, rank = reduced_axes(node), len(dims_of(node.inputs[0]))
        dims = [1] * (rank - len(dims)) + dims
        return bool(axes) and len(dims) == rank and all(dims[axis] == 1 for axis in axes or ())

    kept = optional(("Reshape", "Unsqueeze"), op(op_types, x).named("total")).named("kept")
    return optional(traits.REPEATING, kept).where(keeps_places)


def _log_sum_exp(x: Operand) -> Pattern:
    spelt_out = optional(["Expand"], op.Log(past(GUARDED, _reduction(op.Exp(x), "ReduceSum"))))
    return _reduction(x, "ReduceLogSumExp") | _reduction(op.Exp(x), "ReduceLogSum") | spelt_out


def _clips_only_the_ends(clip: ir.Node) -> bool:
    bounds = zip((optional_input(clip, 1), optional_input(clip, 2)), (0.0, 1.0), strict=True)
    low, high = (default if bound is None else number_in(bound) for bound, default in bounds)
    return low is not None and high is not None and low <= _GUARD and high >= 1 - _GUARD


GUARDED = (
    op.Clip("x", when=_clips_only_the_ends)
    | _with_number(("Add", "Max"), "x", number(lambda low: abs(low) <= _GUARD))
    | _with_number(["Min"], "x", number(lambda high: abs(high - 1) <= _GUARD))
)
"""A positive "x" with the Clip or the epsilon that keeps its logarithm finite."""
COMPLEMENT = op.Sub(1, "x") | _plus_one(_minus("x"))
LOG_SIGMOID = _minus(op.Softplus(_minus("x"))) | op.Sub("x", op.Softplus("x"))

SIGMOIDS = [
    (_inverse(_plus_one(op.Exp(op.Neg("x")))), 1),
    (_inverse(_plus_one(op.Exp("x"))), -1),
    (_quotient("power", _plus_one(op.Exp("x").named("power"))), 1),
    (_times(_plus_one(op.Tanh("x")), 0.5) | _with_number(["Add"], _times(op.Tanh("x"), 0.5), 0.5), 2),
]
"""Each with the c for which it is sigmoid(c * x)."""
_AS_A_NORM = op.Abs("x") | op.Pow("x", 1)
"""What PyTorch's older exporter writes around the sum of a 1-norm."""
_TOTAL = past(_AS_A_NORM, _reduction(past(_AS_A_NORM, "x"), "ReduceSum", "ReduceL1"))
NORMALISED = _quotient("x", optional(["Expand"], past(GUARDED, _TOTAL)))
_IS_ZERO = op.Cast(op.Not("sum")).named("is_zero")
EVEN_IF_ZERO = op.Div(op.Add("x", "is_zero"), op.Add(_TOTAL.named("sum"), op.Mul(_IS_ZERO, ANY)))
"""NORMALISED as skl2onnx writes it, with equal shares where all are 0."""
LOG_NORMALISED = op.Sub("x", _log_sum_exp("x") | op.Add("shift", _log_sum_exp(op.Sub("x", "shift"))))
_LESS_MAXIMUM = op.Sub("x", _reduction("x", "ReduceMax"))


def axes_of(found: Match) -> list[int]:
    """Those of the sum in NORMALISED, x / sum(x), or in LOG_NORMALISED, x - log(sum(exp(x)))."""
    return reduced_axes(found.node("total")) or []


def without_maximum(value: ir.Value, axes: list[int]) -> ir.Value:
    """The x of x - max(x), which has the same softmax."""
    most = match(_LESS_MAXIMUM, value)
    return most["x"] if most and set(axes) <= set(axes_of(most)) else value
