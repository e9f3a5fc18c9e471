"""Batch and layer normalisation. The half types are worked in float32."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from onnx_poolgrad.graph.builder import Builder, Operand, Size, product
from onnx_poolgrad.graph.domains import MICROSOFT
from onnx_poolgrad.graph.editing import Replacement, Rule
from onnx_poolgrad.graph.facts import fact_of
from onnx_poolgrad.graph.nodes import OpKey, attributes, optional_input, rank_of, required_inputs
from onnx_poolgrad.graph.pytorch_calls import PER_INSTANCE_KEY, UNBIASED_KEY
from onnx_poolgrad.operators.normalization import channels_first, normalization_gradients
from onnx_poolgrad.operators.stock_norms import Norm, like

_FIRST_OPSET_WITH_LAYER_NORM = 17


def batch_norm_training(b: Builder, node: ir.Node) -> Replacement:
    """onnxruntime's own training mode writes over its inputs, so the running statistics are spelt out."""
    x, _, _, old_mean, old_variance = required_inputs(node, 5)
    momentum, norm = attributes(node).get("momentum", 0.9), Norm.of(b, node)

    def moved(old: ir.Value, new: ir.Value, axes: Sequence[int] = ()) -> ir.Value:
        """A variance over `axes` may be wanted unbiased."""
        share: Operand = 1 - momentum
        if axes and UNBIASED_KEY in node.metadata_props:
            count = product([_size_at_source(b, x, axis) for axis in axes])
            if isinstance(count, int):
                share *= count / max(count - 1, 1)
            else:
                items = b.cast_like(count.value, new)
                share = b.Add(b.Div(share, b.Max(b.Sub(items, 1), 1)), share)
        return b.cast_like(b.Add(b.Mul(b.cast_like(old, new), momentum), b.Mul(new, share)), old)

    spatial = range(2, rank_of(x))
    if PER_INSTANCE_KEY in node.metadata_props:  # Another node gives Y.
        means = b.reduce("ReduceMean", norm.x, spatial, keepdims=True)
        centred = b.Sub(norm.x, means)
        mean, variance = (b.reduce("ReduceMean", v, [0, *spatial]) for v in (means, b.Mul(centred, centred)))
        return None, moved(old_mean, mean), moved(old_variance, variance, spatial)
    y, mean, inverse, variance = norm.forward(b)
    saved = b.cast_like(mean, old_mean), b.cast_like(inverse, old_variance)
    return like(b, y, x), moved(old_mean, mean), moved(old_variance, variance, [0, *spatial]), *saved


def _size_at_source(b: Builder, x: ir.Value, axis: int) -> Size:
    """Asks the graph's input, if the size is one of its own. All layers then share the arithmetic."""
    dim, source = (fact_of(x).dims or ())[axis], x
    while isinstance(dim, str) and (node := source.producer()) and (first := optional_input(node, 0)):
        source = first
    dims = list(fact_of(source).dims or ())
    return b.size(source, dims.index(dim)) if dim is not None and dims.count(dim) == 1 else b.size(x, axis)


def norm_grad(b: Builder, node: ir.Node) -> Replacement:
    """BatchNormalizationGrad or LayerNormalizationGrad."""
    return _norm_gradients(b, node, required_inputs(node, 5))


def rms_norm_grad(b: Builder, node: ir.Node) -> Replacement:
    dy, x, scale, inverse = required_inputs(node, 4)
    return _norm_gradients(b, node, [dy, x, scale, b.zeros(b.shape(inverse), inverse), inverse], "rms")


def invertible_norm_grad(b: Builder, node: ir.Node) -> Replacement:
    """It has Y in X's place, from which X follows but for its mean."""
    dy, y, scale, bias, inverse = required_inputs(node, 5)
    sizes, axis = b.sizes(y), attributes(node).get("axis", -1)
    spread = b.cast_like(b.reshape(inverse, [*sizes[:axis], *[1] * len(sizes[axis:])]), y)
    x = b.shaped_like(b.Div(b.Div(b.Sub(y, bias), scale), spread), y)
    return _norm_gradients(b, node, [dy, x, scale, b.zeros(b.shape(inverse), inverse), inverse])


def _norm_gradients(b: Builder, node: ir.Node, stored: Sequence[ir.Value], over: str = "last") -> Replacement:
    """`stored` are dY, X, the scale, the mean and the inverse deviation."""
    dy, x, scale, *statistics = (b.cast(value, b.accumulator_type(stored[1])) for value in stored)
    if node.op_type == "BatchNormalizationGrad":
        x = b.Unsqueeze(x, [1]) if rank_of(x) == 1 else x
        settings: dict[str, Any] = channels_first(x)
    else:
        sizes, axis, settings = b.sizes(x), attributes(node).get("axis", -1) % rank_of(x), {"over": over}
        if axis < len(sizes) - 1:
            x, scale = b.reshape(x, [*sizes[:axis], product(sizes[axis:])]), b.Reshape(scale, [-1])
        statistics = [b.Reshape(value, [-1]) for value in statistics]
    gradients = normalization_gradients(b, like(b, dy, x), x, scale, *statistics, **settings)
    return [like(b, gradient, stored[index]) for gradient, index in zip(gradients, (1, 2, 2), strict=True)]


def batch_norm_inference(b: Builder, node: ir.Node) -> Replacement | None:
    """onnxruntime-training's eval models leave training mode but keep its outputs, which is invalid."""
    if len(node.outputs) == 1 or attributes(node).get("training_mode"):
        return None
    inputs = required_inputs(node, 5)
    return b.BatchNormalization(*inputs, **attributes(node)), inputs[3], inputs[4]


def early_layer_norm(b: Builder, node: ir.Node) -> Replacement | None:
    """onnxruntime's optimiser writes this node at opsets that do not have it."""
    return layer_norm(b, node) if b.opset < _FIRST_OPSET_WITH_LAYER_NORM else None


def rms_norm(b: Builder, node: ir.Node) -> Replacement:
    """SimplifiedLayerNormalization, whose result has the scale's type."""
    y, _, inverse = layer_norm(b, node)
    return b.cast_like(y, required_inputs(node, 2)[1]), inverse


def layer_norm(b: Builder, node: ir.Node) -> list[ir.Value]:
    (x, scale), bias, norm = required_inputs(node, 2), optional_input(node, 2), Norm.of(b, node)
    y, mean, inverse, _ = norm.forward(b)
    y = like(b, y, x)
    if norm.scale is None:
        y = b.Mul(y, scale) if bias is None else b.Add(b.Mul(y, scale), bias)
    sizes, axis = b.sizes(x), attributes(node).get("axis", -1)
    return [y, *(b.reshape(value, [*sizes[:axis], *[1] * len(sizes[axis:])]) for value in (mean, inverse))]


RULES: dict[OpKey, Rule] = {
    ("", "BatchNormalization"): batch_norm_inference,
    ("", "LayerNormalization"): early_layer_norm,
    (MICROSOFT, "BatchNormInternal"): batch_norm_training,
    (MICROSOFT, "BatchNormalizationGrad"): norm_grad,
    (MICROSOFT, "InvertibleLayerNormalizationGrad"): invertible_norm_grad,
    (MICROSOFT, "LayerNormalizationGrad"): norm_grad,
    (MICROSOFT, "SimplifiedLayerNormalizationGrad"): rms_norm_grad,
}
