"""Scaling, fused products, and the sums that undo broadcasting."""

from __future__ import annotations

import onnx_ir as ir

from onnx_poolgrad.autodiff.broadcasting import for_any_shapes, stretched_axes
from onnx_poolgrad.autodiff.registry import Forward
from onnx_poolgrad.autodiff.rules.fused_layers import transposing_product
from onnx_poolgrad.autodiff.shared_sizes import doubtful_sizes
from onnx_poolgrad.errors import ModelError
from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.editing import Form, Replacement
from onnx_poolgrad.graph.facts import fact_of
from onnx_poolgrad.graph.matching import made_by
from onnx_poolgrad.graph.nodes import attributes, dtype_of, is_absent, required_inputs


def scale(b: Builder, x: ir.Value, factor: ir.Value, *, scale_down: int = 0) -> ir.Value:
    # In a half type the factor, often a count of elements, could overflow.
    wide = x if x.dtype is None else b.widened(x)
    factor = b.cast_like(b.reshape(factor, []), wide)
    return b.cast_like(b.op("Div" if scale_down else "Mul", wide, factor), x)


def known_broadcast(b: Builder, x_shape: ir.Value, y_shape: ir.Value) -> Replacement | None:
    """BroadcastGradientArgs as constants, where inference tells the axes."""
    makers = [made_by(shape, "Shape") for shape in (x_shape, y_shape)]
    tensors = [maker.inputs[0] for maker in makers if maker and not maker.attributes]
    shapes = [dims for x in tensors if x and (dims := fact_of(x).dims) is not None and not doubtful_sizes(x)]
    if len(shapes) < 2:
        return None
    rank = max(map(len, shapes))
    pairs = list(zip(*([*[1] * (rank - len(dims)), *dims] for dims in shapes), strict=True))
    if any(first != second and 1 not in (first, second) for first, second in pairs):
        return None
    return [
        b.constant([axis for axis, pair in enumerate(pairs) if pair[side] == 1 != pair[1 - side]])
        for side in (0, 1)
    ]


def reduce_sum_training(b: Builder, x: ir.Value, axes: ir.Value, **given: int) -> ir.Value:
    return x if is_absent(axes) and given.get("noop_with_empty_axes") else b.ReduceSum(x, axes, **given)


def div_grad(b: Builder, dy: ir.Value, numerator: ir.Value, denominator: ir.Value) -> Replacement:
    quotient = b.Div(dy, denominator)
    slope = b.Neg(b.Mul(quotient, b.Div(numerator, denominator)))
    return for_any_shapes(b, quotient, numerator), for_any_shapes(b, slope, denominator)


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
    squares = [b.ReduceSumSquare(b.widened(x), keepdims=0) for x in parts]
    return b.cast(b.Sqrt(b.Sum(*squares)), node.outputs[0].dtype or dtype_of(parts[0]))


RULES: dict[str, Form] = {
    "BatchScale": batch_scale,
    "BroadcastGradientArgs": lambda b, x, y: (stretched_axes(b, x, y), stretched_axes(b, y, x)),
    "DivGrad": div_grad,
    "FusedMatMul": lambda b, node: transposing_product(b, Forward(node)),
    "ReduceAllL2": reduce_all_l2,
    "ReduceSumTraining": reduce_sum_training,
    "Scale": scale,
    "ScaledSum": scaled_sum,
}
