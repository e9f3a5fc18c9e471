"""Batch and layer normalisation. The half types are worked in float32."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from onnx_poolgrad.graph.builder import Builder, Operand, Size, product
from onnx_poolgrad.graph.editing import Replacement, Rule
from onnx_poolgrad.graph.facts import fact_of
from onnx_poolgrad.graph.nodes import attributes, optional_input, rank_of, required_inputs
from onnx_poolgrad.graph.pytorch_calls import PER_INSTANCE_KEY, UNBIASED_KEY
from onnx_poolgrad.operators.stock_norms import Norm, layer_norm, like, stored_norm_gradients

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
    over = "batch" if node.op_type == "BatchNormalizationGrad" else "last"
    return stored_norm_gradients(b, required_inputs(node, 5), over, attributes(node).get("axis", -1))


def rms_norm_grad(b: Builder, node: ir.Node) -> Replacement:
    dy, x, scale, inverse = required_inputs(node, 4)
    stored = dy, x, scale, b.zeros(b.shape(inverse), inverse), inverse
    return stored_norm_gradients(b, stored, "rms", attributes(node).get("axis", -1))


def invertible_norm_grad(b: Builder, node: ir.Node) -> Replacement:
    """It has Y in X's place, from which X follows but for its mean."""
    dy, y, scale, bias, inverse = required_inputs(node, 5)
    sizes, axis = b.sizes(y), attributes(node).get("axis", -1)
    spread = b.cast_like(b.reshape(inverse, [*sizes[:axis], *[1] * len(sizes[axis:])]), y)
    x = b.shaped_like(b.Div(b.Div(b.Sub(y, bias), scale), spread), y)
    return stored_norm_gradients(b, [dy, x, scale, b.zeros(b.shape(inverse), inverse), inverse], "last", axis)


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


RULES: dict[str, Rule] = {
    "BatchNormalization": batch_norm_inference,
    "LayerNormalization": early_layer_norm,
    "BatchNormInternal": batch_norm_training,
    "BatchNormalizationGrad": norm_grad,
    "InvertibleLayerNormalizationGrad": invertible_norm_grad,
    "LayerNormalizationGrad": norm_grad,
    "SimplifiedLayerNormalizationGrad": rms_norm_grad,
}
