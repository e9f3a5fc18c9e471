"""Products with quantised weights. Each has the gradient of the product with the numbers they stand for."""

from __future__ import annotations

import onnx_ir as ir

from onnx_poolgrad.autodiff.registry import Backward, Forward, Gradients, rule
from onnx_poolgrad.autodiff.rules.common import plus
from onnx_poolgrad.autodiff.rules.composite import defines, fused
from onnx_poolgrad.autodiff.rules.quantization import FLOAT, centred, real, unrounded
from onnx_poolgrad.errors import UnsupportedError
from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.domains import MICROSOFT
from onnx_poolgrad.graph.nodes import dtype_of, rank_of

# The sixteen values of bitsandbytes' two 4-bit types: FP4, and NF4.
_FP4 = (0, 1 / 192, 2 / 3, 1, 1 / 3, 1 / 2, 1 / 6, 1 / 4)
_CODES = (
    (*_FP4, *(-value for value in _FP4)),
    (
        *(-1, -0.69619280, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.09105004, 0),
        *(0.07958030, 0.16093020, 0.24611230, 0.33791524, 0.44070983, 0.56261700, 0.72295684, 1),
    ),
)


@defines("MatMulInteger", takes_levels=True)
def _integer_product(b: Builder, n: Forward) -> list[ir.Value]:
    return [b.MatMul(centred(b, n.x, n.optional(2), -2), centred(b, n.input(1), n.optional(3), -1))]


@defines("ConvInteger", takes_levels=True)
def _integer_convolution(b: Builder, n: Forward) -> list[ir.Value]:
    x, weights = centred(b, n.x, n.optional(2), 1), centred(b, n.input(1), n.optional(3), 0)
    return [b.Conv(x, weights, **n.attributes)]


@defines("QLinearMatMul", settings=[1, 4, 6], takes_levels=True)
def _requantized_product(b: Builder, n: Forward) -> list[ir.Value]:
    y = b.MatMul(real(b, n.inputs[:3], -2), real(b, n.inputs[3:6], -1))
    return [unrounded(b, [y, *n.inputs[6:8]], dtype_of(n.y), -2)]


@defines("QLinearConv", settings=[1, 4, 6], takes_levels=True)
def _requantized_convolution(b: Builder, n: Forward) -> list[ir.Value]:
    levels = n.optional(8)
    bias = levels and b.Mul(b.cast(levels, FLOAT), b.Mul(n.input(1), n.input(4)))
    y = b.Conv(real(b, n.inputs[:3], 1), real(b, n.inputs[3:6], 0), bias, **n.attributes)
    return [unrounded(b, [y, *n.inputs[6:8]], dtype_of(n.y), 1)]


def scaled_product(
    b: Builder, left: ir.Value, right: ir.Value, scale: ir.Value, *zeros: ir.Value | None
) -> ir.Value:
    """The product of two tensors of levels, in floats. Inside a rule, levels may be floats already."""
    if FLOAT in (left.dtype, right.dtype):
        sums = b.MatMul(centred(b, left, zeros[0], -2), centred(b, right, zeros[1], -1))
    else:
        sums = b.MatMulInteger(left, right, *zeros)
    return b.Mul(b.cast_like(sums, scale), scale)


@fused("MatMulIntegerToFloat", inputs=7, settings=[2, 3], takes_levels=True)
def _product_to_float(b: Builder, n: Forward) -> list[ir.Value]:
    y = scaled_product(b, n.x, n.input(1), b.Mul(n.input(2), n.input(3)), n.optional(4), n.optional(5))
    return [plus(b, y, n.optional(6))]


@fused("DynamicQuantizeMatMul", inputs=5, settings=[2])
def _dynamic_product(b: Builder, n: Forward) -> list[ir.Value]:
    levels, scale, zero = b.multi("DynamicQuantizeLinear", n.x, outputs=3)
    y = scaled_product(b, levels, n.input(1), b.Mul(scale, n.input(2)), zero, n.optional(3))
    return [plus(b, y, n.optional(4))]


