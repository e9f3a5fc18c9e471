"""SeededDropout, whose mask is a hash of a key and each item's place, and so is never stored."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.editing import Replacement
from onnx_poolgrad.graph.nodes import attributes, required_inputs
from onnx_poolgrad.graph.shape_rules import like
from onnx_poolgrad.operators.convolution.products import plus
from onnx_poolgrad.operators.registry import Operator, Valid

PRIME = 2**31 - 1
KEY_LENGTH = 4
RATIO = Valid(lambda ratio: isinstance(ratio, float) and 0 <= ratio < 1, "at least 0 and less than 1")


def random_key(b: Builder, seed: int | None = None) -> ir.Value:
    """A key that is drawn anew at each run."""
    # The bound is the largest below the prime that float32 holds with room for rounding.
    drawn = b.RandomUniform(
        shape=[KEY_LENGTH], high=2.0**31 - 256, seed=None if seed is None else float(seed)
    )
    return b.cast(drawn, ir.DataType.INT64)


def hashed(b: Builder, numbers: ir.Value, key: Sequence[ir.Value]) -> ir.Value:
    """A polynomial with the key's coefficients. No product outgrows an int64."""
    factor, offset, *constants = key
    result = b.Mod(b.Add(b.Mul(numbers, factor), offset), PRIME)
    for constant in constants:
        result = b.Mod(b.Add(b.Mul(result, result), constant), PRIME)
    return result


def hashed_uniform(b: Builder, key: ir.Value, shape: ir.Value) -> ir.Value:
    """float32 numbers in [0, 1)."""
    index = b.Range(b.constant(0), b.ReduceProd(shape, keepdims=0), b.constant(1))
    numbers = hashed(b, index, [b.Gather(key, b.constant(place)) for place in range(KEY_LENGTH)])
    # 24 bits, so that none rounds up to 1.
    return b.reshape(b.Mul(b.cast(b.Div(numbers, 2**7), ir.DataType.FLOAT), 2.0**-24), shape)


def kept_cells(b: Builder, x: ir.Value, key: ir.Value, ratio: float) -> ir.Value | None:
    return b.GreaterOrEqual(hashed_uniform(b, key, b.shape(x)), ratio) if ratio else None


def dropped(b: Builder, x: ir.Value, kept: ir.Value | None, ratio: float) -> ir.Value:
    return x if kept is None else b.shaped_like(b.Where(kept, b.Mul(x, 1 / (1 - ratio)), 0), x)


def _dropout(b: Builder, node: ir.Node) -> Replacement:
    (x, key, addend), ratio = required_inputs(node, 3), attributes(node).get("ratio", 0.0)
    return plus(b, dropped(b, x, kept_cells(b, x, key, ratio), ratio), addend)


OPERATORS = [
    Operator(
        "SeededDropout",
        ("X", "key", "Addend"),
        ("Y",),
        ("ratio",),
        like(0),
        _dropout,
        {"ratio": RATIO},
    )
]
