"""Trains with a step graph."""

from __future__ import annotations

import dataclasses
import functools
import os
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx
import onnx_ir as ir

from onnx_poolgrad.errors import DataError, DivergenceError
from onnx_poolgrad.graph.known_values import Array
from onnx_poolgrad.model_io import ModelSource, load_model, load_weights, save_model, to_proto
from onnx_poolgrad.rewrites.driver import rewrite_in_place
from onnx_poolgrad.rewrites.forward_record import forward_with_weights
from onnx_poolgrad.rewrites.options import RewriteOptions
from onnx_poolgrad.runtime import needs_rewrite, to_array, to_buffer
from onnx_poolgrad.schemas import GRAD_SUFFIX
from onnx_poolgrad.training.data import Arrays, Data, DataFormat, checked_count, non_finite
from onnx_poolgrad.training.evaluation import Evaluator, Scores
from onnx_poolgrad.training.fitting import Fitting, OnStep
from onnx_poolgrad.training.inference_model import inference_model
from onnx_poolgrad.training.interface import LEARNING_RATE
from onnx_poolgrad.training.objective import Objective
from onnx_poolgrad.training.optimizers import checked_number
from onnx_poolgrad.training.parallel import Communicator, Ranks
from onnx_poolgrad.training.position import POSITION_KEY, Position
from onnx_poolgrad.training.predicting import Predictor
from onnx_poolgrad.training.randomness import SEED
from onnx_poolgrad.training.sessions import Buffers, to_buffers
from onnx_poolgrad.training.sources import Source
from onnx_poolgrad.training.state import fitted_values
from onnx_poolgrad.training.state_files import StateFile, write_state
from onnx_poolgrad.training.step_graph import Roles, check_trainable, ensure_optimizer
from onnx_poolgrad.training.stepping import Stepper


@dataclass(frozen=True)
class _Snapshot:
    """Replaced as a whole, so that an interrupt never finds half a step."""

    state: Buffers
    position: Position


