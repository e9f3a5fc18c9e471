"""Trains with a step graph."""

from __future__ import annotations

import dataclasses
import functools
import gc
import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from onnx_poolgrad.arguments import checked_count, checked_number
from onnx_poolgrad.data.batches import Arrays, Data, DataFormat, non_finite
from onnx_poolgrad.data.objective import Objective
from onnx_poolgrad.data.preparing import without_imputed
from onnx_poolgrad.data.samples import Samples
from onnx_poolgrad.data.sources import Source, hold_out, open_source
from onnx_poolgrad.data.splitting import carry_split
from onnx_poolgrad.data.streams import Stream
from onnx_poolgrad.errors import DataError, DivergenceError, UsageError, warn
from onnx_poolgrad.export.inference_model import inference_model
from onnx_poolgrad.export.lora.files import save_adapter
from onnx_poolgrad.export.model_folder import save_folder
from onnx_poolgrad.export.recipe.averages import add_averages
from onnx_poolgrad.format.keys import GRAD_SUFFIX
from onnx_poolgrad.format.loss_notes import UnreadTarget, read_notes
from onnx_poolgrad.format.position import POSITION_KEY, Position
from onnx_poolgrad.format.precision import checked_precision, precision_in
from onnx_poolgrad.format.recipe import EMA_RATE, LEARNING_RATE, RUN_SEED
from onnx_poolgrad.format.roles import SEED, Roles, average_name
from onnx_poolgrad.graph.known_values import Array
from onnx_poolgrad.inference.forward_record import forward_with_weights
from onnx_poolgrad.io.models import ModelSource, load_weights, save_model, to_proto
from onnx_poolgrad.io.models.mapping import map_weights
from onnx_poolgrad.io.state_files import StateFile, write_state
from onnx_poolgrad.operators.dropout import PRIME
from onnx_poolgrad.runtime.placement import HOST, Provider
from onnx_poolgrad.runtime.provider_options import CUDA
from onnx_poolgrad.runtime.providers import place
from onnx_poolgrad.trainer import settings as recipe
from onnx_poolgrad.trainer.bundling import write_bundle
from onnx_poolgrad.trainer.class_counts import count_classes
from onnx_poolgrad.trainer.early_stopping import EarlyStopping, carry_patience, naming_held_out
from onnx_poolgrad.trainer.evaluation import Evaluator, Scores, Watch
from onnx_poolgrad.trainer.features import Features
from onnx_poolgrad.trainer.fitting import Fitting, OnStep, check_repeatable
from onnx_poolgrad.trainer.journal import Journal, Reader
from onnx_poolgrad.trainer.locking import Lock, locked
from onnx_poolgrad.trainer.memory import MemoryGuard
from onnx_poolgrad.trainer.parallel import Communicator, Ranks
from onnx_poolgrad.trainer.predicting import Predictor
from onnx_poolgrad.trainer.signals import uninterrupted
from onnx_poolgrad.trainer.state import State
from onnx_poolgrad.trainer.state_meaning import Compatibility, notes_in
from onnx_poolgrad.trainer.state_values import variances_of
from onnx_poolgrad.trainer.step_graph import open_step_graph
from onnx_poolgrad.trainer.stepping import Step, Stepper


