"""Puts a checkpoint's values into a step graph."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnx_poolgrad.errors import FileError, warn
from onnx_poolgrad.format.keys import GRAD_SUFFIX
from onnx_poolgrad.graph.facts import fact_of, may_equal
from onnx_poolgrad.graph.nodes import is_used, tensor_of
from onnx_poolgrad.io.checkpoints.reading import read_checkpoint
from onnx_poolgrad.io.checkpoints.schema import MOMENTS, Checkpoint, Tensors
from onnx_poolgrad.io.files import AnyPath

_CARRIED = "checkpoint/"
"""Starts the inputs that no node reads, and that keep AdamW's state until a trainer adds the optimizer."""
CARRIED_STEP = "step"


def store_weights(model: ir.Model, path: AnyPath) -> None:
    """Makes each weight the default of the input with its name."""
    checkpoint, graph = read_checkpoint(path), model.graph
    if any(isinstance(value.type, ir.SequenceType) for value in graph.inputs):
        warn("an optimizer model takes its weights as sequences, which a file cannot store; it holds none")
        return
    inputs = {value.name: value for value in graph.inputs}
    weights = checkpoint.frozen | checkpoint.trained
    trained = [(value.name or "").removesuffix(GRAD_SUFFIX) for value in graph.outputs]
    faults = [f"the model has no input {name!r}" for name in checkpoint.trained if name not in inputs]
    faults += [f"it lacks {name!r}" for name in trained if name in inputs and name not in weights]
    stored = {inputs[name]: tensor for name, tensor in weights.items() if name in inputs}
    faults += [
        f"{value.name!r} is {tensor.dtype} {tensor.shape} there and {value.dtype} {value.shape} in the model"
        for value, tensor in stored.items()
        if not fits(tensor, value)
    ]
    if faults or not stored:
        others = f", and {len(faults) - 1} more do not match" if len(faults) > 1 else ""
        cause = faults[0] if faults else "they share no weight"
        raise FileError(f"the checkpoint {path} belongs to another model: {cause}{others}")
    for value, tensor in stored.items():
        value.const_value = tensor
        graph.register_initializer(value)
    if checkpoint.trained.keys() & set(trained):
        _carry(graph, _adamw_state(checkpoint, path))


def take_carried(graph: ir.Graph) -> Tensors:
    """Removes the optimizer's state from the graph: `step`, and each `<weight>/exp_avg` and `exp_avg_sq`."""
    carried: Tensors = {}
    for name, value in list(graph.initializers.items()):
        if name.startswith(_CARRIED) and value.is_graph_input() and not is_used(value):
            carried[name.removeprefix(_CARRIED)] = tensor_of(value)
            graph.inputs.remove(value)
            del graph.initializers[name]
    return carried


def fits(tensor: ir.TensorProtocol, value: ir.Value) -> bool:
    return tensor.dtype == value.dtype and may_equal(tensor.shape.numpy(), fact_of(value).dims)


def _adamw_state(checkpoint: Checkpoint, path: AnyPath) -> Tensors:
    state = checkpoint.optimizer
    if state is None or not any(MOMENTS[1] in moments for moments in state.moments.values()):
        return {}
    carried: Tensors = {CARRIED_STEP: ir.tensor(np.array(state.step, np.int64))}
    for name, weight in checkpoint.trained.items():
        for moment, ours in zip(MOMENTS, ("exp_avg", "exp_avg_sq"), strict=True):
            tensor = state.moments.get(name, {}).get(moment)
            if tensor is None or tensor.shape != weight.shape:
                raise FileError(f"the checkpoint {path} has no {moment} that fits {name!r}")
            carried[f"{name}/{ours}"] = tensor
    return carried


def _carry(graph: ir.Graph, state: Tensors) -> None:
    take_carried(graph)  # An earlier checkpoint's state belongs to other weights.
    for name, tensor in state.items():
        value = ir.val(_CARRIED + name, tensor.dtype, tensor.shape.numpy(), const_value=tensor)
        graph.register_initializer(value)
        graph.inputs.append(value)
