"""Writes the files that training starts from."""

from __future__ import annotations

import dataclasses
import enum
import os
from collections.abc import Sequence
from pathlib import Path

import onnx
import onnx_ir as ir

from onnx_poolgrad.format.interface import name_of
from onnx_poolgrad.graph.known_values import LARGEST_TRACKED
from onnx_poolgrad.graph.nodes import tensor_of
from onnx_poolgrad.io.checkpoints.schema import Tensors
from onnx_poolgrad.io.checkpoints.writing import write_checkpoint
from onnx_poolgrad.io.models import load_model, load_weights, save_model, to_proto
from onnx_poolgrad.io.safe_writing import check_writable
from onnx_poolgrad.ort_training import onnxblock
from onnx_poolgrad.ort_training.errors import ApiError
from onnx_poolgrad.ort_training.graphs import make_graphs
from onnx_poolgrad.ort_training.onnxblock._graph_utils import names_of
from onnx_poolgrad.ort_training.onnxblock.model_accessor import building

__all__ = ["LossType", "OptimType", "generate_artifacts"]

_AnyPath = str | bytes | os.PathLike[str]


class LossType(enum.Enum):
    """The blocks of `onnxblock.loss`, with their defaults."""

    MSELoss = 1
    CrossEntropyLoss = 2
    BCEWithLogitsLoss = 3
    L1Loss = 4


class OptimType(enum.Enum):
    """The blocks of `onnxblock.optim`, with their defaults."""

    AdamW = 1
    SGD = 2


def generate_artifacts(
    model: onnx.ModelProto | str | os.PathLike[str],
    requires_grad: Sequence[str] | None = None,
    frozen_params: Sequence[str] | None = None,
    loss: LossType | onnxblock.Block | None = None,
    optimizer: OptimType | onnxblock.Block | None = None,
    artifact_directory: _AnyPath | None = None,
    prefix: str = "",
    ort_format: bool = False,
    custom_op_library: _AnyPath | None = None,
    additional_output_names: Sequence[str] | None = None,
    nominal_checkpoint: bool = False,
    loss_input_names: Sequence[str] | None = None,
) -> None:
    """Writes `training_model.onnx`, `eval_model.onnx`, `checkpoint` and `optimizer_model.onnx`.

    The loss block gets `loss_input_names`, by default all the model's outputs. Without one, the first of
    them is the loss. Without an optimizer there is no optimizer model.
    """
    if ort_format:
        raise ApiError("ort_format is not supported: only onnxruntime-training could train from such files")
    if custom_op_library is not None:
        onnxblock.custom_op_library(custom_op_library)
    trained, frozen = names_of(requires_grad or ()), names_of(frozen_params or ())
    if both := sorted(set(trained) & set(frozen)):
        raise ApiError(f"{both[0]!r} is in both requires_grad and frozen_params")
    loss_block = _block("loss", loss, LossType, onnxblock.loss) or onnxblock.blocks.PassThrough()
    optimizer_block = _block("optimizer", optimizer, OptimType, onnxblock.optim)
    folder = Path(os.fsdecode(artifact_directory or "."))
    check_writable(folder / f"{prefix}training_model.onnx")

    forward = load_model(model)
    for kind in ("training", "eval", "optimizer"):  # The model may lie where one of these will.
        load_weights(forward, only=(folder / f"{prefix}{kind}_model.onnx").resolve())
    forward, outputs = _with_loss(forward, loss_block, loss_input_names, isinstance(loss, onnxblock.Block))
    graphs = make_graphs(forward, (*outputs, *names_of(additional_output_names or ())), trained, frozen)
    models = {"training": graphs.training, "eval": graphs.evaluation}
    if optimizer_block is not None:
        parts = graphs.checkpoint.trained, graphs.checkpoint.frozen
        with onnxblock.empty_base(graphs.training.opset_imports[""]) as built:
            optimizer_block(tuple(map(_outlines, parts)))
        models["optimizer"] = load_model(built.model)

    for kind, each in models.items():
        save_model(each, folder / f"{prefix}{kind}_model.onnx")
    write_checkpoint(graphs.checkpoint, folder / f"{prefix}checkpoint")
    if nominal_checkpoint:
        nominal = dataclasses.replace(graphs.checkpoint, is_nominal=True)
        write_checkpoint(nominal, folder / f"{prefix}nominal_checkpoint")


def _with_loss(
    model: ir.Model, loss: onnxblock.Block, predictions: Sequence[str] | None, is_own: bool
) -> tuple[ir.Model, tuple[str, ...]]:
    """Also gives the block's results. Only a script's own block, which may read them, gets the weights."""
    graph = model.graph
    stored = {name: tensor_of(value) for name, value in graph.initializers.items()}
    held = {name: tensor for name, tensor in stored.items() if not is_own and tensor.size > LARGEST_TRACKED}
    declared = set(map(name_of, graph.inputs))
    for name, tensor in held.items():
        value = graph.initializers.pop(name)
        value.type, value.shape = ir.TensorType(tensor.dtype), ir.Shape(tensor.shape.numpy())
        value.const_value = None
        graph.inputs.extend([] if name in declared else [value])
    with building(to_proto(model)) as built:
        outputs = names_of(loss(*names_of(predictions or list(map(name_of, graph.outputs)))))
    graph = (model := load_model(built.model)).graph
    inputs = {name_of(value): value for value in graph.inputs}
    for name in stored if held else ():  # The parameters keep the file's order.
        value = inputs[name] if name in held else graph.initializers.pop(name)
        value.const_value = held.get(name, value.const_value)
        graph.register_initializer(value)
    graph.inputs[:] = [x for x in graph.inputs if x.name in declared or x.name not in held]
    return model, outputs


def _outlines(tensors: Tensors) -> list[onnx.TensorProto]:
    """An optimizer's block needs no values."""
    return [
        onnx.TensorProto(name=name, data_type=x.dtype, dims=x.shape.numpy()) for name, x in tensors.items()
    ]


def _block(what: str, given: object, kinds: type[enum.Enum], home: object) -> onnxblock.Block | None:
    block = getattr(home, given.name)() if isinstance(given, kinds) else given
    if block is None or isinstance(block, onnxblock.Block):
        return block
    raise ApiError(f"the {what} is {given!r}, expected a {kinds.__name__} or a Block of this package")
