"""One step: the backward stage for each part of the batch, the graph's decision, and what that calls for."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnx_poolgrad.data.batches import Arrays, DataFormat, non_finite
from onnx_poolgrad.data.objective import Objective
from onnx_poolgrad.data.preparing import without_imputed
from onnx_poolgrad.errors import DivergenceError, PoolGradError, UsageError
from onnx_poolgrad.export.randomness import draw_seed
from onnx_poolgrad.format import recipe as names
from onnx_poolgrad.format.keys import NEXT_SUFFIX
from onnx_poolgrad.format.position import Position
from onnx_poolgrad.format.recipe import Status
from onnx_poolgrad.format.roles import SEED, Roles, accumulator_name
from onnx_poolgrad.runtime.library import find_library
from onnx_poolgrad.runtime.opening import to_array
from onnx_poolgrad.runtime.placement import HOST, Placement
from onnx_poolgrad.runtime.sessions import Buffers, DeviceSession, ScalarSession, Session, number_in
from onnx_poolgrad.trainer.bounds import LIMIT
from onnx_poolgrad.trainer.combining import Combiner
from onnx_poolgrad.trainer.joining import LARGEST_NORM, built_in, joined_step
from onnx_poolgrad.trainer.memory import MemoryGuard
from onnx_poolgrad.trainer.parallel import Ranks
from onnx_poolgrad.trainer.parts import UNLIKE, Plan, Planner, Run
from onnx_poolgrad.trainer.settings import lack_of_rate, with_values
from onnx_poolgrad.trainer.signals import uninterrupted
from onnx_poolgrad.trainer.stages import FACTORS, Stages
from onnx_poolgrad.trainer.state import State
from onnx_poolgrad.trainer.updating import Gradients, Updater, WouldOverflow, largest

_NEXT = {name: name + NEXT_SUFFIX for name in names.COUNTERS}


class Step(NamedTuple):
    """With the state before it, this decides the state after it."""

    batch: Arrays
    settings: Mapping[str, float]
    """Those that hold for this step only."""
    reached: Position
    """Where the step leaves the data."""


class _Backward(NamedTuple):
    """Over all parts and ranks."""

    loss: float
    gradients: Buffers
    norm: float
    statistics: Buffers
    statistics_size: float


class Stepper:
    def __init__(
        self,
        model: ir.Model,
        state: State,
        objective: Objective,
        layout: DataFormat,
        ranks: Ranks,
        placement: Placement,
        memory: MemoryGuard | None,
    ) -> None:
        self.model, self._memory, self._layout = model, memory, layout
        self._roles = roles = Roles(model.graph)
        self._state, self._objective, self._ranks = state, objective, ranks
        self._planner = Planner(model, objective, layout, ranks)
        self._stages = stages = Stages(model, roles)
        self._updater, self._placement = Updater(model, stages, state, placement), placement
        self._statistics = {name: stages.proposals[name] for name in roles.statistics}
        self._fixed = built_in(state.scalars)
        backend = placement.backend
        self._may_join = ranks.size == 1 and (
            backend.compiles_graphs or (backend.has_kernels and bool(find_library()))
        )
        self._takes_seed = any(value.name == SEED for value in model.graph.inputs)

    def step(self, step: Step) -> float | None:
        """The loss, or None if no sample counts towards it. The state changes wholly or not at all."""
        state = self._state
        scalars = with_values(state.scalars, step.settings) if step.settings else state.scalars
        is_whole = scalars[names.ACCUMULATE].item() == 1 and not scalars[names.ACCUMULATED_STEPS]
        plan = self._planner.plan(state.buffers, step.batch, is_whole)
        if self._memory:
            with self._ranks.failing_together():
                for run in plan.runs:
                    self._memory.check(self.model, run.batch)
        if self._may_join and (loss := self._step_at_once(plan, scalars, step.reached)) is not None:
            return loss
        if self._placement.device == HOST:
            # Only one of the two ways keeps a session, as each has room for all activations.
            self._may_join, self._joined = False, None
        status = Status.OVERFLOWED
        while status == Status.OVERFLOWED:
            backward = None  # The last try's gradients must go before the next are made.
            backward = self._backward(plan, scalars)
            decision, norm = self._decide(scalars, plan, backward)
            counters = _counters(decision)
            status, scalars = Status(int(decision[names.STATUS])), scalars | counters
        assert backward is not None
        try:
            if status not in (Status.TAKEN, Status.NO_LOSS):
                raise self._refusal(status, backward, step.batch)
            change = self._prepare(backward, decision, norm)
        except WouldOverflow as fault:
            symptom = f"the loss is {backward.loss:.4g}, and {fault.args[0]!r} would no longer be finite"
            raise self._divergence(symptom, step.batch) from None
        with uninterrupted():
            change()
            if counters[names.UPDATES] != state.scalars[names.UPDATES]:
                state.move_averages()
            state.take(backward.statistics)
            state.scalars = state.scalars | counters
            state.move(step.reached)
        return backward.loss if status == Status.TAKEN else None

    def _step_at_once(self, plan: Plan, scalars: Arrays, reached: Position) -> float | None:
        """None, with the state as it was, if the step needs the stages."""
        state, optimizer, rate = self._state, self._updater.optimizer, scalars[names.LEARNING_RATE].item()
        is_usual = self._is_one_run(plan) and all(scalars[x].item() == y for x, y in self._fixed.items())
        is_safe = state.bounds.after(optimizer, rate, LARGEST_NORM).are_within(math.inf)
        if not (is_usual and is_safe and self._joined):
            return None
        with uninterrupted():
            results = self._joined(self._feeds(plan.runs[0], scalars))
            if results[_NEXT[names.STEPS]].item() == scalars[names.STEPS].item():
                return None
            state.move_averages()
            state.bounds = state.bounds.after(optimizer, rate, results[names.GRADIENT_NORM].item())
            state.scalars = state.scalars | _counters(results)
            state.move(reached)
        return float(results[self._roles.loss].item())

    def _is_one_run(self, plan: Plan) -> bool:
        whole = plan.share if self._objective.is_mean else 1
        return self._ranks.size == 1 and bool(plan.share) and [run.weight for run in plan.runs] == [whole]

    def _backward(self, plan: Plan, scalars: Arrays) -> _Backward:
        if not plan.share:  # Any finite gradients will do, as their factor is 0.
            held = {name: self._state.buffers.get(accumulator_name(name)) for name in self._roles.trained}
            return _Backward(0, held, 0, {}, 0)
        if self._is_one_run(plan):
            loss, results = self._run(plan.runs[0], scalars)
        else:
            divisor = plan.share if self._objective.is_mean else 1
            self._combiner.clear()
            with self._ranks.failing_together():
                for run in plan.runs:
                    self._combiner.add(run.weight / divisor, run.samples, *self._run(run, scalars))
            loss, results = self._combiner.total()
        gradients = {name: results[inner] for name, inner in self._stages.gradients.items()}
        if names.GRADIENT_NORM in results:
            norm = number_in(results[names.GRADIENT_NORM])
        else:
            norm = self._updater.norm(Gradients(gradients, names.TOTAL, {}))
        statistics = {name: results[inner] for name, inner in self._statistics.items()}
        size = sum(number_in(results[name]) for name in self._stages.statistics_size)
        return _Backward(loss, gradients, norm, statistics, size)

    def _run(self, run: Run, scalars: Arrays) -> tuple[float, Buffers]:
        results = self._session.run(self._state.buffers, self._feeds(run, scalars))
        return number_in(results[self._roles.loss]), results

    def _feeds(self, run: Run, scalars: Arrays) -> Arrays:
        batch = run.batch
        if self._placement.backend.compiles_graphs:
            batch = self._placement.send(batch, self._layout.axes.of(batch))
        feeds = scalars | batch
        if self._takes_seed or (names.RUN_SEED in feeds and (self._ranks.rank or run.part)):
            seed = draw_seed(self._state.position.mask_entropy(self._ranks.rank, run.part))
            feeds |= {SEED: seed} if self._takes_seed else {names.RUN_SEED: seed.astype(np.int32)}
        return feeds

    def _decide(self, scalars: Arrays, plan: Plan, backward: _Backward) -> tuple[Arrays, float]:
        """Also gives the norm of the totals. It takes the update for finite, which `Updater` then proves."""
        real = functools.partial(np.array, dtype=scalars[names.BATCH_WEIGHT].dtype)
        feeds = scalars | dict.fromkeys(self._stages.sizes, real(0))
        feeds[self._roles.loss] = np.full_like(self._stages.blank_loss, backward.loss)
        feeds[names.STATISTICS_SIZE] = real(backward.statistics_size)
        feeds[names.DIVISORS] = real(plan.divisors[: self._stages.means]) * scalars[names.BATCH_WEIGHT]
        decision = self._decision(feeds | {names.GRADIENT_NORM: real(backward.norm)})
        norm = float(decision[names.NEW_FACTOR]) * backward.norm
        # A total that only goes back into the accumulators need not be measured to be known as finite.
        is_held = decision[_NEXT[names.ACCUMULATED_STEPS]] and not backward.norm > LIMIT
        if decision[names.OLD_FACTOR] and not is_held:
            norm = self._updater.norm(Gradients(backward.gradients, names.FRESH, _factors(decision)))
        if norm == backward.norm:
            return decision, norm
        return self._decision(feeds | {names.GRADIENT_NORM: real(norm)}), norm

    def _prepare(self, backward: _Backward, decision: Arrays, norm: float) -> Callable[[], None]:
        has_loss = decision[names.STATUS] == Status.TAKEN
        factors = _factors(decision)
        gradients = Gradients(backward.gradients, names.FRESH, factors)
        if decision[_NEXT[names.UPDATES]] == self._state.scalars[names.UPDATES]:
            return self._updater.prepare_accumulation(gradients) if has_loss else lambda: None
        clipping = factors[names.CLIPPING_FACTOR]
        if not factors[names.OLD_FACTOR]:  # Each product that is left out saves a pass over the gradients.
            factors[names.CLIPPING_FACTOR] = both = np.asarray(clipping * factors[names.NEW_FACTOR])
            gradients = gradients._replace(source=names.CLIPPED if both == 1 else names.TOTAL)
        return self._updater.prepare_update(gradients, float(clipping) * norm, float(factors[names.RATE]))

    def _refusal(self, status: Status, backward: _Backward, batch: Arrays) -> PoolGradError | WouldOverflow:
        if status == Status.NO_RATE:
            return lack_of_rate(self._state.scalars)
        if status == Status.OUT_OF_PROPORTION:
            return UsageError(
                f"{UNLIKE}, so steps cannot be accumulated; use a larger batch, with --accumulate 1"
            )
        if not math.isfinite(backward.loss):
            return self._divergence(f"the loss is {backward.loss}", batch)
        suspects = backward.gradients if math.isfinite(backward.statistics_size) else backward.statistics
        sizes = {name: float(np.abs(to_array(buffer)).max(initial=0)) for name, buffer in suspects.items()}
        return WouldOverflow(largest(sizes))

    def _divergence(self, symptom: str, batch: Arrays) -> DivergenceError:
        faulty = non_finite(without_imputed(self._objective.model, batch))
        advice = f"{faulty[0]!r} holds NaN or infinity" if faulty else "a lower learning rate may help"
        return DivergenceError(f"{symptom}, so the step was not taken; {advice}")

    @functools.cached_property
    def _joined(self) -> ScalarSession | DeviceSession | None:
        is_on_host = self._placement.device == HOST
        part = joined_step(self._stages, self._roles, self._fixed, is_on_host)
        fed = {SEED, *self._roles.scalars} - self._fixed.keys()
        kind = ScalarSession if is_on_host else DeviceSession
        return None if part is None else kind(part, fed, self._state.buffers, self._placement)

    @functools.cached_property
    def _session(self) -> Session:
        roles, kept = self._roles, [*self._stages.gradients.values(), *self._statistics.values()]
        return Session(self._stages.backward(), [*roles.fed, *roles.scalars, SEED], self._placement, kept)

    @functools.cached_property
    def _decision(self) -> ScalarSession:
        return ScalarSession(self._stages.decision(), self._roles.scalars, {}, 1)

    @functools.cached_property
    def _combiner(self) -> Combiner:
        facts, statistics = self._stages.facts, [*self._statistics.values(), *self._stages.statistics_size]
        gradients = {name: facts[name] for name in self._stages.gradients.values()}
        return Combiner(gradients, {name: facts[name] for name in statistics}, self._ranks)


def _counters(results: Arrays) -> Arrays:
    return {name: results[following] for name, following in _NEXT.items() if following in results}


def _factors(decision: Arrays) -> Arrays:
    return {name: decision[name] for name in FACTORS}
