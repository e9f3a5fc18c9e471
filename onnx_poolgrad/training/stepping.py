"""One optimizer step: gradients, their sum over the ranks, and the update."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnx_poolgrad.errors import DivergenceError, ModelError, warn
from onnx_poolgrad.graph.extraction import extract
from onnx_poolgrad.graph.nodes import dtype_of
from onnx_poolgrad.graph.tidying import tidy
from onnx_poolgrad.runtime import to_array
from onnx_poolgrad.schemas import GRAD_SUFFIX, NEXT_SUFFIX
from onnx_poolgrad.training.averaging import Kind, are_in_proportion
from onnx_poolgrad.training.data import Arrays, non_finite
from onnx_poolgrad.training.interface import LEARNING_RATE, name_of
from onnx_poolgrad.training.objective import Objective
from onnx_poolgrad.training.parallel import Ranks, SharedBuffer
from onnx_poolgrad.training.randomness import SEED, draw_seed, take_seed_as_input
from onnx_poolgrad.training.sessions import Buffers, Session, to_buffers
from onnx_poolgrad.training.step_graph import Roles


class Stepper:
    """A step graph, cut in two at its gradients. It holds no state of its own."""

    def __init__(self, model: ir.Model, objective: Objective, ranks: Ranks, threads: int | None) -> None:
        self._roles = roles = Roles(model.graph)
        self._objective, self._ranks = objective, ranks
        gradients = {name + GRAD_SUFFIX: name for name in roles.trained}
        self._sources = gradients | {name + NEXT_SUFFIX: name for name in roles.statistics}

        backward = extract(model, [roles.loss, *self._sources])
        if SEED not in roles.data:
            take_seed_as_input(backward)
            tidy(backward)
        # A model that computes its own loss takes that loss's gradient as an input.
        self._seed = {
            name_of(value): np.ones(value.shape.numpy() if value.shape else (), dtype_of(value).numpy())
            for value in backward.graph.inputs
            if value.name == roles.loss + GRAD_SUFFIX
        }
        self._backward = Session(backward, roles.state, threads)

        update = extract(model, [name + NEXT_SUFFIX for name in roles.trained + roles.moments], gradients)
        if any(value.name in roles.data for value in update.graph.inputs):
            raise ModelError(
                "the graph's optimizer reads more of a batch than its gradients; export it again"
            )
        self._update = Session(update, [*roles.state, LEARNING_RATE], threads)
        self._buffer: SharedBuffer | None = None

    def step(
        self, state: Buffers, batch: Arrays, samples: int, learning_rate: float, entropy: Sequence[int]
    ) -> tuple[float, Buffers] | None:
        """The loss and the next state, or None if no sample counts towards the loss."""
        loss, results, ranks = 0.0, {}, self._ranks
        with ranks.failing_together():
            divisors = self._objective.divisors(state, batch, samples, is_needed=ranks.size > 1)
            if share := max(divisors) and (divisors[0] or samples):
                results = self._backward.run(
                    state | to_buffers({SEED: draw_seed(entropy)} | self._seed), batch
                )
                loss = float(to_array(results.pop(self._roles.loss)).item())
        if ranks.size > 1:
            self._warn_if_inexact(ranks.gather(divisors))
            share, loss, results = self._combine(state, share, samples if share else 0, loss, results)
        if not share:
            return None
        if not math.isfinite(loss):
            raise _divergence(f"the loss is {loss}", batch)
        results |= self._update.run(state | results, {LEARNING_RATE: np.array(learning_rate, np.float32)})
        following = {name: results[name + NEXT_SUFFIX] for name in self._roles.state}
        for name, value in following.items():
            if not np.isfinite(to_array(value)).all():
                raise _divergence(f"the loss is {loss:.4g}, and {name!r} would no longer be finite", batch)
        return loss, following

    def _warn_if_inexact(self, divisors: list[list[float]]) -> None:
        if self._objective.averaging.kind == Kind.UNKNOWN:
            warn(
                "the graph does not show how its loss combines samples, so each rank's gradient is "
                "weighted by its "
                "number of samples; the step may differ from that of one process"
            )
        elif not are_in_proportion(divisors):
            warn(
                "the loss has several means, over different numbers of items, and each rank's gradient is "
                "weighted "
                "for the first; the step differs from that of one process"
            )

    def _combine(
        self, state: Buffers, share: float, samples: int, loss: float, results: Buffers
    ) -> tuple[float, float, Buffers]:
        """Weighs gradients by each rank's share of the loss, and statistics by its samples."""
        likes = {name: to_array(state[source]) for name, source in self._sources.items()}
        if self._buffer is None:
            dtype = np.dtype(float if any(like.dtype == float for like in likes.values()) else np.float32)
            self._buffer = SharedBuffer([(3,), *(like.shape for like in likes.values())], dtype)
        totals, *parts = self._buffer.parts
        is_gradient = [name.endswith(GRAD_SUFFIX) for name in likes]
        with np.errstate(all="ignore"):
            if not share:
                self._buffer.whole.fill(0)
            else:
                totals[:] = share, samples, loss * share
                for name, part, by_share in zip(likes, parts, is_gradient, strict=True):
                    np.multiply(to_array(results[name]), totals[0 if by_share else 1], part, dtype=part.dtype)
            self._ranks.add_up(self._buffer.whole)
            share, samples, loss = totals.tolist()
            divisor = share if self._objective.is_mean and share else 1
            combined = {
                name: np.asarray(part / (divisor if by_share else samples), like.dtype)
                for (name, like), part, by_share in zip(likes.items(), parts, is_gradient, strict=True)
            }
        return share, loss / divisor, to_buffers(combined)


def _divergence(symptom: str, batch: Arrays) -> DivergenceError:
    faulty = non_finite(batch)
    advice = f"{faulty[0]!r} holds NaN or infinity" if faulty else "a lower learning rate may help"
    return DivergenceError(f"{symptom}, so the step was not taken; {advice}")
