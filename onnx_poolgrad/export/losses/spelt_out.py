"""Recognises a sigmoid or a softmax that is written as arithmetic."""

from __future__ import annotations

from typing import NamedTuple

import onnx_ir as ir

from onnx_poolgrad.export.layers import stored_source
from onnx_poolgrad.graph import known_values
from onnx_poolgrad.graph.facts import dims_of, reduced_axes
from onnx_poolgrad.graph.nodes import attributes, optional_input

_GUARD = 2e-3
"""A bound or a summand up to this size only keeps a probability off 0 or 1."""
_PASSING = ("Cast", "CastLike", "DequantizeLinear", "Dropout", "Identity")


class Reduction(NamedTuple):
    """Broadcasts against its source."""

    source: ir.Value
    axes: list[int]


def bare(value: ir.Value) -> ir.Value:
    """The value before the nodes that hand it on, in whatever precision."""
    while (node := value.producer()) and node.op_type in _PASSING and value is node.outputs[0]:
        source = node.inputs[0]
        if source is not None and node.op_type == "DequantizeLinear":
            rounding = source.producer()
            source = rounding.inputs[0] if rounding and rounding.op_type == "QuantizeLinear" else None
        if source is None or source.dtype is None or not source.dtype.is_floating_point():
            break
        value = source
    return value


def number_in(value: ir.Value | None) -> float | None:
    """The one number that a constant holds. A stored one counts even if it has been made an input."""
    if value is None:
        return None
    if (array := known_values.constant(value)) is None:
        if (node := value.producer()) is not None and node.op_type == "ConstantOfShape":
            return float(attributes(node)["value"].numpy().item()) if "value" in node.attributes else 0.0
        source = stored_source(value, ["Expand"])
        if (
            source is None
            or source.const_value is None
            or source.const_value.size > known_values.LARGEST_TRACKED
        ):
            return None
        array = source.const_value.numpy()
    return float(array.flat[0]) if array.size and (array == array.flat[0]).all() else None


def operands(value: ir.Value | None, *op_types: str) -> list[ir.Value]:
    """The inputs of the node that makes the value, if it is of such a type."""
    node = None if value is None else bare(value).producer()
    if node is None or node.domain or node.op_type not in op_types:
        return []
    return [x for x in node.inputs if x is not None]


def operand(value: ir.Value | None, *op_types: str) -> ir.Value | None:
    return next(iter(operands(value, *op_types)), None)


def with_number(value: ir.Value | None, *op_types: str) -> tuple[ir.Value, float] | None:
    """The two operands of a commutative node that has a constant, which does not widen the other."""
    for x, other in _both_ways(operands(value, *op_types)):
        if (number := number_in(other)) is not None and len(dims_of(other)) <= len(dims_of(x)):
            return x, number
    return None


def scaled(value: ir.Value | None) -> tuple[ir.Value, float] | None:
    """The x and c of c * x."""
    if (pair := operands(value, "Div")) and (divisor := number_in(pair[1])):
        return pair[0], 1 / divisor
    return with_number(value, "Mul")


def unguarded(value: ir.Value) -> ir.Value:
    """A positive value without the Clip or the epsilon that keeps its logarithm finite."""
    while (node := (value := bare(value)).producer()) is not None:
        if node.op_type == "Clip" and (source := node.inputs[0]) is not None:
            bounds = zip((optional_input(node, 1), optional_input(node, 2)), (0.0, 1.0), strict=True)
            low, high = (default if bound is None else number_in(bound) for bound, default in bounds)
            is_guard = low is not None and high is not None and low <= _GUARD and high >= 1 - _GUARD
        elif found := with_number(value, "Add", "Max", "Min"):
            source, is_guard = found[0], abs(found[1] - (node.op_type == "Min")) <= _GUARD
        else:
            break
        if not is_guard:
            break
        value = source
    return value


def complemented(value: ir.Value) -> ir.Value | None:
    """The p of 1 - p."""
    if (pair := operands(value, "Sub")) and number_in(pair[0]) == 1:
        return pair[1]
    negated = _plus_one(value)
    return product[0] if (product := scaled(negated)) and product[1] == -1 else operand(negated, "Neg")


