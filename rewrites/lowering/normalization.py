"""Batch and layer normalisation. The half types are worked in float32."""

from __future__ import annotations

import onnx_ir as ir

from onnx_poolgrad.builder import Builder, product
from onnx_poolgrad.graph.editing import Replacement, Rule
from onnx_poolgrad.graph.nodes import OpKey, attributes, optional_input, rank_of, required_inputs
from onnx_poolgrad.graph.reuse import reusing
from onnx_poolgrad.schemas import MICROSOFT

_FIRST_OPSET_WITH_LAYER_NORM = 17


def _widened(b: Builder, like: ir.Value, *values: ir.Value) -> list[ir.Value]:
    return [b.cast(value, b.accumulator_type(like)) for value in values]


def _narrowed(b: Builder, *pairs: tuple[ir.Value, ir.Value]) -> list[ir.Value]:
    return [b.cast_like(value, like) for value, like in pairs]


def _all_but_channels(x: ir.Value) -> list[int]:
    return [0, *range(2, rank_of(x))]


def _per_channel(b: Builder, vector: ir.Value, x: ir.Value) -> ir.Value:
    return b.Reshape(vector, [-1, *[1] * (rank_of(x) - 2)])


@reusing
def batch_norm_training(b: Builder, node: ir.Node) -> Replacement:
    """onnxruntime's own training mode writes over its inputs, so the statistics are spelt out."""
    stored = required_inputs(node, 5)
    x, scale, bias, old_mean, old_variance = _widened(b, stored[0], *stored)
    epsilon, momentum = attributes(node).get("epsilon", 1e-5), attributes(node).get("momentum", 0.9)

    mean = b.reduce("ReduceMean", x, _all_but_channels(x))
    centred = b.Sub(x, _per_channel(b, mean, x))
    variance = b.reduce("ReduceMean", b.Mul(centred, centred), _all_but_channels(x))
    y = b.BatchNormalization(x, scale, bias, mean, variance, epsilon=epsilon)

    new_mean = b.Add(b.Mul(old_mean, momentum), b.Mul(mean, 1 - momentum))
    new_variance = b.Add(b.Mul(old_variance, momentum), b.Mul(variance, 1 - momentum))
    inverse_deviation = b.Div(1, b.Sqrt(b.Add(variance, epsilon)))
    return _narrowed(
        b,
        (y, stored[0]),
        (new_mean, stored[3]),
        (new_variance, stored[4]),
        (mean, stored[3]),
        (inverse_deviation, stored[4]),
    )


@reusing
def batch_norm_grad(b: Builder, node: ir.Node) -> Replacement:
    stored = required_inputs(node, 5)
    dy, x, scale, mean, inverse_deviation = _widened(b, stored[1], *stored)
    axes = _all_but_channels(x)
    count = product([b.size(x, axis) for axis in axes])

    centred = b.Sub(x, _per_channel(b, mean, x))
    d_bias = b.reduce("ReduceSum", dy, axes)
    d_scale = b.Mul(b.reduce("ReduceSum", b.Mul(dy, centred), axes), inverse_deviation)

    slope = b.Div(b.Mul(d_scale, inverse_deviation), count)
    # With these statistics the node is one pass of centred * slope + offset.
    zeros = b.zeros(b.shape(mean), mean)
    explained = b.BatchNormalization(centred, slope, b.Div(d_bias, count), zeros, zeros, epsilon=1.0)
    dx = b.Mul(b.Sub(dy, explained), _per_channel(b, b.Mul(scale, inverse_deviation), x))
    return _narrowed(b, (dx, stored[1]), (d_scale, stored[2]), (d_bias, stored[2]))


def batch_norm_inference(b: Builder, node: ir.Node) -> Replacement | None:
    """onnxruntime-training's eval models leave training mode but keep its outputs, which is invalid."""
    if len(node.outputs) == 1 or attributes(node).get("training_mode"):
        return None
    inputs = required_inputs(node, 5)
    return b.BatchNormalization(*inputs, **attributes(node)), inputs[3], inputs[4]


def _layer_axes(node: ir.Node, x: ir.Value) -> tuple[list[int], list[int]]:
    """The axes that are kept apart, and those that are normalised."""
    first = attributes(node).get("axis", -1) % rank_of(x)
    return list(range(first)), list(range(first, rank_of(x)))


def early_layer_norm(b: Builder, node: ir.Node) -> Replacement | None:
    """onnxruntime's optimiser writes this node at opsets that do not have it."""
    if b.opset >= _FIRST_OPSET_WITH_LAYER_NORM:
        return None
    (stored, scale), bias = required_inputs(node, 2), optional_input(node, 2)
    (x,), (_, axes) = _widened(b, stored, stored), _layer_axes(node, stored)
    mean = b.reduce("ReduceMean", x, axes, keepdims=True)
    centred = b.Sub(x, mean)
    variance = b.reduce("ReduceMean", b.Mul(centred, centred), axes, keepdims=True)
    inverse_deviation = b.Div(1, b.Sqrt(b.Add(variance, attributes(node).get("epsilon", 1e-5))))
    y = b.Mul(b.cast_like(b.Mul(centred, inverse_deviation), stored), scale)
    return y if bias is None else b.Add(y, bias), mean, inverse_deviation


@reusing
def layer_norm_grad(b: Builder, node: ir.Node) -> Replacement:
    stored = required_inputs(node, 5)
    dy, x, scale, mean, inverse_deviation = _widened(b, stored[1], *stored)
    outer, inner = _layer_axes(node, x)

    normalised = b.Mul(b.Sub(x, mean), inverse_deviation)
    d_normalised = b.Mul(dy, scale)
    slope = b.reduce("ReduceMean", b.Mul(d_normalised, normalised), inner, keepdims=True)
    explained = b.Add(b.Mul(normalised, slope), b.reduce("ReduceMean", d_normalised, inner, keepdims=True))
    dx = b.Mul(b.Sub(d_normalised, explained), inverse_deviation)
    d_scale = b.reshape(b.reduce("ReduceSum", b.Mul(dy, normalised), outer), b.shape(scale))
    d_bias = b.reshape(b.reduce("ReduceSum", dy, outer), b.shape(scale))
    return _narrowed(b, (dx, stored[1]), (d_scale, stored[2]), (d_bias, stored[2]))


RULES: dict[OpKey, Rule] = {
    ("", "BatchNormalization"): batch_norm_inference,
    ("", "LayerNormalization"): early_layer_norm,
    (MICROSOFT, "BatchNormInternal"): batch_norm_training,
    (MICROSOFT, "BatchNormalizationGrad"): batch_norm_grad,
    (MICROSOFT, "LayerNormalizationGrad"): layer_norm_grad,
}