class Trainer:
    """Holds the state of a step graph, a ModelProto or a path, and moves it on a batch at a time.

    A graph without an optimizer gets the one described here, by default AdamW. `seed` governs shuffling
    and Dropout. With an mpi4py `communicator`, every rank makes the same calls and holds the same state.

    The weights move at every `accumulate`th step, by gradients clipped to `max_grad_norm`. `schedule` is
    "cosine", "linear", "constant" or a function from the number of updates to the rate; `warmup` and
    `total_updates` count updates. `precision` is "float32" or "mixed". Those that are None are as last
    saved. `providers` are onnxruntime's, or "xla".

    With `ema=d` each update makes average = d * average + (1 - d) * weight, and `evaluate`, `predict` and
    the inference model use the averages.

    Threads may share it. Their calls take turns, and come between the steps of a `fit`.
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
        accumulate: int | None = None,
        max_grad_norm: float | None = None,
        schedule: str | recipe.RateFunction | None = None,
        warmup: int | None = None,
        total_updates: int | None = None,
        providers: Sequence[Provider] | None = None,
        precision: str | None = None,
        ema: float | None = None,
    ) -> None:
        self._lock, self._fit_lock, self._is_fitting = Lock(), Lock(), False
        self._ranks = Ranks(communicator)
        threads = self._ranks.threads_each() if threads is None else checked_count("threads", threads, 1)
        self._placement = place(threads, providers)
        settings = {"momentum": momentum, "weight_decay": weight_decay, "betas": betas, "eps": eps}
        self._model = model = open_step_graph(step, optimizer, settings, checked_precision(precision))
        self._placement.is_mixed = (precision or precision_in(model.metadata_props)) == "mixed"
        if precision == "mixed" and not (self._placement.backend.takes_fused or self._placement.name == CUDA):
            warn(f"{self._placement.name} has no mixed precision, so the graph runs in its own types")
        if ema is not None and EMA_RATE not in model.graph.initializers:
            add_averages(model)
        self._roles = roles = Roles(model.graph)
        self._seed = None if seed is None else checked_count("the seed", seed, 0)
        self._function = schedule if callable(schedule) else None
        self._given = recipe.given_settings(
            {
                "learning_rate": learning_rate,
                "accumulate": accumulate,
                "max_grad_norm": max_grad_norm,
                "schedule": schedule,
                "warmup": warmup,
                "total_updates": total_updates,
                "ema": ema,
            }
        )
        with self._ranks.failing_together():
            self._memory = MemoryGuard(model) if self._placement.device == HOST else None
        self._state = state = State(model.graph, self._placement, Position())
        self._first_scalars = state.scalars
        stored = {name: array.tolist() for name, array in state.scalars.items()}
        self._resume(*self._resumed(model.metadata_props, stored))
        # Saving may replace the very files that hold the other weights.
        map_weights(
            [value for name, value in model.graph.initializers.items() if name not in self._state.buffers]
        )
        load_weights(model)

        carry_split(self.metadata, self.metadata)
        self._objective = Objective(model, roles.fed)
        data = {*roles.data, *roles.optional} - {roles.loss + GRAD_SUFFIX, SEED}
        unread = [note.name for note in read_notes(self.metadata, UnreadTarget)]
        self._layout = DataFormat(
            [v for v in model.graph.inputs if v.name in data], self._objective, ignored=unread
        )
        self._layout.wants_few_shapes = self._placement.backend.compiles_graphs
        chosen = [name for name, value in (settings | {"name": optimizer}).items() if value is not None]
        self._compatibility = Compatibility(model, self._objective.model, chosen)
        self._features = Features(model, self._layout, self._placement)
        self._steppers: dict[bool, Stepper] = {}
        self._journal: Journal | None = None
        self.held_out_scores: list[Scores] = []
        """After each epoch of the last `fit`."""
        self._check_ranks_agree()

    @locked
    def step(self, batch: Data, learning_rate: float | None = None) -> float:
        """Takes one step and returns the loss before it. Under MPI, `batch` is this rank's shard.

        Raises a PoolGradError, and keeps the state, if the loss or the new state is not finite.
        Under accumulation a batch whose labels are all ignored adds nothing to its update, and gives NaN.
        """
        with self._ranks.failing_together():
            if isinstance(batch, Mapping) and LEARNING_RATE in batch:
                batch = dict(batch)
                fed = checked_number("the learning rate", np.asarray(batch.pop(LEARNING_RATE)))
                learning_rate = fed if learning_rate is None else learning_rate
            if learning_rate is not None:
                learning_rate = checked_number("the learning rate", learning_rate)
            arrays = self._layout.convert(self._layout.check(batch))
            if not all(self._state.array(name).any() for name in self._roles.class_counts):
                raise UsageError(
                    "the classes are balanced, but not yet counted; call fit(data, epochs=0) first"
                )
        self._journal, begun = None, self._state.position
        loss = self._stepper().step(self._step_for(arrays, begun, learning_rate))
        if self._state.position.steps == begun.steps:
            raise DataError("the batch has no loss: none of its labels counts")
        return math.nan if loss is None else loss

    def fit(
        self,
        data: Source,
        epochs: int = 1,
        batch_size: int | None = None,
        held_out: Source | float | None = None,
        patience: int | None = None,
        *,
        on_step: OnStep | None = None,
    ) -> list[float]:
        """Goes through the shuffled data `epochs` times, and returns each epoch's mean loss.

        `data` is a mapping of arrays, a path, an ImageFolder, or an iterable of batches, taken as they come.
        An epoch that was broken off is finished first, and counts as one. Training stops early if `on_step`
        returns True. Under MPI every rank passes all the data, and `batch_size` is that of all together;
        only an iterable is the rank's own share.
        If training diverges, the error leaves the last state whose loss was finite.

        `held_out` is other data, or a fraction of `data`, which is scored into `held_out_scores` after each
        epoch. Training stops after `patience` epochs in a row without a lower loss there.
        """
        if patience is not None:
            checked_count("the patience", patience, 1)
            if held_out is None:
                raise UsageError("patience needs held-out data, which may be a fraction such as 0.1")
        if isinstance(held_out, float | int | np.floating):
            data, held_out = hold_out(data, held_out)  # type: ignore[arg-type]
        with self._fit_lock.inner:
            if self._is_fitting:
                raise UsageError("fit is running already; call it again after it has returned")
            try:
                self._is_fitting = True
                with self._lock.inner:
                    held = self._state, self._lock, self._layout, self._ranks, self._features, self.metadata
                    fitting = Fitting(*held, data, epochs, batch_size)
                    if self._objective.pairs and fitting.size == 1:
                        raise UsageError("the contrastive loss needs batches of several pairs to learn from")
                    self._count_classes(fitting.source)
                    stopping = None if held_out is None else self._stopping(held_out, patience, epochs)
                    self.held_out_scores = stopping.scores if stopping else []
                return fitting.run(self._take_batch, on_step, stopping)
            finally:
                with self._lock.inner:
                    self._is_fitting, self._journal = False, None

    @locked
    def evaluate(self, data: Source, batch_size: int | None = None) -> Scores:
        """The inference model's `loss`, `accuracy` and `mean_iou` on the data, as if it were one batch."""
        with self._ranks.failing_together():
            source = open_source(data, self._layout, self.metadata, batch_size)
        return self._scores(source, batch_size)

    @property
    def metadata(self) -> dict[str, str]:
        """The step graph's. Keys that do not begin with `onnx_poolgrad` go into the inference model too."""
        return self._model.metadata_props

    @locked
    def state(self) -> dict[str, Array]:
        """A copy of all that training changes: weights, statistics and the optimizer's moments."""
        return {name: self._state.array(name).copy() for name in self._state.names}

    @locked
    def load_state(self, values: Data | str | os.PathLike[str]) -> None:
        """Takes a mapping with any of `state()`'s names, or a file from `save_state`. The rest stays."""
        state, resumed = self._state, None
        with self._ranks.failing_together():
            if not isinstance(values, Mapping):
                values = StateFile(values)
                self._compatibility.check(values.metadata)
                if any(average_name(name) in values for name in self._roles.trained):
                    self._keep_averages()
                if POSITION_KEY in values.metadata:
                    resumed = self._resumed(values.metadata, recipe.saved_scalars(values.metadata))
            state.check(values, resumed[0] if resumed else None, variances_of(self._objective.model))
        self._journal = None
        with uninterrupted():
            state.load(values, is_saved=bool(resumed))
            if isinstance(values, StateFile):
                self.metadata.update(notes_in(values.metadata))
            if resumed:
                self._resume(*resumed)
                assert isinstance(values, StateFile)
                carry_split(values.metadata, self.metadata)
                carry_patience(values.metadata, self.metadata)
        self._check_ranks_agree()

    @locked
    def save_state(self, path: str | os.PathLike[str]) -> None:
        """Writes `state()` and the counters as a safetensors file. Under MPI, only rank 0 does."""
        if self._ranks.rank == 0:
            arrays = {name: self._state.array(name) for name in self._state.saved_names()}
            write_state(path, arrays, self._state_notes())

    @locked
    def save_bundle(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Writes a folder that the C trainer opens. Only `overwrite` replaces a bundle that has trained."""
        if self._ranks.rank == 0:
            recipe.check_schedule_goes_on(self._state.scalars)
            write_bundle(
                path, self._current_model(), self._state, self._layout, self._state_notes(), overwrite
            )

    @locked
    def predict(self, data: Source, batch_size: int | None = None) -> dict[str, Any]:
        """The inference model's outputs, by name, for any data that `fit` takes and in its order.

        The data needs no labels. A mapping runs as one batch, unless a `batch_size` is given.
        """
        return self._predictor.predict(self._state.for_inference(), data, batch_size)

    @locked
    def step_graph(self) -> onnx.ModelProto:
        """The step graph with the present state as its defaults. A Trainer made from it resumes exactly."""
        return to_proto(self._current_model())

    @locked
    def inference_model(self, merge: bool = True) -> onnx.ModelProto:
        """The forward model with the present weights and statistics, for any ONNX runtime.

        Without `merge`, the adapters are inputs, which do nothing by default.
        """
        return to_proto(inference_model(self._current_model(), merge=merge))

    @locked
    def save(
        self,
        path: str | os.PathLike[str],
        *,
        inference: bool = False,
        merge: bool = True,
        tokenizer: str | os.PathLike[str] | None = None,
    ) -> None:
        """Writes the step graph or the inference model, whatever its size. Under MPI, only rank 0 does.

        Given the `tokenizer`'s folder, `path` becomes a folder that onnxruntime-genai opens.
        """
        if not inference and (not merge or tokenizer is not None):
            raise UsageError("merge and tokenizer are settings of the inference model; pass inference=True")
        if self._ranks.rank == 0:
            model = self._current_model()
            model = inference_model(model, merge=merge) if inference else model
            if tokenizer is None:
                save_model(model, path)
            else:
                save_folder(model, path, tokenizer)

    @locked
    def save_adapter(self, path: str | os.PathLike[str]) -> None:
        """Writes a PEFT folder, or a file that ends in .onnx_adapter for a model saved with `merge=False`."""
        if self._ranks.rank == 0:
            save_adapter(self._current_model(), path)

    def _keep_averages(self) -> None:
        """For a state file that has them."""
        if EMA_RATE not in self._state.scalars:
            add_averages(self._model)
            self._state.take_averages(self._model.graph)
            self._first_scalars = self._first_scalars | {EMA_RATE: self._state.scalars[EMA_RATE]}

    def _count_classes(self, source: Samples | Stream) -> None:
        if shapes := {name: self._state.array(name).shape for name in self._roles.class_counts}:
            self._state.load(count_classes(shapes, source, self._objective, self._ranks), is_saved=False)

    def _stopping(self, held_out: Source, patience: int | None, epochs: int) -> EarlyStopping:
        """Opens the data now, so that its faults show before any training."""
        with naming_held_out(), self._ranks.failing_together():
            source = open_source(held_out, self._layout, self.metadata, None)
            check_repeatable(source, held_out, epochs)
        return EarlyStopping(
            functools.partial(self._scores, source, None), patience, self.metadata, self._ranks
        )

    @locked
    def _scores(self, source: Samples | Stream, size: int | None, watch: Watch | None = None) -> Scores:
        state = self._state
        return self._evaluator.evaluate(
            state.for_inference(), source, size, state.position.batch_size, self._ranks, watch
        )

    def _stepper(self, head: ir.Model | None = None) -> Stepper:
        """For the whole step graph, or for the part after its features."""
        model, is_head = self._model if head is None else head, head is not None
        if is_head not in self._steppers or self._steppers[is_head].model is not model:
            held = self._state, self._objective, self._layout, self._ranks, self._placement
            self._steppers[is_head] = Stepper(model, *held, self._memory)
        return self._steppers[is_head]

    @functools.cached_property
    def _evaluator(self) -> Evaluator:
        forward_with_weights(self._model)  # The step graph's own forward pass is in training mode.
        return Evaluator(self._objective, self._roles.fed, self._layout, self._placement)

    @functools.cached_property
    def _predictor(self) -> Predictor:
        return Predictor.of_step(self._model, self._objective, self._roles, self._placement)

    def _resumed(self, metadata: Mapping[str, str], saved: Mapping[str, Any]) -> tuple[Arrays, Position]:
        """What was saved, except where this trainer was told otherwise."""
        position = Position.read(metadata)
        if self._seed is not None:
            position = dataclasses.replace(position, seed=self._seed)
        values = {**saved, **self._given, RUN_SEED: position.seed % PRIME}
        return recipe.with_values(self._first_scalars, values), position

    def _resume(self, scalars: Arrays, position: Position) -> None:
        self._state.scalars = scalars
        self._state.move(position)

    def _counters(self) -> dict[str, str]:
        """As a state file's metadata has them."""
        self._state.position.write(
            metadata := {recipe.SCALARS_KEY: recipe.describe_scalars(self._state.scalars)}
        )
        return metadata

    def _state_notes(self) -> dict[str, str]:
        self._compatibility.write(metadata := self._counters())
        carry_split(self.metadata, metadata)
        carry_patience(self.metadata, metadata)
        return metadata

    def _check_ranks_agree(self) -> None:
        if self._ranks.size > 1:
            summary = self._state.checksum(), str(self._counters())
            self._ranks.check_same("their step graph, seed or settings", summary)

    def _current_model(self) -> ir.Model:
        """Its defaults are views of the state."""
        self._state.show(self._model.graph)
        self._state.position.write(self._model.metadata_props)
        return self._model

    def _step_for(self, batch: Arrays, reached: Position, rate: float | None = None) -> Step:
        with self._ranks.failing_together():
            return Step(batch, recipe.rate_settings(self._state.scalars, rate, self._function), reached)

    @locked
    def _take_batch(
        self, shard: Arrays, reached: Position, reader: Reader | None, head: ir.Model | None
    ) -> float | None:
        """A step of `fit`."""
        self._journal = self._journal or Journal(self._state, self._stepper(head).step, self._ranks)
        try:
            return self._journal.step(self._step_for(shard, reached), reader)
        except DivergenceError:
            if not self._ranks.any(bool(non_finite(without_imputed(self._objective.model, shard)))):
                self._journal.go_back()  # The data is sound, so the last step spoilt the weights.
            raise


def plain_model(trainer: Trainer, merge: bool) -> ir.Model:
    """The inference model without a copy of the weights, so only until the next step."""
    return inference_model(trainer._current_model(), merge=merge)


def close_sessions(trainer: Trainer) -> None:
    """Gives back the memory of the activations. A later call opens what it needs again."""
    trainer._steppers.clear()
    for owner, cached in (
        (trainer, "_evaluator"),
        (trainer, "_predictor"),
        (trainer._objective, "_weighing"),
    ):
        vars(owner).pop(cached, None)
    gc.collect()
