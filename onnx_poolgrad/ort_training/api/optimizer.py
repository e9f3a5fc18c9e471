"""Moves the parameters by their gradients."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import onnx_ir as ir

from onnx_poolgrad.data.batches import Arrays, non_finite
from onnx_poolgrad.format.interface import name_of
from onnx_poolgrad.format.keys import NEXT_SUFFIX
from onnx_poolgrad.io.checkpoints.schema import MOMENTS
from onnx_poolgrad.io.files import AnyPath
from onnx_poolgrad.ort_training.api.module import Module
from onnx_poolgrad.ort_training.api.update_graph import NORMS, read_update, trial_of
from onnx_poolgrad.ort_training.errors import ApiError, NotFiniteError
from onnx_poolgrad.ort_training.onnxblock.optim import GRADIENTS, MOMENT_INPUTS, RATE, STEP, WEIGHTS
from onnx_poolgrad.runtime.opening import to_array
from onnx_poolgrad.runtime.sessions import Buffers, Session, to_buffers
from onnx_poolgrad.trainer.locking import locked


class Optimizer:
    """Runs an optimizer model on a Module's parameters. Its moments live in the CheckpointState."""

    def __init__(self, optimizer_uri: AnyPath, module: Module) -> None:
        self._lock, self._progress = module._lock, module._state._progress
        self._parameters = module._parameters(trainable_only=True)
        update = read_update(optimizer_uri, [module._step.slots[p.name] for p in self._parameters])
        lists = {name_of(value).partition("/")[0] for value in update.graph.inputs}
        self._moments = {
            name: moment for name, moment in zip(MOMENT_INPUTS, MOMENTS, strict=True) if name in lists
        }
        self._fit_moments(module)
        self._updated = [name_of(value).removesuffix(NEXT_SUFFIX) for value in update.graph.outputs]
        self._trial = Session(trial_of(update), (), module._threads)
        self._update = Session(update, (), module._threads)

    @locked
    def _fit_moments(self, module: Module) -> None:
        progress = self._progress
        if not progress.moments:
            progress.moments = {
                p.name: {moment: ir.Tensor(np.zeros_like(p.grad)) for moment in self._moments.values()}
                for p in self._parameters
            }
        for parameter in self._parameters:
            for moment in self._moments.values():
                stored = progress.moments.get(parameter.name, {}).get(moment)
                if stored is None or stored.shape.numpy() != module._shape(parameter):
                    raise ApiError(
                        f"the checkpoint's optimizer state has no {moment} that fits {parameter.name!r}; "
                        "to change the optimizer, save the checkpoint without that state"
                    )

    @locked
    def step(self) -> None:
        """Changes nothing if a gradient or a result is not finite, and raises an error."""
        progress, (arrays, state) = self._progress, self._tensors
        numbers: Arrays = {
            RATE: np.array([progress.learning_rate], np.float32),
            STEP: np.array([progress.step + 1], np.int64),
        }
        # An update in place cannot be taken back, so it is tried first.
        if not (is_finite := np.isfinite(to_array(self._trial.run(state, numbers)[NORMS]))).all():
            raise self._divergence(self._updated[is_finite.argmin()])
        progress.step += 1  # First, since Ctrl-C during the update takes effect only after it.
        for name, result in self._update.advance(state, numbers, {}).items():
            np.copyto(arrays[name.removesuffix(NEXT_SUFFIX)], to_array(result))

    @functools.cached_property
    def _tensors(self) -> tuple[Arrays, Buffers]:
        """The update's inputs, and onnxruntime's views of them."""
        arrays: dict[str, Any] = {}
        for index, parameter in enumerate(self._parameters):
            arrays[f"{WEIGHTS}/{index}"], arrays[f"{GRADIENTS}/{index}"] = parameter.data, parameter.grad
            for name, moment in self._moments.items():
                arrays[f"{name}/{index}"] = self._progress.moments[parameter.name][moment].numpy()
        return arrays, to_buffers(arrays)

    def _divergence(self, result: str) -> NotFiniteError:
        if faulty := non_finite({p.name: p.grad for p in self._parameters if p.grad is not None}):
            return NotFiniteError(
                f"the gradient of {faulty[0]!r} is not finite, so the step was not taken; look for NaN or "
                "infinity in the batches, and call lazy_reset_grad to go on"
            )
        kind, _, index = result.partition("/")
        return NotFiniteError(
            f"{kind} would no longer be finite for {self._parameters[int(index)].name!r}, so the step "
            "was not taken; a lower learning rate, or clipping, may help"
        )

    @locked
    def set_learning_rate(self, learning_rate: float) -> None:
        self._progress.learning_rate = float(np.float32(learning_rate))

    def get_learning_rate(self) -> float:
        return self._progress.learning_rate
