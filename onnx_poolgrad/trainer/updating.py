"""Runs the stages that read the gradients, and that move the state in place."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import onnx_ir as ir

from onnx_poolgrad.data.batches import Arrays
from onnx_poolgrad.errors import DataError, PoolGradError
from onnx_poolgrad.export.optimizers import stored_optimizer
from onnx_poolgrad.format import recipe as names
from onnx_poolgrad.format.keys import NEXT_SUFFIX
from onnx_poolgrad.runtime.placement import Placement
from onnx_poolgrad.runtime.sessions import Buffers, Session, number_in
from onnx_poolgrad.trainer.bounds import Bounds
from onnx_poolgrad.trainer.stages import Stages
from onnx_poolgrad.trainer.state import State

_LARGEST_FLOAT16 = 65504.0


class Gradients(NamedTuple):
    """Buffers by weight, which stand for the graph's values of the prefix `source`, and their factors."""

    buffers: Buffers
    source: str
    factors: Arrays


class WouldOverflow(ArithmeticError):
    """Its argument is the name of a tensor that would no longer be finite."""


class Updater:
    """Each `prepare` method does all that can fail, and returns what changes the state."""

    def __init__(self, step: ir.Model, stages: Stages, state: State, placement: Placement) -> None:
        self._stages, self._state, self._placement = stages, state, placement
        self.optimizer = stored_optimizer(step)
        self._weight_limit = weight_limit(step, stages.gradients)
        self._sessions: dict[tuple[str, str], Session] = {}

    def norm(self, gradients: Gradients) -> float:
        return self._measure(self._stages.norm, gradients)[names.GRADIENT_NORM]

    def prepare_accumulation(self, gradients: Gradients) -> Callable[[], None]:
        self._state.add_accumulators()
        session = self._session(self._stages.accumulation, gradients.source)
        return functools.partial(self._advance, session, gradients, self._state.bounds)

    def prepare_update(self, gradients: Gradients, norm: float, rate: float) -> Callable[[], None]:
        """`norm` is that of the clipped gradients. The trial is left out where bounds foretell its result."""
        bounds = self._state.bounds.after(self.optimizer, rate, norm)
        if not bounds.are_within(self._weight_limit):
            sizes = self._measure(self._stages.trial, gradients)
            bounds = Bounds(sizes[names.WEIGHTS_SIZE], sizes.get(names.MOMENTS_SIZE, 0))
            if not bounds.are_finite(self._stages.facts[names.WEIGHTS_SIZE].dtype):
                sizes = self._measure(self._stages.diagnosis, gradients)
                raise WouldOverflow(largest(sizes).removeprefix(names.SIZE))
        session = self._session(self._stages.update, gradients.source)
        return functools.partial(self._advance, session, gradients, bounds)

    def _measure(self, stage: Callable[[str], ir.Model], gradients: Gradients) -> dict[str, float]:
        session = self._session(stage, gradients.source)
        results = session.run(self._state.buffers, gradients.factors, _passed(gradients))
        return {name: number_in(buffer) for name, buffer in results.items()}

    def _advance(self, session: Session, gradients: Gradients, bounds: Bounds) -> None:
        try:
            results = session.advance(self._state.buffers, gradients.factors, _passed(gradients))
        except DataError as fault:  # such as a lack of memory
            self._state.bounds = Bounds(math.inf, math.inf)
            raise PoolGradError(
                f"an update broke off, so only some weights may have moved: {fault}"
            ) from fault
        self._state.take({name.removesuffix(NEXT_SUFFIX): buffer for name, buffer in results.items()})
        self._state.bounds = bounds

    def _session(self, stage: Callable[[str], ir.Model], source: str) -> Session:
        if (key := (stage.__name__, source)) not in self._sessions:
            fed = list(self._state.buffers)
            kept = [name + NEXT_SUFFIX for name in fed]
            self._sessions[key] = Session(stage(source), fed, self._placement, kept)
        return self._sessions[key]


def weight_limit(step: ir.Model, trained: Iterable[str]) -> float:
    types = {step.graph.initializers[name].dtype for name in trained}
    return _LARGEST_FLOAT16 if ir.DataType.FLOAT16 in types else math.inf


def largest(sizes: dict[str, float]) -> str:
    return max(sizes, key=lambda name: math.inf if math.isnan(sizes[name]) else sizes[name])


def _passed(gradients: Gradients) -> Buffers:
    return {gradients.source + name: buffer for name, buffer in gradients.buffers.items()}
