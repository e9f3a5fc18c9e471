"""QuantizedProduct: a MatrixProduct whose W is stored as levels, each for (level - zero) * scale.

W has `columns` levels of `bits` in each row, from a byte's low bits up. A block of `block_rows` by
`block_columns` shares a scale and a zero. Zeros are floats, or are packed as the levels are. Without them,
unsigned levels count from their middle. With 16 `codes`, a byte's high bits come first, and a level stands
for codes[level] * scale.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import onnx_ir as ir

from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.domains import DOMAIN
from onnx_poolgrad.graph.facts import Fact, input_fact
from onnx_poolgrad.graph.nodes import attributes, is_absent, required_inputs
from onnx_poolgrad.graph.waiting import delayed, ordering_token
from onnx_poolgrad.operators.convolution.products import plus
from onnx_poolgrad.operators.registry import POSITIVE, PRECISION, Operator, Valid

ALL_ROWS = 2**31 - 1
"""As `block_rows`."""

LEVEL_FORMAT = {
    "bits": Valid((2, 4, 8).__contains__, "2, 4 or 8"),
    **dict.fromkeys(("columns", "block_rows", "block_columns"), POSITIVE),
}

_FLOAT = ir.DataType.FLOAT


def quantized_product(
    b: Builder,
    x: ir.Value,
    levels: ir.Value,
    scales: ir.Value,
    zeros: ir.Value | None = None,
    codes: ir.Value | None = None,
    /,
    **given: Any,
) -> ir.Value:
    """Computes in float32, and gives X's type."""
    if zeros is not None and (zeros.dtype, levels.dtype) != (ir.DataType.UINT8,) * 2:
        zeros = b.cast(zeros, _FLOAT)
    wide = b.cast(x, _FLOAT)
    stored = b.cast(scales, _FLOAT), zeros or b.absent(wide), codes or b.absent(wide)
    return b.cast_like(
        b.op("QuantizedProduct", wide, levels, b.absent(wide), *stored, domain=DOMAIN, **given), x
    )


def _unpacked(b: Builder, packed: ir.Value, bits: int, count: int, is_high_first: bool = False) -> ir.Value:
    """The first `count` numbers in each row of bytes, or as many as it has."""
    rest, digits = b.cast(packed, _FLOAT), []
    for _ in range(8 // bits - 1):
        higher = b.Floor(b.Mul(rest, 0.5**bits))
        digits.append(b.Sub(rest, b.Mul(higher, 2**bits)))
        rest = higher
    if digits:
        # A Concat along a last axis of one is far slower than this Transpose.
        planes = [b.Unsqueeze(digit, [1]) for digit in [*digits, rest][:: -1 if is_high_first else 1]]
        rest = b.Flatten(b.Transpose(b.Concat(*planes, axis=1), perm=[0, 2, 1]), axis=1)
    return b.Slice(rest, [0], [count], [1])


def dequantized(b: Builder, stored: Sequence[ir.Value], given: Mapping[str, Any]) -> ir.Value:
    (packed, scales, zeros, codes), bits = stored, given.get("bits", 8)
    columns, height, width = (given.get(name, 1) for name in ("columns", "block_rows", "block_columns"))
    blocks = -(-columns // width)

    def for_each_row(rows: ir.Value) -> ir.Value:
        if 1 < height < ALL_ROWS:
            rows = b.Gather(rows, b.Div(b.arange(b.size(packed, 0)), height))
        return b.Unsqueeze(rows, [2])

    levels = _unpacked(b, b.Flatten(packed, axis=1), bits, columns, not is_absent(codes))
    if columns % width:
        levels = b.Pad(levels, [0, 0, 0, blocks * width - columns])
    levels = b.Reshape(levels, [0, blocks, width])
    if not is_absent(codes):
        levels = b.Gather(codes, b.cast(levels, ir.DataType.INT32))
    elif not is_absent(zeros):
        zero_bits = 8 if zeros.dtype == _FLOAT else bits
        rows = b.Reshape(zeros, [-1, -(-blocks * zero_bits // 8)])
        levels = b.Sub(levels, for_each_row(_unpacked(b, rows, zero_bits, blocks)))
    elif packed.dtype == ir.DataType.UINT8:
        levels = b.Sub(levels, 2 ** (bits - 1))
    weights = b.Reshape(b.Mul(levels, for_each_row(b.Reshape(scales, [-1, blocks]))), [0, blocks * width])
    return b.Slice(weights, [0], [columns], [1]) if columns % width else weights


def product_with_levels(
    b: Builder, x: ir.Value, stored: Sequence[ir.Value], given: Mapping[str, Any]
) -> ir.Value:
    """The weights wait for X, or a runtime would dequantise all layers at once, and keep them."""
    w = dequantized(b, [delayed(b, stored[0], ordering_token(b, x)), *stored[1:]], given)
    return b.MatMul(x, b.Transpose(w, perm=[1, 0]) if given.get("transposed") else w)


def standard_product(b: Builder, node: ir.Node) -> ir.Value:
    x, w, addend, *others = required_inputs(node, 6)
    return plus(b, product_with_levels(b, x, [w, *others], attributes(node)), addend)


def _shapes(node: ir.Node) -> list[Fact]:
    x, given = input_fact(node, 0), attributes(node)
    width = (input_fact(node, 1).dims or [None])[0] if given.get("transposed") else given.get("columns", 1)
    return [Fact(x.dtype, x.dims and [*x.dims[:-1], width])]


OPERATORS = [
    Operator(
        "QuantizedProduct",
        ("X", "W", "Addend", "scales", "zeros", "codes"),
        ("Y",),
        ("transposed", *LEVEL_FORMAT, *PRECISION),
        _shapes,
        standard_product,
        LEVEL_FORMAT | PRECISION,
    )
]
