"""Gives every stored tensor of a forward model an initializer of its own, however the exporter wrote it."""

from __future__ import annotations

import re

import numpy as np
import onnx_ir as ir

from onnx_poolgrad.autodiff.running_statistics import (
    tracks_nothing,
    unchain_statistics,
    uses_batch_statistics,
)
from onnx_poolgrad.errors import ModelError, UnsupportedError
from onnx_poolgrad.export.weights.contents import sample
from onnx_poolgrad.export.weights.names import has_pytorch_names
from onnx_poolgrad.format.interface import Interface, name_of
from onnx_poolgrad.format.recipe import LEARNING_RATE
from onnx_poolgrad.graph.facts import fact_of
from onnx_poolgrad.graph.matching import look_through
from onnx_poolgrad.graph.names import is_provisional
from onnx_poolgrad.graph.nodes import describe, op_key, required_inputs, tensor_of
from onnx_poolgrad.graph.pytorch_calls import UNBIASED_KEY
from onnx_poolgrad.graph.shape_inference import declare

KEEP_AS_STORED = "onnx-poolgrad"
"""The producer of a model whose user names each tensor to train, as onnxruntime-training's API has it."""

_STATISTICS = (3, 4)
_LITERAL, _MERGED = "onnx_poolgrad.literal", "onnx_poolgrad.merged"
# PyTorch's older exporter stores equal tensors once, and restores the other names by such nodes.
_MERGED_BY_PYTORCH = re.compile(r"Identity_\d+")


def lift_constants(graph: ir.Graph) -> None:
    """Turns the float Constant nodes that the file had into initializers."""
    for node in graph:
        if op_key(node) != ("", "Constant") or is_provisional(output := node.outputs[0]):
            continue
        tensor = ir.convenience.get_const_tensor(output)
        if tensor is not None and tensor.dtype.is_floating_point() and not output.is_graph_output():
            _store_in_place_of(node, tensor).meta[_LITERAL] = True


def was_literal(value: ir.Value) -> bool:
    return _LITERAL in value.meta


def was_merged(value: ir.Value) -> bool:
    """Whether `split_merged_tensors` made it."""
    return _MERGED in value.meta


def split_merged_tensors(model: ir.Model) -> None:
    """Any other Identity of a weight ties two layers together, and stays."""
    if model.producer_name == KEEP_AS_STORED or not has_pytorch_names(model):
        return
    for node in model.graph:
        if _MERGED_BY_PYTORCH.fullmatch(node.name or "") and not node.outputs[0].is_graph_output():
            _copy_if_stored(node.outputs[0]).meta[_MERGED] = True


def split_statistics(model: ir.Model) -> list[ir.Value]:
    """The running statistics of training-mode BatchNorm. Only two uses of one layer still share any."""
    interface, statistics = Interface(model), []
    for node in list(filter(uses_batch_statistics, model.graph.all_nodes())):
        if node.graph is not model.graph:
            raise UnsupportedError(f"{describe(node)} is in training mode inside a subgraph")
        unchain_statistics(node)
        for index in () if tracks_nothing(node) else _STATISTICS:
            value = _copy_if_stored(required_inputs(node, 5)[index])
            if (maker := value.producer()) is not None:
                raise UnsupportedError(
                    f"the running statistics of {describe(node)} are computed by {describe(maker)}, "
                    "so training cannot move them; store them as they are used"
                )
            if value.const_value is None:  # They are data, and the caller's to move.
                continue
            if any(at != index or not _same_layer(user, node) for user, at in value.uses()):
                name = interface.unused_name(name_of(value))
                value = interface.add_initializer(name, lazy_copy(value.const_value))
                node.replace_input_with(index, value)
            statistics.append(value)
    return statistics


def make_inputs(graph: ir.Graph, stored: set[ir.Value]) -> None:
    for value in graph.initializers.values():
        if value in stored:
            # A trainer may add the recipe later, and would take the weight for a part of it.
            if value.name == LEARNING_RATE or name_of(value).startswith("recipe/"):
                raise ModelError(f"a step graph keeps the name {value.name!r} for itself; rename that weight")
            declare(value, fact_of(value))
            graph.inputs.append(value)


def _same_layer(one: ir.Node, other: ir.Node) -> bool:
    first = 3 if UNBIASED_KEY in one.metadata_props else 1  # In PyTorch's files, the statistics tell.
    return uses_batch_statistics(one) and one.inputs[first:] == other.inputs[first:]


def _copy_if_stored(value: ir.Value) -> ir.Value:
    """Replaces an Identity of an initializer by an initializer."""
    source = look_through(value, ["Identity"])
    if (last := value.producer()) is None or not source.is_initializer() or source.const_value is None:
        return value
    return _store_in_place_of(last, source.const_value)


def _store_in_place_of(node: ir.Node, tensor: ir.TensorProtocol) -> ir.Value:
    graph, (old,) = node.graph, node.outputs
    assert graph is not None
    new = ir.val(old.name, const_value=lazy_copy(tensor))
    old.replace_all_uses_with(new, replace_graph_outputs=True)
    graph.remove(node, safe=True)
    graph.register_initializer(new)
    return new


def is_copy_of(first: ir.Value, other: ir.Value) -> bool:
    """Reads the whole of two stored tensors only if they begin alike."""
    return (
        np.array_equal(sample(first), sample(other))
        and tensor_of(first).tobytes() == tensor_of(other).tobytes()
    )


def lazy_copy(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    """The same contents, not yet read, in an object that can have another name."""
    return ir.LazyTensor(lambda: tensor, tensor.dtype, ir.Shape(tensor.shape.numpy()))
