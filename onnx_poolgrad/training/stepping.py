"""One step: gradients, their sum over the ranks and over earlier steps, and the update."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
from onnxruntime import OrtValue

from onnx_poolgrad.errors import DivergenceError
from onnx_poolgrad.runtime import to_array
from onnx_poolgrad.schemas import GRAD_SUFFIX, NEXT_SUFFIX
from onnx_poolgrad.training.bounds import LIMIT
from onnx_poolgrad.training.combining import Combiner, warn_if_inexact
from onnx_poolgrad.training.data import Arrays, non_finite
from onnx_poolgrad.training.loss_scaling import LossScaling
from onnx_poolgrad.training.objective import Objective
from onnx_poolgrad.training.parallel import Ranks
from onnx_poolgrad.training.placement import Placement
from onnx_poolgrad.training.position import Position
from onnx_poolgrad.training.randomness import SEED, draw_seed
from onnx_poolgrad.training.recipe import Recipe
from onnx_poolgrad.training.sessions import Buffers, Session, number_in
from onnx_poolgrad.training.signals import uninterrupted
from onnx_poolgrad.training.state import State
from onnx_poolgrad.training.step_graph import Roles
from onnx_poolgrad.training.step_parts import GRADIENT_SQUARES, STATISTIC_SQUARES, StepParts
from onnx_poolgrad.training.updating import Gradients, Updater, WouldOverflow

_CLIPPING_EPS = 1e-6  # PyTorch's


@dataclass(frozen=True)
class Step:
    """With the state before it, this decides the state after it."""

    batch: Arrays
    samples: int
    learning_rate: float
    reached: Position
    """Where the step leaves the data."""


@dataclass(frozen=True)
class _Backward:
    """Over all ranks."""

    share: float
    loss: float
    results: Buffers
    norm: float
    """Of the gradients. Not finite if any of them is not."""


class Stepper:
    def __init__(
        self, model: ir.Model, state: State, objective: Objective, ranks: Ranks, placement: Placement
    ) -> None:
        self._roles = roles = Roles(model.graph)
        self._state, self._objective, self._ranks = state, objective, ranks
        self._parts = parts = StepParts(model, roles, placement.is_cpu)
        self._scaling = LossScaling(model.graph, seed := roles.loss + GRAD_SUFFIX)
        self._updater = Updater(model, parts, state, placement)
        names = parts.gradients + parts.statistics
        self._session = Session(parts.backward(), [*roles.state, seed], placement, kept=names)
        likes = [model.graph.initializers[name] for name in roles.trained + roles.statistics]
        self._likes = dict(zip(names, likes, strict=True))
        self._earlier_divisors: list[list[float]] = []

    def step(self, step: Step, recipe: Recipe) -> float | None:
        """The loss, or None if no sample counts towards it. The state changes wholly or not at all."""
        state, tally = self._state, self._state.tally
        is_last = recipe.is_update_due(tally)
        is_whole = self._ranks.size == 1 and is_last and not tally.gathered
        with self._ranks.failing_together():
            divisors = self._objective.divisors(state.buffers, step.batch, step.samples, not is_whole)
        all_divisors = self._ranks.gather(divisors) + (self._earlier_divisors if tally.gathered else [])
        if not is_whole:
            warn_if_inexact(self._objective, all_divisors)
        for scale in self._scaling.scales(tally):
            backward = None  # The last try's gradients must go before the next are made.
            backward = self._backward(step, next(filter(None, divisors), 0.0), scale)
            if not backward.share:
                return None
            if not math.isfinite(backward.loss):
                raise _divergence(f"the loss is {backward.loss}", step.batch)
            if math.isfinite(backward.norm):
                break
        assert backward is not None
        try:
            change = self._prepare(backward, scale, is_last, step.learning_rate, recipe.max_grad_norm)
        except WouldOverflow as fault:
            symptom = f"the loss is {backward.loss:.4g}, and {fault.args[0]!r} would no longer be finite"
            raise _divergence(symptom, step.batch) from None
        tally = dataclasses.replace(
            self._scaling.after(tally, scale),
            idle_steps=tally.idle_steps + (not is_last),
            gathered=0 if is_last else tally.gathered + 1,
            share=0.0 if is_last else tally.share + backward.share,
        )
        with uninterrupted():
            change()
            state.take({name: backward.results[name] for name in self._parts.statistics})
            state.position = dataclasses.replace(step.reached, steps=state.position.steps + 1)
            state.tally, self._earlier_divisors = tally, all_divisors
        return backward.loss

    def _backward(self, step: Step, share: float, scale: float) -> _Backward:
        loss, results = 0.0, {}
        with self._ranks.failing_together():
            if share:
                seed = draw_seed(self._state.position.mask_entropy(self._ranks.rank))
                feeds = step.batch | {SEED: seed} | self._scaling.feeds(scale)
                results = self._session.run(self._state.buffers, feeds)
                loss = number_in(results[self._roles.loss])
        if self._ranks.size > 1:
            share, loss, results = self._combiner.combine(share, step.samples, loss, results)
        if not share:
            norm = 0.0
        elif GRADIENT_SQUARES in results:
            norm = math.sqrt(number_in(results[GRADIENT_SQUARES]))
        else:
            norm = self._updater.norm(Gradients(self._gradients(results), 1, 0))
        if not math.isfinite(norm) and math.isfinite(loss):  # The squares alone may have overflowed.
            norm = math.hypot(*map(_exact_norm, self._gradients(results).values()))
        return _Backward(share, loss, results, norm)

    def _prepare(
        self, backward: _Backward, scale: float, is_last: bool, rate: float, max_norm: float | None
    ) -> Callable[[], None]:
        results, tally, norm = backward.results, self._state.tally, backward.norm / scale
        if not math.isfinite(norm) or (not is_last and norm > LIMIT):
            largest = max(self._parts.gradients, key=lambda name: _exact_norm(results[name]))
            raise WouldOverflow(largest.removesuffix(GRAD_SUFFIX))
        if STATISTIC_SQUARES not in results or not math.isfinite(number_in(results[STATISTIC_SQUARES])):
            for name in non_finite({name: to_array(results[name]) for name in self._parts.statistics}):
                raise WouldOverflow(name.removesuffix(NEXT_SUFFIX))
        new, old = 1.0, float(tally.gathered > 0)
        if self._objective.is_mean:
            new, old = (share / (backward.share + tally.share) for share in (backward.share, tally.share))
        gradients = Gradients(self._gradients(results), new / scale, old)
        if not is_last:
            return self._updater.prepare_accumulation(gradients)
        if old:
            norm = self._updater.norm(gradients)
        if max_norm is not None and (factor := max_norm / (norm + _CLIPPING_EPS)) < 1:
            if not factor:
                raise WouldOverflow("the gradients' norm")
            gradients, norm = gradients.times(factor), max_norm
        return self._updater.prepare_update(gradients, norm, rate)

    def _gradients(self, results: Buffers) -> Buffers:
        return {name: results[name] for name in self._parts.gradients}

    @functools.cached_property
    def _combiner(self) -> Combiner:
        return Combiner(self._likes, self._objective.is_mean, self._ranks)


def _exact_norm(buffer: OrtValue) -> float:
    array = to_array(buffer)
    with np.errstate(all="ignore"):
        if non_finite({"": array}):
            return math.inf
        largest = float(np.abs(array).max(initial=0))
        return largest and largest * float(np.linalg.norm(array.astype(float).ravel() / largest))


def _divergence(symptom: str, batch: Arrays) -> DivergenceError:
    faulty = non_finite(batch)
    advice = f"{faulty[0]!r} holds NaN or infinity" if faulty else "a lower learning rate may help"
    return DivergenceError(f"{symptom}, so the step was not taken; {advice}")
