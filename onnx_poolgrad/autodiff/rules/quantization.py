"""Quantisation. Rounding passes the gradient straight through, as PyTorch's fake quantisation does."""

from __future__ import annotations

from collections.abc import Sequence

import ml_dtypes
import onnx_ir as ir

from onnx_poolgrad.autodiff.quantized import is_level_type, is_quantized
from onnx_poolgrad.autodiff.registry import Backward, Entry, Forward, Gradients, general_rule, rule
from onnx_poolgrad.autodiff.rules.common import keep
from onnx_poolgrad.autodiff.rules.composite import defines, through
from onnx_poolgrad.errors import UnsupportedError
from onnx_poolgrad.graph import traits
from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.domains import MICROSOFT
from onnx_poolgrad.graph.facts import fact_of
from onnx_poolgrad.graph.nodes import dtype_of, rank_of

FLOAT = ir.DataType.FLOAT

# These do to levels what they do to floats.
_EXACT_ON_LEVELS = traits.MOVING | {
    *("Add", "Cast", "Clip", "Concat", "Max", "MaxPool", "Min", "Mul", "Pad", "Relu", "Sub", "Where")
}


def spread(b: Builder, setting: ir.Value, x: ir.Value, axis: int, block: int = 0) -> ir.Value:
    """A scale or a zero point, as floats that broadcast against X."""
    setting = b.cast(setting, FLOAT)
    if block:
        return b.Gather(setting, b.Div(b.arange(b.size(x, axis)), block), axis=axis)
    if fact_of(setting).dims == [1]:
        return b.reshape(setting, [])
    if rank_of(setting) != 1 or axis == -1:
        return setting
    return b.Reshape(setting, [-1, *[1] * (rank_of(x) - 1 - axis % rank_of(x))])


def centred(b: Builder, levels: ir.Value, zero: ir.Value | None, axis: int, block: int = 0) -> ir.Value:
    floats = b.cast(levels, FLOAT)
    return (
        floats if zero is None else b.shaped_like(b.Sub(floats, spread(b, zero, levels, axis, block)), floats)
    )


def real(b: Builder, operands: Sequence[ir.Value | None], axis: int, block: int = 0) -> ir.Value:
    """What levels, a scale and a zero point stand for."""
    levels, scale, zero, *_ = *operands, None
    assert levels is not None and scale is not None
    steps = centred(b, levels, zero, axis, block)
    return b.shaped_like(b.Mul(steps, spread(b, scale, levels, axis, block)), steps)


def unrounded(
    b: Builder, operands: Sequence[ir.Value | None], dtype: ir.DataType, axis: int, block: int = 0
) -> ir.Value:
    """X in steps of the scale, and constant where its level is out of the type's range."""
    x, scale, zero, *_ = *operands, None
    assert x is not None and scale is not None
    steps = b.shaped_like(b.Div(b.cast(x, FLOAT), spread(b, scale, x, axis, block)), x)
    levels = b.Round(steps) if dtype.is_integer() else steps
    levels = levels if zero is None else b.Add(levels, spread(b, zero, x, axis, block))
    limits = (ml_dtypes.iinfo if dtype.is_integer() else ml_dtypes.finfo)(dtype.numpy())
    inside = b.Equal(b.Clip(levels, float(limits.min), float(limits.max)), levels)
    return b.shaped_like(keep(b, inside, steps), x)


def _layout(n: Forward) -> tuple[int, int]:
    return n.attributes.get("axis", 1), n.attributes.get("block_size", 0)


@defines("QuantizeLinear", settings=[1], inert=[2])
@defines("QuantizeLinear", domain=MICROSOFT, settings=[1], inert=[2])
def _quantize(b: Builder, n: Forward) -> list[ir.Value]:
    return [unrounded(b, n.inputs, dtype_of(n.y), *_layout(n))]


@defines("DequantizeLinear", settings=[1], inert=[2], takes_levels=True)
@defines("DequantizeLinear", domain=MICROSOFT, settings=[1], inert=[2], takes_levels=True)
def _dequantize(b: Builder, n: Forward) -> list[ir.Value]:
    return [b.cast_like(real(b, n.inputs, *_layout(n)), n.y)]


@rule("DynamicQuantizeLinear", all_outputs=True)
def _quantize_to_own_range(b: Builder, n: Backward) -> Gradients:
    """Nothing is out of range. To the levels' readers, who multiply by it again, the scale is a constant."""
    if n.output_gradients[0] is not None:
        return b.Div(n.dy, n.outputs[1])
    return through(_scale_alone, b, n)


def _scale_alone(b: Builder, n: Forward) -> list[ir.Value | None]:
    high, low = b.ReduceMax(n.x, keepdims=0), b.ReduceMin(n.x, keepdims=0)
    return [None, b.Div(b.Add(b.Relu(high), b.Relu(b.Neg(low))), 255)]


def _is_on_levels(node: ir.Node, entry: Entry | None) -> bool:
    return entry is not None and not entry.takes_levels and any(map(is_quantized, node.inputs))


@general_rule(_is_on_levels)
def _on_levels(b: Builder, n: Backward) -> Gradients:
    if n.node.domain or n.node.op_type not in _EXACT_ON_LEVELS:
        raise UnsupportedError("it has no gradient rule for quantised numbers")
    if n.node.op_type == "Cast":
        return b.cast(n.dy, FLOAT)
    if n.node.op_type in traits.SELECTING and any(n.wanted[1:]):
        raise UnsupportedError("it uses quantised numbers as indices")
    return through(_in_floats, b, n)


def _in_floats(b: Builder, n: Forward) -> Sequence[ir.Value]:
    data = n.inputs[:1] if n.node.op_type in traits.SELECTING else n.inputs
    inputs = [b.cast(x, FLOAT) if x and is_level_type(x.dtype) else x for x in data]
    return b.multi(n.node.op_type, *inputs, *n.inputs[len(data) :], outputs=len(n.outputs), **n.attributes)
