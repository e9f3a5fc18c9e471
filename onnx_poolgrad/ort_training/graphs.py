"""The training and eval models, which are a step graph and its net with the parameters taken out."""

from __future__ import annotations

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import onnx
import onnx_ir as ir

from onnx_poolgrad.errors import UsageError, warn
from onnx_poolgrad.export import storage
from onnx_poolgrad.export.losses.options import LossOptions
from onnx_poolgrad.export.patterns import near_names
from onnx_poolgrad.export.pipeline import ExportOptions, export_in_place
from onnx_poolgrad.format.interface import Interface, name_of
from onnx_poolgrad.format.keys import GRAD_SUFFIX, NEXT_SUFFIX
from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.extraction import named_values
from onnx_poolgrad.graph.nodes import is_used, required_inputs, tensor_of
from onnx_poolgrad.graph.tidying import tidy
from onnx_poolgrad.inference.forward_record import forward_with_weights
from onnx_poolgrad.io.checkpoints.schema import Checkpoint, Tensors
from onnx_poolgrad.ort_training.errors import ApiError
from onnx_poolgrad.probing.runs import stored_bytes
from onnx_poolgrad.rewrites.backends.catalogue import STANDARD, for_users_net
from onnx_poolgrad.rewrites.pipeline import rewrite_in_place

Parameters = tuple[list[onnx.TensorProto], list[onnx.TensorProto]]
"""The trained ones, and the frozen ones."""

INPUT_GRADIENTS_KEY = "onnx_poolgrad.input_gradients"
"""Tells the inputs that have a gradient from parameters that a checkpoint lacks."""
_MOST_CHECKED_BYTES = 2**24
"""Export's check takes five times the model's size in memory."""


@dataclass(frozen=True)
class Graphs:
    training: ir.Model
    evaluation: ir.Model
    checkpoint: Checkpoint


def make_graphs(
    model: ir.Model, outputs: Sequence[str], wanted: Collection[str], frozen: Collection[str]
) -> Graphs:
    """Takes the model over, and copies no weight. `wanted` are the weights and inputs that get gradients.

    The first of `outputs` is the loss. A frozen name that the model lacks is passed over.
    """
    if not outputs:
        raise ApiError("the block returned no loss")
    graph = model.graph
    _part_named_copies(model, {*wanted, *frozen})
    data = [name_of(x) for x in graph.inputs if x.name in wanted and not x.is_initializer()]
    trained = set(wanted) - set(data)
    _check_trained(graph, trained, data)
    graph.outputs[:] = dict.fromkeys([*find_values(graph, outputs), *graph.outputs])
    stored = {n: v for n, v in graph.initializers.items() if n in trained or n in frozen}
    tensors = {name: tensor_of(value) for name, value in stored.items()}
    read = {name for name, value in stored.items() if is_used(value)}
    means = [name_of(required_inputs(n, 4)[3]) for n in graph if n.op_type == "BatchNormalization"]

    options = ExportOptions(
        LossOptions(None, outputs[0]),
        train=sorted(trained),
        freeze=() if trained else ["*"],
        wrt=data,
        shown=outputs[1:],
        inference_noise="keep",
        check=stored_bytes(model) <= _MOST_CHECKED_BYTES,
    )
    try:
        export_in_place(model, options)
    except UsageError as fault:
        raise ApiError(str(fault).replace("--train", "requires_grad")) from fault
    # Left out of the checkpoint, running statistics would never reach the eval or the inference model.
    results = set(map(name_of, graph.outputs))
    moving = {name: value for name, value in graph.initializers.items() if name + NEXT_SUFFIX in results}
    tensors |= {name: tensor_of(value) for name, value in moving.items() if name not in tensors}
    if set(means) - moving.keys():
        warn(
            "the model's BatchNormalization is not in training mode, and keeps using its stored statistics; "
            "onnxruntime-training would use each batch's. For that, export the net in training mode"
        )
    evaluation = _eval_model(model, len(set(outputs)), tensors)
    _seed_with_ones(model, outputs)
    _take_out(model, tensors, read)
    if data:
        model.metadata_props[INPUT_GRADIENTS_KEY] = json.dumps(data)
    parts = ({name: t for name, t in tensors.items() if (name in trained) == kind} for kind in (True, False))
    return Graphs(model, evaluation, Checkpoint(next(parts), next(parts)))


def find_values(graph: ir.Graph, names: Sequence[str]) -> list[ir.Value]:
    values = named_values(graph)
    for name in names:
        if name not in values:
            raise ApiError(f"the model has no tensor {name!r}; {near_names(str(name), values)}")
    return [values[name] for name in names]


def _part_named_copies(model: ir.Model, names: Collection[str]) -> None:
    """PyTorch stores equal tensors once. They stay tied, unless the script asks for a copy by its name."""
    if any(node.op_type == "Identity" and node.outputs[0].name in names for node in model.graph):
        storage.split_merged_tensors(model)
    storage.split_statistics(model)
    model.producer_name = "onnx-poolgrad"


def _check_trained(graph: ir.Graph, trained: Collection[str], data: Collection[str]) -> None:
    if not trained and not data:
        raise ApiError("there is nothing to train: requires_grad names no parameter")
    for name in sorted(set(trained) - graph.initializers.keys()):
        hint = near_names(name, graph.initializers)
        if name in named_values(graph):
            hint = "export_training_graph gives other tensors' gradients, with wrt"
        raise ApiError(f"requires_grad names {name!r}, which is no initializer or input of the model; {hint}")


def _eval_model(step: ir.Model, count: int, parameters: Collection[str]) -> ir.Model:
    """It keeps the nodes of all the net's outputs, which an export for inference may ask for."""
    record = forward_with_weights(step)
    graph = record.model.graph
    for value, name in zip(graph.outputs, record.outputs, strict=True):
        value.name = name
    for value in graph.inputs:
        if value.name in parameters:
            del graph.initializers[name_of(value)]
    rewrite_in_place(record.model, for_users_net(STANDARD))
    graph.outputs[:] = graph.outputs[:count]
    return record.model


def _seed_with_ones(step: ir.Model, outputs: Sequence[str]) -> None:
    """Also puts the script's outputs first."""
    graph, b = step.graph, Builder(step.opset_imports[""], "seed")
    loss, seed = find_values(graph, [outputs[0], outputs[0] + GRAD_SUFFIX])
    seed.replace_all_uses_with(b.Expand(b.constant_like(1, seed), b.shape(loss)))
    graph.inputs.remove(seed)
    graph.extend(b.nodes)
    graph.outputs[:] = dict.fromkeys([*find_values(graph, outputs), *graph.outputs])
    tidy(step)


def _take_out(step: ir.Model, tensors: Tensors, read: Collection[str]) -> None:
    """Leaves the parameters as the last inputs, in the forward model's order, and without values.

    One that export has built into the nodes, such as a Reshape's shape, keeps its value to be compared with.
    """
    graph, interface = step.graph, Interface(step)
    inputs = {name_of(value): value for value in graph.inputs}
    for name in tensors.keys() - inputs.keys():
        inputs[name] = interface.add_stored_input(name, tensors[name])
        if name not in read:
            del graph.initializers[name]
    for name in tensors:
        if is_used(inputs[name]):
            del graph.initializers[name]
    others = [value for name, value in inputs.items() if name not in tensors]
    graph.inputs[:] = [*others, *(inputs[name] for name in tensors)]
