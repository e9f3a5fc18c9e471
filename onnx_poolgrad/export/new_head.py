"""Gives a head to an encoder or a backbone that has none: mean pooling and a dense layer."""

from __future__ import annotations

import dataclasses
import re

import numpy as np
import onnx_ir as ir

from onnx_poolgrad.errors import UnsupportedError
from onnx_poolgrad.export.heads import is_residual, last_layers
from onnx_poolgrad.export.layers import stored_source
from onnx_poolgrad.export.losses.axes import batch_axis
from onnx_poolgrad.export.losses.class_axes import is_layer
from onnx_poolgrad.export.losses.embeddings import data_of, feature_axis, mean_pooled, preferred_embedding
from onnx_poolgrad.export.losses.options import LossOptions
from onnx_poolgrad.export.losses.predictions import find_predictions, is_called_scores, is_float
from onnx_poolgrad.export.losses.squashing import find_squashing
from onnx_poolgrad.format.interface import Interface, name_of, public_dims
from onnx_poolgrad.graph import traits
from onnx_poolgrad.graph.builder import WeightKeepingBuilder
from onnx_poolgrad.graph.facts import Fact, dims_of
from onnx_poolgrad.graph.names import settle_names
from onnx_poolgrad.graph.nodes import dtype_of, subgraphs
from onnx_poolgrad.graph.shape_inference import declare, declared
from onnx_poolgrad.graph.tidying import remove_unused
from onnx_poolgrad.graph.walking import downstream, item_inputs, upstream

_LOGITS, _LAYER = "logits", "classifier"
_FEATURES_NAME = re.compile(
    r"\w*(hidden(_states?)?|embed(ding)?s?|feat(ure)?s?|(pooled|pooler|sequence)_output|pooled)",
    re.IGNORECASE,
)
_NONLINEAR = (
    traits.UNARY - {"Exp", "Identity", "Log", "Neg"} | traits.RECURRENT | {"Clip", "PRelu", "ReduceL2"}
)
_FOR_EACH_TOKEN = ("ctc", "next-token")


def add_missing_head(model: ir.Model, options: LossOptions) -> LossOptions:
    """If the net ends in features, makes `logits` its only output. Returns the options that then hold.

    The layer has a single output and no values yet. `replace_heads` gives it both.
    """
    if (features := _features(model, options)) is None:
        return options
    graph, axis = model.graph, feature_axis(model.graph, features)
    sizes = dims_of(features)[axis], *(declared(features).dims or ())[axis : axis + 1]
    width = next((size for size in sizes if isinstance(size, int)), None)
    if width is None:
        raise UnsupportedError(f"--classes needs the size of axis {axis} of {features.name!r}; declare it")
    graph.outputs.clear()
    interface, b = Interface(model), WeightKeepingBuilder(model.opset_imports[""], _LAYER)
    is_taken = any(name.startswith(f"{_LAYER}.") for name in graph.initializers)
    layer, dtype = interface.unused_name(_LAYER) if is_taken else _LAYER, dtype_of(features)
    weight, bias = (
        interface.add_initializer(f"{layer}.{name}", ir.tensor(np.zeros(dims, dtype.numpy())))
        for name, dims in (("weight", [1, width]), ("bias", [1]))
    )
    if any(loss in _FOR_EACH_TOKEN for loss in options.losses):
        x = b.channels_last(features) if axis == 1 else features
        logits = b.Add(b.MatMul(x, b.transpose(weight, [1, 0])), bias)
    else:
        logits = b.Gemm(b.cast(mean_pooled(b, features, axis), dtype), weight, bias, transB=1)
    interface.add_nodes(b)
    # The batch's name is right even where a Reshape hides it. The 1 gives way to the number of classes.
    batch = (public_dims(features) or [])[batch_axis(data_of(features), features)]
    dims = [batch, 1] if len(dims_of(logits)) == 2 else [*dims_of(logits)[:-1], 1]
    declare(interface.add_output(_LOGITS, logits), Fact(dtype, dims))
    remove_unused(graph)
    settle_names(graph)
    return dataclasses.replace(options, prediction=None)


def _features(model: ir.Model, options: LossOptions) -> ir.Value | None:
    if options.loss_output is not None or max(len(options.losses), len(options.predictions)) > 1:
        return None
    results = (
        find_predictions(model, options) if options.predictions else [*filter(is_float, model.graph.outputs)]
    )
    if not results or any(map(_comes_from_a_head, results)):
        return None
    chosen = preferred_embedding(results)
    return chosen if _is_called_features(chosen) or _holds_features(model.graph, chosen) else None


def _comes_from_a_head(value: ir.Value) -> bool:
    if is_called_scores(value) or _is_called_features(value) or not (layers := last_layers(value)):
        return is_called_scores(value)
    # SqueezeNet's head is a pointwise convolution, a ReLU and a mean. VGG's and MobileNet's bodies end alike.
    after = {node.op_type for node in layers[0].successors()}
    is_pointwise = all(size == 1 for size in dims_of(layers[0].inputs[1])[2:])
    is_body = layers[0].op_type == "Conv" and ("Clip" in after or ("Relu" in after and not is_pointwise))
    return not (is_body and all(size == 1 for size in dims_of(value)[2:]))


def _is_called_features(value: ir.Value) -> bool:
    return bool(_FEATURES_NAME.fullmatch(name_of(value)))


def _holds_features(graph: ir.Graph, value: ir.Value) -> bool:
    """Scores come straight from their layer. Features pass a norm, an activation or a shortcut."""

    def sources(node: ir.Node) -> list[ir.Value]:
        is_end = is_layer(node) or subgraphs(node) or node.op_type == "DynamicQuantizeLinear"
        return [] if is_end else item_inputs(node)

    computed = downstream(graph, [x for x in graph.inputs if not x.is_initializer()], item_inputs)
    last = [node for y in upstream([value], sources) if y in computed and (node := y.producer())]
    if find_squashing(value) or any(node.domain == "ai.onnx.ml" for node in last):
        return False
    return is_residual([node for node in last if is_layer(node)]) or any(
        node.op_type in _NONLINEAR
        or any(kind in node.op_type for kind in ("Gelu", "Norm"))
        or (node.op_type == "Gather" and stored_source(node.inputs[0]))
        for node in last
    )
