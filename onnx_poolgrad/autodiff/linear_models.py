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
    _transform(node, "NONE")
    return [_layer(model, b, node, *_weights(node, attributes(node).get("targets", 1)))]


def _classifier(model: ir.Model, b: Builder, node: ir.Node) -> list[ir.Value]:
    given, transform = attributes(node), _transform(node, "LOGISTIC", "NONE", "SOFTMAX")
    table: ir.TensorProtocol = ir.tensor(np.array(given.get("classlabels_ints", ()), np.int64))
    if names := given.get("classlabels_strings"):
        table = ir.StringTensor(np.array([name.encode() for name in names], object))
    if table.size < 2 or len(given.get("intercepts", ())) != table.size:
        raise UnsupportedError(f"{describe(node)} needs coefficients and an intercept for each class")
    weight, bias = _weights(node, table.size)
    # For two classes scikit-learn has one row, which skl2onnx also writes with the other sign.
    if table.size == 2 and (weight[:, 0] == -weight[:, 1]).all() and bias[0] == -bias[1]:
        z = _layer(model, b, node, weight[:, 1:], bias[1:])
        if transform == "LOGISTIC":
            scores = b.Concat(b.Sub(1, p := b.Sigmoid(z)), p, axis=1)
        else:
            scores = b.Concat(b.Neg(z), z, axis=1)
        ranked = scores
    else:
        ranked = _layer(model, b, node, weight, bias)
        scores = b.Sigmoid(ranked) if transform == "LOGISTIC" else ranked
    if transform == "SOFTMAX":
        scores = b.Softmax(scores, axis=1)
        _drop_normalizers(node.outputs[1])
    return [b.Gather(_stored(model, "classes", table), b.ArgMax(ranked, axis=1, keepdims=0)), scores]


def _transform(node: ir.Node, *known: str) -> str:
    if (name := str(attributes(node).get("post_transform", "NONE"))) not in known:
        raise UnsupportedError(f"{describe(node)} has the post_transform {name}, which cannot be trained")
    return name


def _drop_normalizers(probabilities: ir.Value) -> None:
    """They sum to 1 already, and a new last layer is looked for right before its softmax."""
    for reader in probabilities.consumers():
        if reader.op_type == "Normalizer" and attributes(reader).get("norm") == "L1":
            reader.domain, reader.op_type = "", "Identity"
            reader.attributes.clear()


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