def sigmoid_of(value: ir.Value) -> tuple[ir.Value, float] | None:
    """The x and c for which the value is sigmoid(c * x)."""
    if parts := quotient(value):
        power = _plus_one(parts[1])
        if power is None or (x := operand(power, "Exp")) is None:
            return None
        if parts[0] is not None:
            return (x, 1) if is_same(parts[0], power) else None
        return (negated, 1) if (negated := operand(x, "Neg")) is not None else (x, -1)
    half = None
    if (outer := scaled(value)) and outer[1] == 0.5:
        half = _plus_one(outer[0])
    elif (outer := with_number(value, "Add")) and (inner := scaled(outer[0])) and outer[1] == inner[1] == 0.5:
        half = inner[0]
    return None if (x := operand(half, "Tanh")) is None else (x, 2)


def normalised(value: ir.Value) -> Reduction | None:
    """The sum in x / sum(x)."""
    node = bare(value).producer()
    if node is not None and (x := node.inputs[0] if node.inputs else None) is not None and dims_of(x):
        given = attributes(node)
        if (node.op_type, given.get("norm", given.get("p"))) in (
            ("Normalizer", "L1"),
            ("LpNormalization", 1),
        ):
            return Reduction(x, [given.get("axis", -1) % len(dims_of(x))])
    if (parts := quotient(value)) is None or (x := parts[0]) is None:
        return None
    divisor = _as_if_positive(unguarded(operand(parts[1], "Expand") or parts[1]))
    total = _reduction(divisor, "ReduceSum", "ReduceL1")
    return Reduction(x, total.axes) if total and is_same(x, _as_if_positive(total.source)) else None


def log_normalised(value: ir.Value) -> Reduction | None:
    """The sum in x - log(sum(exp(x)))."""
    pair = operands(value, "Sub")
    total = _log_sum(pair[1]) if pair else None
    return total if total and is_same(pair[0], total.source) else None


def without_maximum(value: ir.Value, axes: list[int]) -> ir.Value:
    """The x of x - max(x), which has the same softmax."""
    pair = operands(value, "Sub")
    most = _reduction(pair[1], "ReduceMax") if pair else None
    return pair[0] if most and set(axes) <= set(most.axes) and is_same(pair[0], most.source) else value


def quotient(value: ir.Value) -> tuple[ir.Value | None, ir.Value] | None:
    """The dividend, which is None for 1, and the divisor."""
    if pair := operands(value, "Div"):
        return None if number_in(pair[0]) == 1 else pair[0], pair[1]
    if (pair := operands(value, "Pow", "Reciprocal")) and (len(pair) == 1 or number_in(pair[1]) == -1):
        return None, pair[0]
    for x, factor in _both_ways(operands(value, "Mul")):
        if not operands(factor, "Mul") and (inverse := quotient(factor)) and inverse[0] is None:
            return None if number_in(x) == 1 else x, inverse[1]
    return None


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


def _as_if_positive(value: ir.Value) -> ir.Value:
    """Without what PyTorch's older exporter writes around the sum of a 1-norm."""
    while (given := operands(value, "Abs", "Pow")) and all(number_in(power) == 1 for power in given[1:]):
        value = given[0]
    return value


def _plus_one(value: ir.Value) -> ir.Value | None:
    found = with_number(value, "Add", "Sum")
    return found[0] if found and found[1] == 1 else None


def _reduction(value: ir.Value, *op_types: str) -> Reduction | None:
    kept = operand(value, "Expand", "Tile") or value
    node = bare(operand(kept, "Reshape", "Unsqueeze") or kept).producer()
    if node is None or node.op_type not in op_types or (source := node.inputs[0]) is None:
        return None
    axes, dims, rank = reduced_axes(node), dims_of(kept), len(dims_of(source))
    dims = [1] * (rank - len(dims)) + dims
    if not axes or len(dims) != rank or any(dims[axis] != 1 for axis in axes):
        return None
    return Reduction(source, axes)


def _log_sum(value: ir.Value, may_be_shifted: bool = True) -> Reduction | None:
    if found := _reduction(value, "ReduceLogSumExp"):
        return found
    inner = operand(operand(value, "Expand") or value, "Log")
    found = _reduction(unguarded(inner), "ReduceSum") if inner else _reduction(value, "ReduceLogSum")
    if found and (x := operand(found.source, "Exp")) is not None:
        return Reduction(x, found.axes)
    for shift, rest in _both_ways(operands(value, "Add") if may_be_shifted else []):
        found = _log_sum(rest, may_be_shifted=False)
        if found and (pair := operands(found.source, "Sub")) and is_same(pair[1], shift):
            return Reduction(pair[0], found.axes)
    return None


def _both_ways(pair: list[ir.Value]) -> list[tuple[ir.Value, ir.Value]]:
    return [(pair[0], pair[1]), (pair[1], pair[0])] if len(pair) == 2 else []
