"""Moves the weights and moments by gradients, in place."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnx_poolgrad.data.batches import Arrays
from onnx_poolgrad.errors import DataError, PoolGradError
from onnx_poolgrad.export.optimizers import stored_optimizer
from onnx_poolgrad.format.interface import LEARNING_RATE
from onnx_poolgrad.format.keys import NEXT_SUFFIX
from onnx_poolgrad.runtime.opening import to_array
from onnx_poolgrad.runtime.placement import Placement
from onnx_poolgrad.runtime.sessions import Buffers, Session, number_in
from onnx_poolgrad.trainer import step_parts
from onnx_poolgrad.trainer.bounds import Bounds
from onnx_poolgrad.trainer.state import State
from onnx_poolgrad.trainer.step_parts import StepParts


@dataclass(frozen=True)
class Gradients:
    """Stands for `new` times the buffers, plus `old` times what has been accumulated."""

    buffers: Buffers
    new: float
    old: float

    def times(self, factor: float) -> Gradients:
        return Gradients(self.buffers, self.new * factor, self.old * factor)

    def factors(self) -> Arrays:
        return {
            step_parts.factor_name(name, dtype): np.array(value, dtype.numpy())
            for name, value in ((step_parts.NEW_FACTOR, self.new), (step_parts.OLD_FACTOR, self.old))
            for dtype in (ir.DataType.FLOAT, ir.DataType.DOUBLE)
        }


class WouldOverflow(ArithmeticError):
    """Its argument is the name of a tensor that would no longer be finite."""


class Updater:
    """Each `prepare` method does all that can fail, and returns what changes the state."""

    def __init__(self, step: ir.Model, parts: StepParts, state: State, placement: Placement) -> None:
        self._parts, self._state, self._placement = parts, state, placement
        self._optimizer = stored_optimizer(step)
        has_float16 = any(
            step.graph.initializers[name].dtype == ir.DataType.FLOAT16 for name in parts.updated
        )
        self._weight_limit = float(np.finfo(np.float16).max) if has_float16 else math.inf
        self._sessions: dict[tuple[object, ...], Session] = {}

    def norm(self, gradients: Gradients) -> float:
        session = self._session(self._parts.norm, bool(gradients.old))
        results = session.run(self._state.buffers, gradients.factors(), gradients.buffers)
        return math.sqrt(number_in(results[step_parts.GRADIENT_SQUARES]))

    def prepare_accumulation(self, gradients: Gradients) -> Callable[[], None]:
        self._state.add_accumulators()
        session = self._session(self._parts.accumulation)
        return functools.partial(self._advance, session, gradients.factors(), gradients, self._state.bounds)

    def prepare_update(self, gradients: Gradients, norm: float, rate: float) -> Callable[[], None]:
        form = (gradients.new != 1 or bool(gradients.old), bool(gradients.old))
        with np.errstate(over="ignore"):
            feeds = {LEARNING_RATE: np.array(rate, np.float32)} | (gradients.factors() if form[0] else {})
        bounds = self._state.bounds.after(self._optimizer, rate, norm)
        if not (bounds.are_within(self._weight_limit) and np.isfinite(feeds[LEARNING_RATE])):
            results = self._session(self._parts.trial, *form).run(
                self._state.buffers, feeds, gradients.buffers
            )
            bounds = Bounds()
            for name, size in zip(
                self._parts.updated, to_array(results[step_parts.SIZES]).tolist(), strict=True
            ):
                if not math.isfinite(size):
                    raise WouldOverflow(name)
                bounds = bounds.with_size(name, size * step_parts.SIZE_UNIT)
        session = self._session(self._parts.update, *form)
        return functools.partial(self._advance, session, feeds, gradients, bounds)

    def _advance(self, session: Session, feeds: Arrays, gradients: Gradients, bounds: Bounds) -> None:
        try:
            self._state.take(session.advance(self._state.buffers, feeds, gradients.buffers))
        except DataError as fault:  # such as a lack of memory
            self._state.bounds = Bounds(math.inf, math.inf)
            raise PoolGradError(
                f"an update broke off, so only some weights may have moved: {fault}"
            ) from fault
        self._state.bounds = bounds

    def _session(self, make: Callable[..., ir.Model], *form: bool) -> Session:
        if (key := (make.__name__, *form)) not in self._sessions:
            part, fed = make(*form), [*self._state.buffers, LEARNING_RATE]
            kept = [name + NEXT_SUFFIX for name in fed]
            self._sessions[key] = Session(part, fed, self._placement, kept)
        return self._sessions[key]
