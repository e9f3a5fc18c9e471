"""The hash behind seeded masks and noise, with the same values, on a device whose integers have 32 bits."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

import onnx_ir as ir

from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.editing import Replacement
from onnx_poolgrad.graph.matching import match, op
from onnx_poolgrad.graph.nodes import required_inputs
from onnx_poolgrad.operators.dropout import PRIME
from onnx_poolgrad.rewrites.lower.devices import ranges
from onnx_poolgrad.rewrites.lower.devices.retyping import INT32, INT64, narrowed

# A product that fits an int32 has been given that type already.
_STEP = op.Mod(op.Add(op.Mul("x", "y"), "z") | op.Add("x", "z"), PRIME)


def in_32_bits(b: Builder, node: ir.Node) -> Replacement | None:
    """(x * y + z) mod 2**31 - 1, where the product needs 62 bits."""
    if node.outputs[0].dtype != INT64 or not (found := match(_STEP, node)):
        return None
    operands = [found[name] for name in "xyz" if name in found]
    if not all(ranges.of(value).within(ranges.Range(0, PRIME - 1)) for value in operands):
        return None
    unsigned = {value: b.cast(narrowed(b, value), ir.DataType.UINT32) for value in dict.fromkeys(operands)}
    *factors, addend = (unsigned[value] for value in operands)
    product = factors[0] if len(factors) == 1 else _reduced(b, _folded_product(b, *factors))
    result = _reduced(b, b.Add(product, addend))
    return b.cast(b.cast(result, INT32), INT64)


def by_estimate(b: Builder, node: ir.Node) -> Replacement | None:
    """The same for OpenVINO, whose integers have 32 bits and wrap, and which divides them as floats.

    Floats estimate the quotient, for half of y at a time. The remainder then fits, in spite of the wrapping.
    """

    def rounded(x: ir.Value, divisor: int) -> ir.Value:
        return b.cast(b.Round(b.Div(x, divisor)), INT64)

    def remainder(*products: Sequence[ir.Value]) -> ir.Value:
        floats = [[b.cast(x, ir.DataType.FLOAT) for x in factors] for factors in products]
        exact, near = (reduce(b.Add, [reduce(b.Mul, xs) for xs in terms]) for terms in (products, floats))
        return b.Sub(exact, b.Mul(rounded(near, PRIME), PRIME))

    if node.outputs[0].dtype != INT64 or not match(op.Mod("x", PRIME), node):
        return None
    if (found := match(_STEP, node)) and "y" in found:
        x, y, high = found["x"], found["y"], rounded(b.cast(found["y"], ir.DataType.FLOAT), 2**16)
        low = b.Sub(y, b.Mul(high, 2**16))
        signed = remainder([remainder([x, high]), b.constant(2**16)], [x, low], [found["z"]])
    else:
        signed = remainder(required_inputs(node, 1))
    return b.Add(signed, b.Mul(b.cast(b.Less(signed, 0), INT64), PRIME))


def _folded_product(b: Builder, x: ir.Value, y: ir.Value) -> ir.Value:
    """x * y less the prime for each 2**31 in it. That is under twice the prime, so wrapping does no harm."""
    x_high, x_low = _halves(b, x)
    y_high, y_low = (x_high, x_low) if y is x else _halves(b, y)
    middle = b.Add(b.Add(b.Mul(x_high, y_low), b.Mul(x_low, y_high)), b.Div(b.Mul(x_low, y_low), 2**16))
    count = b.Add(b.Mul(b.Mul(x_high, y_high), 2), b.Div(middle, 2**15))
    return b.Sub(b.Mul(x, y), b.Mul(count, PRIME))


def _halves(b: Builder, x: ir.Value) -> tuple[ir.Value, ir.Value]:
    high = b.Div(x, 2**16)
    return high, b.Sub(x, b.Mul(high, 2**16))


def _reduced(b: Builder, x: ir.Value) -> ir.Value:
    """For x under twice the prime. Where it is under the prime, the difference wraps to more than x."""
    return b.Min(x, b.Sub(x, PRIME))
