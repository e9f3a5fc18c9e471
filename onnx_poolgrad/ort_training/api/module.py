"""The net, with its gradients."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime

from onnx_poolgrad.data.batches import non_finite
from onnx_poolgrad.errors import DataError, some_names, warn
from onnx_poolgrad.export.randomness import draw_seed
from onnx_poolgrad.format.interface import name_of
from onnx_poolgrad.format.keys import FORMAT_KEY, GRAD_SUFFIX, NEXT_SUFFIX
from onnx_poolgrad.format.metadata import json_entry
from onnx_poolgrad.format.roles import SEED
from onnx_poolgrad.graph.domains import DOMAIN
from onnx_poolgrad.graph.extraction import extract
from onnx_poolgrad.graph.known_values import Array
from onnx_poolgrad.graph.nodes import dtype_of, is_used
from onnx_poolgrad.io.checkpoints.storing import fits
from onnx_poolgrad.io.files import AnyPath
from onnx_poolgrad.io.models import load_model, load_weights, save_model
from onnx_poolgrad.ort_training.api.checkpoint_state import CheckpointState, Parameter
from onnx_poolgrad.ort_training.errors import ApiError
from onnx_poolgrad.ort_training.graphs import INPUT_GRADIENTS_KEY, find_values
from onnx_poolgrad.rewrites.backends.catalogue import STANDARD, for_users_net
from onnx_poolgrad.rewrites.pipeline import rewrite_in_place
from onnx_poolgrad.runtime.placement import Placement
from onnx_poolgrad.runtime.sessions import Buffers, Session, to_buffers
from onnx_poolgrad.trainer.locking import locked


class _Net:
    """A training or eval model, and what its inputs and outputs are for."""

    def __init__(self, path: AnyPath, state: CheckpointState, placement: Placement) -> None:
        self.model = load_model(path)
        load_weights(self.model)
        if FORMAT_KEY not in self.model.metadata_props:
            rewrite_in_place(self.model)
        graph, known = self.model.graph, state.parameters
        self.slots = {name_of(value): value for value in graph.inputs if name_of(value) in known}
        self.inputs = [
            name_of(v) for v in graph.inputs if not v.is_initializer() and v.name not in self.slots
        ]
        ours = {name_of(value) + suffix for value in graph.inputs for suffix in (GRAD_SUFFIX, NEXT_SUFFIX)}
        self.outputs = [name_of(value) for value in graph.outputs if value.name not in ours]
        self.built_in = {
            name: value.const_value.numpy()
            for name, value in self.slots.items()
            if value.const_value is not None and value.is_initializer() and not is_used(value)
        }
        with json_entry(self.model.metadata_props, INPUT_GRADIENTS_KEY, "[]") as names:
            self.differentiated = list(names)
        self.draws = SEED in map(name_of, graph.inputs)
        self.session = Session(self.model.clone(), [*self.slots, SEED], placement)


class Module:
    """Runs the training or the eval model on a CheckpointState's parameters.

    Each call in training mode adds to the gradients, until `lazy_reset_grad` starts them anew.
    """

    def __init__(
        self,
        train_model_uri: AnyPath,
        state: CheckpointState,
        eval_model_uri: AnyPath | None = None,
        device: str = "cpu",
        session_options: onnxruntime.SessionOptions | None = None,
    ) -> None:
        if device.partition(":")[0] != "cpu":
            raise ApiError(f"the device {device!r} is not supported; onnx_poolgrad.Trainer takes providers")
        self.training = True
        self.input_grads: dict[str, Array] = {}
        """For the inputs in `requires_grad`, from the last call in training mode."""
        self._state, self._lock = state, state._lock
        placement = Placement(None, options=session_options)
        self._threads = session_options and session_options.intra_op_num_threads
        self._is_reset = False
        self._step = _Net(train_model_uri, state, placement)
        self._evaluation = None if eval_model_uri is None else _Net(eval_model_uri, state, placement)
        self._check_state()
        self._gradients: dict[str, Any] = {}
        for parameter in self._parameters(trainable_only=True):
            slot = self._step.slots[parameter.name]
            parameter.grad = np.zeros(self._shape(parameter), dtype_of(slot).numpy())
            self._gradients[parameter.name + GRAD_SUFFIX] = parameter.grad

    @locked
    def __call__(self, *user_inputs: Any) -> Any:
        """The model's output, or a tuple of several: OrtValues if all the inputs are, and else arrays."""
        net = self._net()
        if len(user_inputs) != len(net.inputs):
            raise ApiError(f"the model takes {some_names(net.inputs)}, and got {len(user_inputs)} inputs")
        for name, fixed in self._step.built_in.items():
            if not np.allclose(self._state.parameters[name].data, fixed, atol=0, equal_nan=True):
                raise ApiError(f"{name!r} was changed, but it is a constant of the graph, and not a weight")
        batch = {SEED: draw_seed(None)} if net.draws else {}
        batch |= zip(net.inputs, map(_array, user_inputs), strict=True)
        parameters = self._buffers
        try:
            results = net.session.fetch(parameters, batch)
        except (DataError, RuntimeError) as fault:
            raise ApiError(f"the model failed on these inputs: {fault}") from fault
        if self.training:
            self._accumulate(results)
            self.input_grads = {name: results[name + GRAD_SUFFIX] for name in net.differentiated}
        outputs = [results[name] for name in net.outputs]
        if user_inputs and all(isinstance(value, onnxruntime.OrtValue) for value in user_inputs):
            outputs = list(map(_ort_value, outputs))
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    @locked
    def train(self, mode: bool = True) -> Module:
        self.training = mode
        return self

    def eval(self) -> Module:
        return self.train(False)

    @locked
    def lazy_reset_grad(self) -> None:
        """The next call in training mode replaces the gradients. Until then they can still be read."""
        self._is_reset = True

    def input_names(self) -> list[str]:
        return list(self._net().inputs)

    def output_names(self) -> list[str]:
        return list(self._net().outputs)

    def get_parameters_size(self, trainable_only: bool = True) -> int:
        """The number of their elements."""
        return sum(math.prod(self._shape(parameter)) for parameter in self._parameters(trainable_only))

    @locked
    def get_contiguous_parameters(self, trainable_only: bool = False) -> Any:
        """One float32 vector of the parameters, in the model's order. Its `numpy()` gives an array."""
        parts = [parameter.data.ravel() for parameter in self._floats(trainable_only)]
        return _ort_value(np.concatenate(parts))._ortvalue

    @locked
    def copy_buffer_to_parameters(self, buffer: Any, trainable_only: bool = True) -> None:
        """Takes what `get_contiguous_parameters` gives, another OrtValue or an array."""
        vector, size = _array(buffer), self.get_parameters_size(trainable_only)
        if vector.dtype != np.float32 or vector.size != size:
            raise ApiError(
                f"the buffer has {vector.size} {vector.dtype} numbers, "
                f"expected {size} of float32 with trainable_only={trainable_only}"
            )
        parameters = self._floats(trainable_only)
        ends = np.cumsum([math.prod(self._shape(parameter)) for parameter in parameters])
        for parameter, part in zip(parameters, np.split(vector.ravel(), ends[:-1]), strict=True):
            if parameter._data is None and not trainable_only:
                parameter._data = np.empty(self._shape(parameter), np.float32)
            parameter.data = part.reshape(self._shape(parameter))

    @locked
    def export_model_for_inferencing(
        self, inference_model_uri: AnyPath, graph_output_names: list[str]
    ) -> None:
        """Writes the part of the eval model that gives these tensors, with the present parameters."""
        source = self._eval_net().model
        if not graph_output_names or isinstance(graph_output_names, str):
            raise ApiError("graph_output_names must be a list of the inference model's outputs")
        model = extract(source, list(map(name_of, find_values(source.graph, graph_output_names))))
        for value in model.graph.inputs:
            if name_of(value) in self._state.parameters:
                value.const_value = ir.tensor(self._state.parameters[name_of(value)].data, name=value.name)
                model.graph.register_initializer(value)
        model.graph.inputs[:] = [value for value in model.graph.inputs if not value.is_initializer()]
        rewrite_in_place(model, for_users_net(STANDARD))
        for key in [key for key in model.metadata_props if key.startswith(DOMAIN)]:
            del model.metadata_props[key]
        save_model(model, inference_model_uri)

    def _net(self) -> _Net:
        return self._step if self.training else self._eval_net()

    def _eval_net(self) -> _Net:
        if self._evaluation is None:
            raise ApiError("this needs the eval model; give the Module its eval_model_uri")
        return self._evaluation

    @functools.cached_property
    def _buffers(self) -> Buffers:
        """Views of the parameters, whose arrays stay the same once a nominal checkpoint has been filled."""
        return to_buffers({name: parameter.data for name, parameter in self._state.parameters})

    def _accumulate(self, results: dict[str, Any]) -> None:
        moved = {
            name: results[name + NEXT_SUFFIX] for name in self._step.slots if name + NEXT_SUFFIX in results
        }
        if faulty := non_finite(moved):
            warn(f"the batch would make {faulty[0]!r} NaN or infinite, so no running statistic has moved")
        else:
            for name, statistic in moved.items():
                self._state.parameters[name] = statistic
        for name, total in self._gradients.items():
            if self._is_reset:
                np.copyto(total, results[name])
            else:
                total += results[name]
        self._is_reset = False

    def _parameters(self, trainable_only: bool) -> list[Parameter]:
        parameters = [self._state.parameters[name] for name in self._step.slots]
        return [parameter for parameter in parameters if parameter.requires_grad or not trainable_only]

    def _floats(self, trainable_only: bool) -> list[Parameter]:
        parameters = self._parameters(trainable_only)
        if others := [p.name for p in parameters if self._step.slots[p.name].dtype != ir.DataType.FLOAT]:
            raise ApiError(f"a buffer holds only float32, unlike {some_names(others)}")
        return parameters

    def _shape(self, parameter: Parameter) -> tuple[int, ...]:
        declared = self._step.slots[parameter.name].shape
        return declared.numpy() if declared is not None and declared.is_static() else parameter.data.shape

    def _check_state(self) -> None:
        step, parameters = self._step, self._state.parameters
        given = set(map(name_of, step.model.graph.outputs))
        others = [name for name in step.inputs if name not in step.differentiated]
        faults = [f"it lacks {name!r}" for name in others if name + GRAD_SUFFIX in given]
        for name, parameter in parameters:
            if parameter.requires_grad and (name not in step.slots or name + GRAD_SUFFIX not in given):
                faults.append(f"the model gives no gradient for {name!r}")
            if name not in step.slots or parameter._data is None:
                continue
            if not fits(ir.tensor(parameter.data), step.slots[name]):
                faults.append(f"{name!r} has another type or shape")
        if faults:
            raise ApiError(f"the checkpoint belongs to another model: {faults[0]}")


def _array(value: Any) -> Array:
    """OrtValues come wrapped or bare, and both have `numpy`."""
    return np.asarray(value.numpy() if hasattr(value, "numpy") else value, order="C")


def _ort_value(array: Array) -> onnxruntime.OrtValue:
    """One with memory of its own, as the bare value does not keep an array alive."""
    value = onnxruntime.OrtValue.ortvalue_from_shape_and_type(array.shape, array.dtype)
    value.update_inplace(array)
    return value
