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

from onnx_poolgrad.data.batches import Arrays, DataFormat, non_finite
from onnx_poolgrad.data.objective import Objective
from onnx_poolgrad.errors import DivergenceError
from onnx_poolgrad.export.loss_scaling import LossScaling
from onnx_poolgrad.export.randomness import draw_seed
from onnx_poolgrad.export.recipe import Recipe
from onnx_poolgrad.format.keys import GRAD_SUFFIX, NEXT_SUFFIX
from onnx_poolgrad.format.position import Position
from onnx_poolgrad.format.roles import SEED, Roles
from onnx_poolgrad.graph.nodes import dtype_of
from onnx_poolgrad.runtime.opening import to_array
from onnx_poolgrad.runtime.placement import Placement
from onnx_poolgrad.runtime.sessions import Buffers, Session, number_in, to_buffers
from onnx_poolgrad.trainer.bounds import LIMIT
from onnx_poolgrad.trainer.combining import Combiner
from onnx_poolgrad.trainer.parallel import Ranks
from onnx_poolgrad.trainer.parts import Plan, Planner, Run
from onnx_poolgrad.trainer.signals import uninterrupted
from onnx_poolgrad.trainer.state import State
from onnx_poolgrad.trainer.step_parts import GRADIENT_SQUARES, STATISTIC_SQUARES, StepParts
from onnx_poolgrad.trainer.updating import Gradients, Updater, WouldOverflow

_CLIPPING_EPS = 1e-6  # PyTorch's


@dataclass(frozen=True)
class Step:
    """With the state before it, this decides the state after it."""

    batch: Arrays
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
        self,
        model: ir.Model,
        state: State,
        objective: Objective,
        layout: DataFormat,
        ranks: Ranks,
        placement: Placement,
    ) -> None:
        self._roles = roles = Roles(model.graph)
        self._state, self._objective, self._ranks = state, objective, ranks
        self._planner = Planner(model, objective, layout, ranks)
        self._parts = parts = StepParts(model, roles, placement.backend.has_kernels)
        self._scaling = LossScaling(model.graph, seed := roles.loss + GRAD_SUFFIX)
        self._updater = Updater(model, parts, state, placement)
        names = parts.gradients + parts.statistics
        self._session = Session(parts.backward(), [*roles.state, seed, SEED], placement, kept=names)
        likes = [model.graph.initializers[name] for name in roles.trained + roles.statistics]
        self._likes = dict(zip(names, likes, strict=True))
        self._earlier_divisors: list[list[float]] = []

    def step(self, step: Step, recipe: Recipe) -> float | None:
        """The loss, or None if no sample counts towards it. The state changes wholly or not at all.

        A batch without a loss is no step, except among those of one update.
        """
        state, tally = self._state, self._state.tally
        is_last, earlier = recipe.is_update_due(tally), self._earlier_divisors if tally.gathered else []
        is_whole = is_last and not tally.gathered
        plan = self._planner.plan(state.buffers, step.batch, None if is_whole else earlier)
        if not plan.share and is_whole:
            state.move(step.reached)
            return None
        for scale in self._scaling.scales(tally):
            backward = None  # The last try's gradients must go before the next are made.
            backward = self._backward(plan, scale)
            if not math.isfinite(backward.loss):
                raise _divergence(f"the loss is {backward.loss}", step.batch)
            if math.isfinite(backward.norm):
                break
        assert backward is not None
        is_update = is_last and bool(plan.share or tally.share)
        try:
            change = self._prepare(backward, scale, is_update, step.learning_rate, recipe.max_grad_norm)
        except WouldOverflow as fault:
            symptom = f"the loss is {backward.loss:.4g}, and {fault.args[0]!r} would no longer be finite"
            raise _divergence(symptom, step.batch) from None
        tally = dataclasses.replace(
            self._scaling.after(tally, scale),
            idle_steps=tally.idle_steps + (not is_update),
            gathered=0 if is_last else tally.gathered + 1,
            share=0.0 if is_last else tally.share + backward.share,
        )
        with uninterrupted():
            change()
            if plan.share:
                state.take({name: backward.results[name] for name in self._parts.statistics})
            state.position = dataclasses.replace(step.reached, steps=state.position.steps + 1)
            state.tally, self._earlier_divisors = tally, [*earlier, plan.divisors]
        return backward.loss if plan.share else None

    def _run(self, run: Run, scale: float) -> tuple[float, Buffers]:
        seed = draw_seed(self._state.position.mask_entropy(self._ranks.rank, run.part))
        results = self._session.run(
            self._state.buffers, run.batch | {SEED: seed} | self._scaling.feeds(scale)
        )
        return number_in(results[self._roles.loss]), results

    def _backward(self, plan: Plan, scale: float) -> _Backward:
        if not plan.share:
            zeros = {
                name: np.zeros(like.shape.numpy() if like.shape else (), dtype_of(like).numpy())
                for name, like in self._likes.items()
            }
            return _Backward(0.0, 0.0, to_buffers(zeros), 0.0)
        divisor = plan.share if self._objective.is_mean else 1
        if self._ranks.size == 1 and [run.weight for run in plan.runs] == [divisor]:
            loss, results = self._run(plan.runs[0], scale)
        else:
            self._combiner.clear()
            with self._ranks.failing_together():
                for run in plan.runs:
                    self._combiner.add(run.weight / divisor, run.samples, *self._run(run, scale))
            loss, results = self._combiner.total()
        if GRADIENT_SQUARES in results:
            norm = math.sqrt(number_in(results[GRADIENT_SQUARES]))
        else:
            norm = self._updater.norm(Gradients(self._gradients(results), 1, 0))
        if not math.isfinite(norm) and math.isfinite(loss):  # The squares alone may have overflowed.
            norm = math.hypot(*map(_exact_norm, self._gradients(results).values()))
        return _Backward(plan.share, loss, results, norm)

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
            new, old = (
                share / (backward.share + tally.share or 1) for share in (backward.share, tally.share)
            )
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
        return Combiner(self._likes, self._ranks)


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
