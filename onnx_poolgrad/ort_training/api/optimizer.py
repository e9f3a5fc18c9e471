"""Moves the parameters by their gradients."""

from __future__ import annotations

from typing import Any

import numpy as np

from onnx_poolgrad.format.keys import NEXT_SUFFIX
from onnx_poolgrad.io.checkpoints import MOMENTS
from onnx_poolgrad.io.files import AnyPath
from onnx_poolgrad.io.models import load_model
from onnx_poolgrad.ort_training.api.module import Module
from onnx_poolgrad.ort_training.api.running import Runner
from onnx_poolgrad.ort_training.errors import ApiError
from onnx_poolgrad.ort_training.onnxblock.optim import CLIPPER, GRADIENTS, MOMENT_INPUTS, RATE, STEP, WEIGHTS
from onnx_poolgrad.rewrites.pipeline import rewrite_in_place
from onnx_poolgrad.trainer.locking import locked


class Optimizer:
    """Runs an optimizer model on a Module's parameters. Its moments live in the CheckpointState."""

    def __init__(self, optimizer_uri: AnyPath, module: Module) -> None:
        self._runner, self._lock = _open(optimizer_uri, module), module._lock
        self._parameters = module._parameters(trainable_only=True)
        self._progress = module._state._progress
        self._moments = {
            name: moment
            for name, moment in zip(MOMENT_INPUTS, MOMENTS, strict=True)
            if name in self._runner.inputs
        }
        self._fit_moments(module)

    @locked
    def _fit_moments(self, module: Module) -> None:
        progress = self._progress
        if not progress.moments:
            progress.moments = {
                p.name: {moment: np.zeros_like(p.grad) for moment in self._moments.values()}
                for p in self._parameters
            }
        for parameter in self._parameters:
            for moment in self._moments.values():
                stored = progress.moments.get(parameter.name, {}).get(moment)
                if stored is None or stored.shape != module._shape(parameter):
                    raise ApiError(
                        f"the checkpoint's optimizer state has no {moment} that fits {parameter.name!r}; "
                        "to change the optimizer, save the checkpoint without that state"
                    )

    @locked
    def step(self) -> None:
        progress = self._progress
        lists: dict[str, list[Any]] = {
            WEIGHTS: [p.data for p in self._parameters],
            GRADIENTS: [p.grad for p in self._parameters],
        }
        for name, moment in self._moments.items():
            lists[name] = [progress.moments[p.name][moment] for p in self._parameters]
        numbers = {RATE: np.array([progress.rate], np.float32), STEP: np.array([progress.step + 1], np.int64)}
        results = self._runner.run(lists | numbers)
        for name, arrays in lists.items():
            for old, new in zip(arrays, results.get(name + NEXT_SUFFIX, ()), strict=False):
                np.copyto(old, new)
        progress.step += 1

    @locked
    def set_learning_rate(self, learning_rate: float) -> None:
        self._progress.rate = float(np.float32(learning_rate))

    def get_learning_rate(self) -> float:
        return self._progress.rate


class LinearLRScheduler:
    """The rate rises from 0 to `initial_lr` during the warm-up, and then falls to 0 at the last step.

    It goes by the optimizer's count of steps, which is part of the optimizer's state.
    """

    def __init__(
        self, optimizer: Optimizer, warmup_step_count: int, total_step_count: int, initial_lr: float
    ) -> None:
        self._optimizer, self._lock = optimizer, optimizer._lock
        self._warmup, self._total = warmup_step_count, total_step_count
        if not 0 <= self._warmup <= self._total:
            raise ApiError(
                f"warmup_step_count is {warmup_step_count}, expected 0 to total_step_count, which is "
                f"{total_step_count}. onnxruntime-training 1.19 takes each for the other; "
                "if the script makes up for that, swap them back"
            )
        optimizer._progress.initial_rate = float(np.float32(initial_lr))
        self.step()

    @locked
    def step(self) -> None:
        progress = self._optimizer._progress
        if progress.step < self._warmup:
            share = progress.step / self._warmup
        else:
            share = max(self._total - progress.step, 0) / max(self._total - self._warmup, 1)
        self._optimizer.set_learning_rate(progress.initial_rate * float(np.float32(share)))


def _open(path: AnyPath, module: Module) -> Runner:
    model = load_model(path)
    names = {value.name for value in model.graph.inputs}
    if not {RATE, WEIGHTS, GRADIENTS} <= names <= {RATE, STEP, WEIGHTS, GRADIENTS, *MOMENT_INPUTS}:
        raise ApiError(f"{path} is no optimizer model: it must take {RATE}, {WEIGHTS} and {GRADIENTS}")
    for node in model.graph:
        # Clipping changes the stored gradients too.
        if node.op_type == CLIPPER and (source := node.inputs[0]) is not None and source.name == GRADIENTS:
            (clipped,) = node.outputs
            clipped.name, clipped.type = GRADIENTS + NEXT_SUFFIX, source.type
            model.graph.outputs.append(clipped)
    rewrite_in_place(model)
    runner = Runner(model, module._options)
    if WEIGHTS + NEXT_SUFFIX not in runner.outputs:
        raise ApiError(f"{path} is no optimizer model: it does not update {WEIGHTS}")
    return runner