def _digits(b: Builder, packed: ir.Value, bits: int) -> list[ir.Value]:
    """The numbers in each byte, from the low bits up."""
    rest, digits = b.cast(packed, FLOAT), []
    for _ in range(8 // bits - 1):
        higher = b.Floor(b.Mul(rest, 0.5**bits))
        digits.append(b.Sub(rest, b.Mul(higher, 2**bits)))
        rest = higher
    return [*digits, rest]


def _interleaved(b: Builder, digits: list[ir.Value], rows: int, width: int) -> ir.Value:
    joined = b.Concat(*(b.Reshape(digit, [rows, -1, 1]) for digit in digits), axis=2)
    return b.Slice(b.Reshape(joined, [rows, -1]), [0], [width], [1])


@fused(
    "MatMulNBits",
    inputs=6,
    attributes=("K", "N", "bits", "block_size", "accuracy_level"),
    settings=[2, 3],
    runs_whole=True,
)
def _packed_product(b: Builder, n: Forward) -> list[ir.Value]:
    depth, width, block = (n.attributes[name] for name in ("K", "N", "block_size"))
    bits, blocks = n.attributes.get("bits", 4), -(-depth // block)
    if bits not in (2, 4, 8) or n.optional(4) is not None:
        raise UnsupportedError("it has a rule only for 2, 4 or 8 bits, and without g_idx")
    zero = n.optional(3)
    if zero is not None and dtype_of(zero).is_integer():
        zero = _interleaved(b, _digits(b, zero, bits), width, blocks)
    zeros = 2 ** (bits - 1) if zero is None else b.reshape(b.cast(zero, FLOAT), [width, blocks, 1])
    # Interleaving a byte's numbers is slow, so they stay apart and X's columns take their order instead.
    levels = b.Concat(*_digits(b, b.reshape(n.input(1), [width, blocks, block * bits // 8]), bits), axis=2)
    weights = b.Mul(b.Sub(levels, zeros), b.reshape(b.cast(n.input(2), FLOAT), [width, blocks, 1]))
    x, padded, lead = b.cast(n.x, FLOAT), blocks * block, rank_of(n.x) - 1
    x = x if padded == depth else b.Pad(x, [*[0] * (2 * lead + 1), padded - depth])
    x = b.Reshape(x, [*[0] * lead, blocks, block * bits // 8, 8 // bits])
    x = b.Reshape(b.Transpose(x, perm=[*range(lead + 1), lead + 2, lead + 1]), [*[0] * lead, padded])
    y = b.MatMul(x, b.transpose(b.reshape(weights, [width, padded]), [1, 0]))
    return [plus(b, b.cast_like(y, n.x), n.optional(5))]


@fused(
    "MatMulBnb4",
    inputs=3,
    attributes=("K", "N", "block_size", "quant_type", "training_mode", "transB"),
    settings=[2],
    runs_whole=True,
)
def _coded_product(b: Builder, n: Forward) -> list[ir.Value]:
    depth, width, block = (n.attributes[name] for name in ("K", "N", "block_size"))
    if not n.attributes.get("transB", 1):
        raise UnsupportedError("it has a rule only with transB")
    codes, blocks = _CODES[n.attributes["quant_type"]], -(-depth * width // block)
    pairs = b.constant([[high, low] for high in codes for low in codes], FLOAT)
    values = b.Reshape(b.Gather(pairs, b.cast(n.input(1), ir.DataType.INT32)), [-1])
    values = b.reshape(b.Pad(values, [0, blocks * block - b.size(values, 0)]), [blocks, block])
    weights = b.Reshape(b.Mul(values, b.reshape(b.cast(n.input(2), FLOAT), [blocks, 1])), [-1])
    weights = b.reshape(b.Slice(weights, [0], [width * depth]), [width, depth])
    return [b.cast_like(b.MatMul(b.cast(n.x, FLOAT), b.transpose(weights, [1, 0])), n.x)]


@rule("GatherBlockQuantized", domain=MICROSOFT, settings=[2])
@rule("QEmbedLayerNormalization", domain=MICROSOFT, settings=range(8, 13))
def _quantized_table(b: Builder, n: Backward) -> Gradients:
    """Its only floats are scales. The entry is what keeps them from being taken for weights."""
    raise UnsupportedError("the scales of a quantised table have no gradient")
