"""Scaling, fused products, and the sums that undo broadcasting."""

from __future__ import annotations

import onnx_ir as ir

from onnx_poolgrad.errors import ModelError
from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.domains import MICROSOFT
from onnx_poolgrad.graph.editing import Replacement, Rule
from onnx_poolgrad.graph.nodes import OpKey, attributes, dtype_of, output_is_used, rank_of, required_inputs


def scale(b: Builder, node: ir.Node) -> ir.Value:
    x, factor = required_inputs(node, 2)
    # In a half type the factor, often a count of elements, could overflow.
    wide = x if x.dtype is None else b.cast(x, b.accumulator_type(x))
    factor = b.cast_like(b.reshape(factor, []), wide)
    return b.cast_like(b.op("Div" if attributes(node).get("scale_down") else "Mul", wide, factor), x)


def fused_matmul(b: Builder, node: ir.Node) -> ir.Value:
    given = attributes(node)

    def arranged(x: ir.Value, side: str) -> ir.Value:
        if not given.get(f"trans{side}") and not given.get(f"transBatch{side}"):
            return x
        order = list(range(rank_of(x)))
        if given.get(f"transBatch{side}"):
            order = [*order[1:-1], 0, order[-1]]
        if given.get(f"trans{side}"):
            order[-2:] = order[-2:][::-1]
        return b.Transpose(x, perm=order)

    left, right = required_inputs(node, 2)
    result, alpha = b.MatMul(arranged(left, "A"), arranged(right, "B")), given.get("alpha", 1.0)
    return result if alpha == 1 else b.Mul(result, alpha)


def _stretched_axes(b: Builder, shape: ir.Value, other: ir.Value) -> ir.Value:
    """The axes of a broadcast result along which a tensor of `shape` was repeated, or had size 1 anyway."""
    rank = b.size(shape, 0)
    missing = b.maximum(b.size(other, 0) - rank, 0)
    aligned = b.Concat(b.Expand(b.constant([1]), [missing]), shape, axis=0)
    return b.Reshape(b.NonZero(b.Equal(aligned, 1)), [-1])


def broadcast_gradient_args(b: Builder, node: ir.Node) -> Replacement:
    first, second = required_inputs(node, 2)
    return _stretched_axes(b, first, second), _stretched_axes(b, second, first)


def reduce_sum_training(b: Builder, node: ir.Node) -> ir.Value:
    return b.ReduceSum(*node.inputs, **attributes(node))


def div_grad(b: Builder, node: ir.Node) -> Replacement:
    dy, numerator, denominator = required_inputs(node, 3)

    def summed_to(gradient: ir.Value, x: ir.Value) -> ir.Value:
        axes = _stretched_axes(b, b.shape(x), b.shape(dy))
        return b.reshape(b.ReduceSum(gradient, axes, noop_with_empty_axes=1), b.shape(x))

    quotient = b.Div(dy, denominator)
    if not output_is_used(node, 1):
        return summed_to(quotient, numerator)
    slope = b.Neg(b.Mul(quotient, b.Div(numerator, denominator)))
    return summed_to(quotient, numerator), summed_to(slope, denominator)


def _times_its_scale(b: Builder, node: ir.Node, x: ir.Value, index: int) -> ir.Value:
    if (factor := attributes(node).get(f"scale_{index}")) is None:
        raise ModelError(f"it has no scale_{index}")
    return b.Mul(x, factor)


def scaled_sum(b: Builder, node: ir.Node) -> ir.Value:
    return b.Sum(*(_times_its_scale(b, node, x, index) for index, x in enumerate(node.inputs) if x))


def batch_scale(b: Builder, node: ir.Node) -> Replacement:
    (x,) = required_inputs(node, 1)
    return [_times_its_scale(b, node, x, index) if y.name else None for index, y in enumerate(node.outputs)]


def reduce_all_l2(b: Builder, node: ir.Node) -> ir.Value:
    parts = required_inputs(node, max(len(node.inputs), 1))
    squares = [b.ReduceSumSquare(b.cast(x, b.accumulator_type(x)), keepdims=0) for x in parts]
    return b.cast(b.Sqrt(b.Sum(*squares)), node.outputs[0].dtype or dtype_of(parts[0]))


RULES: dict[OpKey, Rule] = {
    (MICROSOFT, "BatchScale"): batch_scale,
    (MICROSOFT, "BroadcastGradientArgs"): broadcast_gradient_args,
    (MICROSOFT, "DivGrad"): div_grad,
    (MICROSOFT, "FusedMatMul"): fused_matmul,
    (MICROSOFT, "ReduceAllL2"): reduce_all_l2,
    (MICROSOFT, "ReduceSumTraining"): reduce_sum_training,
    (MICROSOFT, "Scale"): scale,
    (MICROSOFT, "ScaledSum"): scaled_sum,
}
