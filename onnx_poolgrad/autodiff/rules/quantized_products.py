"""Products with quantised weights. Each has the gradient of the product with the numbers they stand for."""

from __future__ import annotations

import math

import onnx_ir as ir

from onnx_poolgrad.autodiff.registry import Backward, Forward, Gradients, rule
from onnx_poolgrad.autodiff.rules.common import plus
from onnx_poolgrad.autodiff.rules.composite import defines, fused, through
from onnx_poolgrad.autodiff.rules.quantization import FLOAT, centred, real, unrounded
from onnx_poolgrad.errors import UnsupportedError
from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.domains import DOMAIN, MICROSOFT
from onnx_poolgrad.graph.facts import dims_of, static_shape
from onnx_poolgrad.graph.matching import single_number
from onnx_poolgrad.graph.nodes import dtype_of
from onnx_poolgrad.operators.quantized_product import ALL_ROWS, quantized_product, standard_product

# The sixteen values of bitsandbytes' two 4-bit types: FP4, and NF4.
_FP4 = (0, 1 / 192, 2 / 3, 1, 1 / 3, 1 / 2, 1 / 6, 1 / 4)
_CODES = (
    (*_FP4, *(-value for value in _FP4)),
    (
        *(-1, -0.69619280, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.09105004, 0),
        *(0.07958030, 0.16093020, 0.24611230, 0.33791524, 0.44070983, 0.56261700, 0.72295684, 1),
    ),
)


def _times_levels(b: Builder, x: ir.Value, levels: ir.Value, zeros: ir.Value | None) -> ir.Value:
    shape, counts = static_shape(levels) or (), () if zeros is None else static_shape(zeros)
    if levels.dtype == FLOAT or len(shape) != 2 or 0 in shape or counts not in ((), (1,), shape[1:]):
        return b.MatMul(x, centred(b, levels, zeros, -1))
    zeros = zeros or b.constant_like([0], levels)
    settings = {
        "columns": shape[1],
        "block_rows": ALL_ROWS,
        "block_columns": shape[1] // math.prod(counts or ()),
    }
    return quantized_product(b, x, levels, b.Expand(b.constant(1.0), b.shape(zeros)), zeros, **settings)


@defines("MatMulInteger", takes_levels=True)
def _integer_product(b: Builder, n: Forward) -> list[ir.Value]:
    return [_times_levels(b, centred(b, n.x, n.optional(2), -2), n.input(1), n.optional(3))]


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
        sums = _times_levels(b, centred(b, left, zeros[0], -2), right, zeros[1])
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


@fused(
    "MatMulNBits", inputs=6, attributes=("K", "N", "bits", "block_size", "accuracy_level"), settings=[2, 3]
)
def _packed_product(b: Builder, n: Forward) -> list[ir.Value]:
    depth, width, block = (n.attributes[name] for name in ("K", "N", "block_size"))
    if (bits := n.attributes.get("bits", 4)) not in (2, 4, 8) or n.optional(4) is not None:
        raise UnsupportedError("it has a rule only for 2, 4 or 8 bits, and without g_idx")
    levels = n.input(1) if dims_of(n.input(1))[:-1][:1] == [width] else b.Reshape(n.input(1), [width, -1])
    settings = {"transposed": 1, "bits": bits, "columns": depth, "block_columns": block}
    return [plus(b, quantized_product(b, n.x, levels, n.input(2), n.optional(3), **settings), n.optional(5))]


@fused(
    "MatMulBnb4",
    inputs=3,
    attributes=("K", "N", "block_size", "quant_type", "training_mode", "transB"),
    settings=[2],
)
def _coded_product(b: Builder, n: Forward) -> list[ir.Value]:
    depth, width, block = (n.attributes[name] for name in ("K", "N", "block_size"))
    if not n.attributes.get("transB", 1) or depth % 2:
        raise UnsupportedError("it has a rule only with transB, and for an even K")
    # Blocks run on from row to row. Their parts that do not each get a copy of the scale.
    part, scales = math.gcd(depth, block), n.input(2)
    if part < block:
        copies = b.Expand(b.Reshape(scales, [-1, 1]), [1, block // part])
        scales = b.Slice(b.Reshape(copies, [-1]), [0], [width * depth // part])
    levels, codes = b.Reshape(n.input(1), [width, -1]), b.constant(_CODES[n.attributes["quant_type"]], FLOAT)
    settings = {"transposed": 1, "bits": 4, "columns": depth, "block_columns": part}
    return [quantized_product(b, n.x, levels, scales, None, codes, **settings)]


@rule("QuantizedProduct", domain=DOMAIN, settings=[3, 4, 5])
def _quantized_product(b: Builder, n: Backward) -> Gradients:
    if any(n.wanted[1:]):
        return through(lambda b, n: [standard_product(b, n.node)], b, n)
    flipped = not n.attributes.get("transposed") or None
    return b.copy(n.node, n.dy, n.input(1), b.absent(n.dy), *n.inputs[3:], transposed=flipped)


@rule("LinearCrossEntropy", domain=DOMAIN)
def _head_with_loss(b: Builder, n: Backward) -> Gradients:
    """The node has worked out its gradients already."""
    dx, du, dv, db = (y if single_number(n.dy) == 1 else b.Mul(y, n.dy) for y in n.outputs[1:5])
    return [dx, *[None] * 4, du, dv, db]


@rule("GatherBlockQuantized", domain=MICROSOFT, settings=[2])
@rule("QEmbedLayerNormalization", domain=MICROSOFT, settings=range(8, 13))
def _quantized_table(b: Builder, n: Backward) -> Gradients:
    """Its only floats are scales. The entry is what keeps them from being taken for weights."""
    raise UnsupportedError("the scales of a quantised table have no gradient")
