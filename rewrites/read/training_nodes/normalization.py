"""Batch and layer normalisation. The half types are worked in float32."""

from __future__ import annotations

import onnx_ir as ir

from onnx_poolgrad.autodiff.batch_norms import batch_norm_in_training
from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.editing import Form, Replacement
from onnx_poolgrad.graph.nodes import attributes, required_inputs
from onnx_poolgrad.operators.stock_norms import layer_norm, stored_norm_gradients


def rms_norm_grad(b: Builder, node: ir.Node) -> Replacement:
    dy, x, scale, inverse = required_inputs(node, 4)
    stored = dy, x, scale, b.zeros(b.shape(inverse), inverse), inverse
    return stored_norm_gradients(b, stored, "rms", attributes(node).get("axis", -1))


def layer_norm_grad(b: Builder, node: ir.Node) -> Replacement:
    return stored_norm_gradients(b, required_inputs(node, 5), "last", attributes(node).get("axis", -1))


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


def rms_norm(b: Builder, node: ir.Node) -> Replacement:
    """SimplifiedLayerNormalization, whose result has the scale's type."""
    y, _, inverse = layer_norm(b, node)
    return b.cast_like(y, required_inputs(node, 2)[1]), inverse


RULES: dict[str, Form] = {
    "BatchNormalization": batch_norm_inference,
    # onnxruntime's optimiser writes this node at opsets that do not have it.
    "LayerNormalization": lambda b, node: layer_norm(b, node) if b.opset < 17 else None,
    "BatchNormInternal": batch_norm_in_training,
    "BatchNormalizationGrad": lambda b, node: stored_norm_gradients(b, required_inputs(node, 5), "batch"),
    "InvertibleLayerNormalizationGrad": invertible_norm_grad,
    "LayerNormalizationGrad": layer_norm_grad,
    "SimplifiedLayerNormalizationGrad": rms_norm_grad,
}