class Trainer:
    """Holds the state of a step graph, a ModelProto or a path, and moves it on a batch at a time.

    A graph without an optimizer gets the one described here, by default AdamW. `seed` governs shuffling
    and Dropout. With an mpi4py `communicator`, every rank makes the same calls and holds the same state.
    """

    def __init__(
        self,
        step: ModelSource,
        optimizer: str | None = None,
        *,
        learning_rate: float | None = None,
        momentum: float | None = None,
        weight_decay: float | None = None,
        betas: Sequence[float] | None = None,
        eps: float | None = None,
        seed: int | None = None,
        threads: int | None = None,
        communicator: Communicator | None = None,
    ) -> None:
        self._model = model = load_model(step)
        if needs_rewrite(model):
            rewrite_in_place(model, RewriteOptions())
        check_trainable(model.graph)
        # Saving may replace the very files that hold the weights.
        load_weights(model)
        settings = {"momentum": momentum, "weight_decay": weight_decay, "betas": betas, "eps": eps}
        ensure_optimizer(model, optimizer, settings)

        self._roles = roles = Roles(model.graph)
        self._objective = Objective(model, roles.state)
        data = set(roles.data) - {roles.loss + GRAD_SUFFIX, SEED}
        self._layout = DataFormat([v for v in model.graph.inputs if v.name in data], self._objective)
        self._ranks = Ranks(communicator)
        self._threads = (
            self._ranks.threads_each() if threads is None else checked_count("threads", threads, 1)
        )
        rate = self._stored(LEARNING_RATE) if learning_rate is None else learning_rate
        self._learning_rate = checked_number("the learning rate", rate)
        position = Position.read(model.metadata_props)
        if seed is not None:
            position = dataclasses.replace(position, seed=checked_count("the seed", seed, 0))
        state = {name: self._stored(name) for name in roles.state}
        self._now = self._proven = _Snapshot(to_buffers(state), position)
        if self._ranks.size > 1:
            self._ranks.check_same("their step graph or seed", (_checksum(state), position))

    def step(self, batch: Data, learning_rate: float | None = None) -> float:
        """Takes one step and returns the loss before it. Under MPI, `batch` is this rank's shard.

        Raises a PoolGradError, and keeps the state, if the loss or the new state is not finite.
        """
        with self._ranks.failing_together():
            if isinstance(batch, Mapping) and LEARNING_RATE in batch:
                batch = dict(batch)
                fed = checked_number("the learning rate", np.asarray(batch.pop(LEARNING_RATE)))
                learning_rate = fed if learning_rate is None else learning_rate
            rate = checked_number(
                "the learning rate", self._learning_rate if learning_rate is None else learning_rate
            )
            arrays = self._layout.convert(self._layout.check(batch))
        loss = self._advance(arrays, rate, self._now.position)
        if loss is None:
            raise DataError("the batch has no loss: it is empty, or none of its labels counts")
        return loss

    def fit(
        self,
        data: Source,
        epochs: int = 1,
        batch_size: int | None = None,
        *,
        on_step: OnStep | None = None,
    ) -> list[float]:
        """Goes through the shuffled data `epochs` times, and returns each epoch's mean loss.

        `data` is a mapping of arrays, a path, an ImageFolder, or an iterable of batches, taken as they come.
        An epoch that was broken off is finished first, and counts as one. Training stops early if `on_step`
        returns True. Under MPI every rank passes all the data, and `batch_size` is that of all together;
        only an iterable is the rank's own share.
        If training diverges, the error leaves the last state whose loss was finite.
        """
        fitting = Fitting(
            self._layout, self._ranks, self._now.position, data, epochs, batch_size, self.metadata
        )
        self._proven = self._now
        return fitting.run(self._take_batch, on_step)

    def evaluate(self, data: Source, batch_size: int | None = None) -> Scores:
        """The `loss` and `accuracy` of the inference model on the data, as if it were one batch."""
        usual = self._now.position.batch_size
        return self._evaluator.evaluate(self._now.state, data, batch_size, usual, self._ranks)

    @property
    def metadata(self) -> dict[str, str]:
        """The step graph's. Keys that do not begin with `onnx_poolgrad` go into the inference model too."""
        return self._model.metadata_props

    def state(self) -> dict[str, Array]:
        """A copy of all that training changes: weights, statistics and the optimizer's moments."""
        return {name: to_array(value).copy() for name, value in self._now.state.items()}

    def load_state(self, values: Data | str | os.PathLike[str]) -> None:
        """Takes a mapping with any of `state()`'s names, or a file from `save_state`. The rest stays."""
        position = self._now.position
        if not isinstance(values, Mapping):
            values = StateFile(values)
            if POSITION_KEY in values.metadata:
                position = Position.read(values.metadata)
        state = dict(self._now.state)
        likes = {name: to_array(value) for name, value in state.items()}
        for name, array in fitted_values(values, likes):
            state[name] = to_buffer(np.array(array))
        self._now = _Snapshot(state, position)

    def save_state(self, path: str | os.PathLike[str]) -> None:
        """Writes `state()` and the counters as a safetensors file. Under MPI, only rank 0 does."""
        if self._ranks.rank == 0:
            metadata: dict[str, str] = {}
            self._now.position.write(metadata)
            write_state(path, {name: to_array(value) for name, value in self._now.state.items()}, metadata)

    def predict(self, batch: Data) -> Arrays:
        """The inference model's outputs, by name. Labels or targets in the batch are ignored."""
        return self._predictor.predict(self._now.state, batch)

    def step_graph(self) -> onnx.ModelProto:
        """The step graph with the present state as its defaults. A Trainer made from it resumes exactly."""
        return to_proto(self._current_model())

    def inference_model(self) -> onnx.ModelProto:
        """The forward model with the present weights and statistics, for any ONNX runtime."""
        return to_proto(inference_model(self._current_model()))

    def save(self, path: str | os.PathLike[str], *, inference: bool = False) -> None:
        """Writes the step graph or the inference model, whatever its size. Under MPI, only rank 0 does."""
        if self._ranks.rank == 0:
            model = self._current_model()
            save_model(inference_model(model) if inference else model, path)

    @functools.cached_property
    def _stepper(self) -> Stepper:
        return Stepper(self._model, self._objective, self._ranks, self._threads)

    @functools.cached_property
    def _evaluator(self) -> Evaluator:
        forward_with_weights(self._model)  # The step graph's own forward pass is in training mode.
        return Evaluator(self._objective, self._roles.state, self._layout, self._threads, self.metadata)

    @functools.cached_property
    def _predictor(self) -> Predictor:
        return Predictor(self._model, self._objective, self._roles, self._threads)

    def _stored(self, name: str) -> Array:
        tensor = self._model.graph.initializers[name].const_value
        assert tensor is not None
        return np.array(tensor.numpy())

    def _current_model(self) -> ir.Model:
        now, model = self._now, self._model.clone()
        values = {name: to_array(value) for name, value in now.state.items()}
        for name, array in (values | {LEARNING_RATE: np.array(self._learning_rate, np.float32)}).items():
            model.graph.initializers[name].const_value = ir.tensor(array, name=name)
        now.position.write(model.metadata_props)
        return model

    def _take_batch(self, shard: Arrays, reached: Position) -> float | None:
        """A step of `fit`. `_proven` is the last snapshot that gave a finite loss."""
        before = self._now
        position = dataclasses.replace(reached, steps=before.position.steps)
        try:
            loss = self._advance(shard, self._learning_rate, position)
        except DivergenceError:
            if not self._ranks.any(bool(non_finite(shard))):
                self._now = self._proven  # The data is sound, so the last step spoilt the weights.
            raise
        if loss is None:
            self._now = _Snapshot(before.state, position)
        else:
            self._proven = before
        return loss

    def _advance(self, batch: Arrays, learning_rate: float, position: Position) -> float | None:
        entropy = position.mask_entropy(self._ranks.rank)
        result = self._stepper.step(self._now.state, batch, self._layout.count(batch), learning_rate, entropy)
        if result is None:
            return None
        loss, state = result
        self._now = _Snapshot(state, dataclasses.replace(position, steps=position.steps + 1))
        return loss


def _checksum(state: Arrays) -> int:
    return functools.reduce(lambda total, array: zlib.crc32(array.tobytes(), total), state.values(), 0)
