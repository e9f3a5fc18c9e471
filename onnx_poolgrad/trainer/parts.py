"""Plans the runs by which a graph with a fixed batch size, or several ranks, give one batch's result."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnx_poolgrad.data.batches import Arrays, DataFormat
from onnx_poolgrad.data.objective import Objective
from onnx_poolgrad.errors import DataError, UsageError, warn
from onnx_poolgrad.export.losses.averaging import Kind, are_in_proportion
from onnx_poolgrad.export.recipe.scaling import computes_in_float16
from onnx_poolgrad.format.interface import LABELS
from onnx_poolgrad.format.recipe import RUN_SEED
from onnx_poolgrad.format.roles import SEED, Roles
from onnx_poolgrad.graph import traits
from onnx_poolgrad.graph.drawing import is_random
from onnx_poolgrad.graph.nodes import attributes
from onnx_poolgrad.runtime.sessions import Buffers
from onnx_poolgrad.trainer.parallel import Ranks

_MOST_WINDOWS = 4
UNLIKE = "the loss has several means, whose numbers of items are not in proportion"


class Run(NamedTuple):
    batch: Arrays
    weight: float
    """Of its loss and gradients. For a mean, the weights are then divided by the batch's `share`."""
    samples: float
    """The weight of its running statistics."""
    part: int
    """Runs on the same part draw the same masks."""


class Plan(NamedTuple):
    runs: list[Run]
    """This rank's."""
    divisors: list[float]
    """What each of the loss's means divides by, for the whole batch on all ranks."""

    @property
    def share(self) -> float:
        return next(filter(None, self.divisors), 0.0)


class Planner:
    def __init__(self, step: ir.Model, objective: Objective, layout: DataFormat, ranks: Ranks) -> None:
        self._objective, self._layout, self._ranks = objective, layout, ranks
        graph = step.graph
        self._can_subtract = bool(layout.fixed_batch_size) and not (
            Roles(graph).statistics
            or any(value.name in (SEED, RUN_SEED) for value in graph.inputs)
            or computes_in_float16(graph)
            or any(map(is_random, graph.all_nodes()))
        )
        losses = (node for node in objective.model.graph if node.op_type in traits.CLASS_LOSSES)
        ignored = {attributes(node).get("ignore_index") for node in losses}
        self._ignored = ignored.pop() if len(ignored) == 1 else None

    def plan(self, state: Buffers, batch: Arrays, is_whole: bool) -> Plan:
        """A batch `is_whole` if no other is accumulated with it."""
        count, size = self._layout.count(batch), self._layout.fixed_batch_size
        if self._objective.pairs and not (is_whole and self._ranks.size == 1):
            raise UsageError(
                "the contrastive loss sets each pair against the rest of its batch, so the batch cannot be "
                "split; train in one process, without accumulation. --recompute makes room for a larger batch"
            )
        if is_whole and self._ranks.size == 1 and count and size in (None, count):
            divisors = self._objective.divisors(state, batch, count, False)
            return Plan([Run(batch, next(filter(None, divisors), 0.0), count, 0)], divisors)
        divide = functools.partial(self._divisors, state)
        with self._ranks.failing_together():
            parts = list(self._parts(batch))
            rows = [divide(*part) for part in parts]
        shards = self._ranks.gather((rows, count))
        if not any(samples for _, samples in shards):
            raise DataError("the batch has no loss: it is empty")
        all_rows = [row for each, _ in shards for row in each]
        totals = [math.fsum(column) for column in zip(*all_rows, strict=True)]
        if self._objective.averaging.kind == Kind.UNKNOWN:
            warn(
                "the graph does not show how its loss combines samples, so each rank and each accumulated "
                "step has a loss of its own, and these are averaged by their numbers of samples"
            )
        plan, is_even = Plan([], totals), are_in_proportion(all_rows)
        with self._ranks.failing_together():
            for index, ((part, factor), row) in enumerate(zip(parts, rows, strict=True)):
                if not any(row):
                    continue
                weighted = [(part, next(filter(None, row)))]
                if not is_even:
                    wanted = [
                        plan.share * own / total if total else 0
                        for own, total in zip(row, totals, strict=True)
                    ]
                    weighted = self._by_heads(part, wanted, divide)
                samples = factor * self._layout.count(part) / len(weighted)
                plan.runs.extend(Run(each, weight, samples, index) for each, weight in weighted)
        return plan

    def _parts(self, batch: Arrays) -> Iterator[tuple[Arrays, float]]:
        """Batches that the graph takes, and how much each counts, so that each sample counts once in all."""
        layout, count = self._layout, self._layout.count(batch)
        if not layout.takes_any_batch and count not in (0, layout.fixed_batch_size):
            raise layout.size_refusal(count)
        for piece in layout.cut(batch):
            yield from filled(layout, piece, self._can_subtract)

    def _divisors(self, state: Buffers, part: Arrays, factor: float) -> list[float]:
        divisors = self._objective.divisors(state, part, self._layout.count(part), True)
        return [factor * divisor for divisor in divisors]

    def _by_heads(
        self, part: Arrays, wanted: list[float], divide: Callable[[Arrays, float], list[float]]
    ) -> list[tuple[Arrays, float]]:
        """Gives each mean its own weight, through runs in which all labels but one head's are ignored.

        In a list of losses, a head without labels adds 0.
        """
        heads = [name for name in part if name.endswith("_" + LABELS)]
        forms = [part]
        if self._ignored is not None:
            blanks = {name: np.full_like(part[name], self._ignored) for name in heads}
            whole = divide(part, 1)
            # The labels of a CTC loss switch no mean off.
            blanks = {
                name: blank for name, blank in blanks.items() if divide(part | {name: blank}, 1) != whole
            }
            forms = [part | blanks, *(part | blanks | {name: part[name]} for name in blanks)]
        is_on = np.array([divide(form, 1) for form in forms]).T > 0
        weights = np.linalg.lstsq(is_on.astype(float), np.array(wanted, float), rcond=None)[0]
        if not np.allclose(is_on @ weights, wanted, rtol=1e-6, atol=1e-9 * max(map(abs, wanted))):
            raise UsageError(
                f"{UNLIKE}, so the parts of a batch cannot be put together; train in one process"
                + (f", with --batch-size {size}" if (size := self._layout.fixed_batch_size) else "")
            )
        return [
            (form, weight)
            for form, weight, on in zip(forms, weights.tolist(), is_on.T, strict=True)
            if on.any()
        ]


def filled(layout: DataFormat, batch: Arrays, can_subtract: bool) -> Iterator[tuple[Arrays, float]]:
    """Batches of the fixed size for one that is short of it, weighted so that each sample counts once."""
    count, size = layout.count(batch), layout.fixed_batch_size or 0
    common, places = math.gcd(count, size), np.arange(size)
    if not 0 < count < size:
        yield batch, 1
    elif count // common > _MOST_WINDOWS and can_subtract:
        # Copies of one sample fill the batch, and a batch of nothing else takes away what they add.
        yield layout.take(batch, np.where(places < count, places, 0)), 1
        yield layout.take(batch, 0 * places), (count - size) / size
    else:
        for start in range(0, math.lcm(count, size), size):
            yield layout.take(batch, (start + places) % count), common / size
