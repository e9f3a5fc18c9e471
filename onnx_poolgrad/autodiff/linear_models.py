"""Spells out scikit-learn's linear models, whose weights are attributes and so could not be trained."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnx_poolgrad.errors import ModelError, UnsupportedError
from onnx_poolgrad.format.interface import Interface
from onnx_poolgrad.graph.builder import Builder, WeightKeepingBuilder
from onnx_poolgrad.graph.editing import replace
from onnx_poolgrad.graph.extraction import named_values
from onnx_poolgrad.graph.facts import dims_of
from onnx_poolgrad.graph.known_values import Array
from onnx_poolgrad.graph.nodes import attributes, describe, label, required_inputs
from onnx_poolgrad.graph.shape_inference import infer_model

_DOMAIN = "ai.onnx.ml"


def expand_linear_models(model: ir.Model) -> None:
    """Takes an inferred model, and leaves it inferred."""
    kinds = {"LinearClassifier": _classifier, "LinearRegressor": _regressor}
    for node in [node for node in model.graph if node.domain == _DOMAIN and node.op_type in kinds]:
        b = WeightKeepingBuilder(model.opset_imports[""], label(node))
        replace(node, b, kinds[node.op_type](model, b, node))
        infer_model(model)


def _regressor(model: ir.Model, b: Builder, node: ir.Node) -> list[ir.Value]:
    if (transform := attributes(node).get("post_transform", "NONE")) != "NONE":
        raise UnsupportedError(
            f"{describe(node)} has the post_transform {transform}, which cannot be trained"
        )
    return [_layer(model, b, node, *_weights(node, attributes(node).get("targets", 1)))]


def _classifier(model: ir.Model, b: Builder, node: ir.Node) -> list[ir.Value]:
    given = attributes(node)
    names, transform = given.get("classlabels_strings"), given.get("post_transform", "NONE")
    classes = list(names or given.get("classlabels_ints", ()))
    if transform not in ("LOGISTIC", "NONE", "SOFTMAX"):
        raise UnsupportedError(
            f"{describe(node)} has the post_transform {transform}, which cannot be trained"
        )
    if len(classes) < 2 or len(given.get("intercepts", ())) != len(classes):
        raise UnsupportedError(
            f"{describe(node)} needs a row of coefficients and an intercept for each class"
        )
    weight, bias = _weights(node, len(classes))
    # For two classes scikit-learn has one row, which skl2onnx also writes with the other sign.
    is_mirrored = len(classes) == 2 and (weight[:, 0] == -weight[:, 1]).all() and bias[0] == -bias[1]
    if is_mirrored:
        z = _layer(model, b, node, weight[:, 1:], bias[1:])
        if transform == "LOGISTIC":
            p = b.Sigmoid(z)
            scores = b.Concat(b.Sub(1, p), p, axis=1)
        logits = b.Concat(b.Neg(z), z, axis=1)
    else:
        logits = _layer(model, b, node, weight, bias)
        scores = b.Sigmoid(logits)
    if transform != "LOGISTIC":
        scores = b.Softmax(logits, axis=1) if transform == "SOFTMAX" else logits
    best = b.ArgMax(scores if is_mirrored else logits, axis=1, keepdims=0)
    table = (
        ir.StringTensor(np.array([x.encode() for x in classes], object))
        if names
        else ir.tensor(np.array(classes, np.int64))
    )
    return [b.Gather(_stored(model, "classes", table), best), scores]


def _weights(node: ir.Node, outputs: int) -> tuple[Array, Array]:
    given = attributes(node)
    weight = np.array(given.get("coefficients", ()), np.float32)
    bias = np.array(given.get("intercepts") or [0] * outputs, np.float32)
    if outputs < 1 or not weight.size or weight.size % outputs or len(bias) != outputs:
        raise ModelError(f"the coefficients and intercepts of {describe(node)} do not fit {outputs} outputs")
    return weight.reshape(outputs, -1).T, bias


def _layer(model: ir.Model, b: Builder, node: ir.Node, weight: Array, bias: Array) -> ir.Value:
    (x,) = required_inputs(node, 1)
    x = b.cast(x, ir.DataType.FLOAT)
    x = x if len(dims_of(x)) == 2 else b.Reshape(x, [-1, len(weight)])
    product = b.MatMul(x, _stored(model, "coefficients", ir.tensor(np.ascontiguousarray(weight))))
    return b.Add(product, _stored(model, "intercepts", ir.tensor(bias)))


def _stored(model: ir.Model, name: str, tensor: ir.TensorProtocol) -> ir.Value:
    interface = Interface(model)
    is_taken = name in named_values(model.graph)
    return interface.add_initializer(interface.unused_name(name) if is_taken else name, tensor)
