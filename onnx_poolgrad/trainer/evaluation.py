"""Scores the inference model on held-out data."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnx_poolgrad.data.batches import Arrays, DataFormat, non_finite
from onnx_poolgrad.data.objective import Objective
from onnx_poolgrad.data.samples import Batches
from onnx_poolgrad.data.sources import Source, open_source
from onnx_poolgrad.data.streams import Stream
from onnx_poolgrad.errors import DataError, warn
from onnx_poolgrad.format.interface import name_of
from onnx_poolgrad.graph.nodes import attributes, dtype_of, required_inputs
from onnx_poolgrad.runtime.opening import to_array
from onnx_poolgrad.runtime.placement import Placement
from onnx_poolgrad.runtime.sessions import Buffers, Session
from onnx_poolgrad.trainer.parallel import Ranks
from onnx_poolgrad.trainer.parts import filled

_Totals = dict[str, Any]
"""A Counter, whose `update` adds."""

_UNKNOWN = "the graph does not show how its loss combines samples"


@dataclass(frozen=True)
class Scores:
    loss: float
    accuracy: float | None
    """The share of labels that the highest score names. None unless the loss is a cross-entropy."""


class Evaluator:
    """Adds up each of the loss's reductions over all batches, and only then computes the loss from them."""

    def __init__(
        self,
        objective: Objective,
        state: list[str],
        layout: DataFormat,
        placement: Placement,
        metadata: Mapping[str, str],
    ) -> None:
        self._objective, self._layout, self._metadata = objective, layout, metadata
        self._terms = objective.averaging.terms if objective.averaging.has_all_terms else []
        scores = [term.value for term in self._terms]
        counts = [term.divisor for term in self._terms if term.divisor is not None]
        if objective.class_loss is not None:
            logits, labels = required_inputs(objective.class_loss, 2)
            scores, counts = [*scores, logits], [*counts, labels]
        # Counts are in 64 bits, which a GPU may lack, and mostly need only the labels.
        on_host = [] if placement.backend.has_kernels else list(dict.fromkeys(map(name_of, counts)))
        names = dict.fromkeys([objective.loss, *map(name_of, scores if on_host else scores + counts)])
        self._batches = Session.of_forward(objective.model, list(names), state, placement)
        self._counts = Session.of_forward(objective.model, on_host, state, 1) if on_host else None
        given = [name_of(term.value) for term in self._terms]
        self._finish = None
        if self._terms and objective.loss not in given:
            self._finish = Session.of_forward(objective.model, [objective.loss], state, 1, given)

    def evaluate(self, state: Buffers, data: Source, wanted: int | None, usual: int, ranks: Ranks) -> Scores:
        """`wanted` and `usual` are batch sizes: the caller's, and that of training."""
        own: _Totals = Counter()
        with_nan: list[str] = []
        not_finite: list[str] = []
        example, size = None, self._layout.fixed_batch_size or 0
        with ranks.failing_together(), contextlib.closing(self._shares(data, wanted, usual, ranks)) as shares:
            for batch in filter(self._layout.count, shares):
                if (count := self._layout.count(batch)) < size and not self._terms:
                    own["left out"] += count  # Copies that fill it up could not be taken out of such a loss.
                    continue
                own["batches"] += 1
                for example, factor in filled(self._layout, batch, can_subtract=True):
                    self._add(own, state, example, factor)
                if faulty := non_finite(batch):
                    not_finite, with_nan = faulty, non_finite(batch, only_nan=True) or with_nan
        totals: _Totals = Counter()
        for part in ranks.gather(own):
            _add_up(totals, part)
        if not totals:
            raise DataError("the data holds no samples")
        if "batches" not in totals:
            raise DataError(f"{_UNKNOWN}, so it can score only whole batches of {size}")
        if not self._terms and (totals["batches"] > 1 or "left out" in totals):
            rest = (
                f"; {totals['left out']} samples fill none, and are left out" if "left out" in totals else ""
            )
            warn(f"{_UNKNOWN}, so this is the mean over the batches{rest}")
        with ranks.failing_together(), np.errstate(all="ignore"):
            found = None if example is None else self._loss(state, example, totals)
        loss = next(loss for loss in ranks.gather(found) if loss is not None)
        if faulty := with_nan if np.isfinite(loss) else not_finite:
            warn(f"{faulty[0]!r} holds NaN or infinity, so the scores mean little")
        right, counted = (round(float(totals[name])) for name in ("right", "counted"))
        return Scores(loss, right / counted if counted else None)

    def _shares(self, data: Source, wanted: int | None, usual: int, ranks: Ranks) -> Batches:
        """This rank's batches."""
        source = open_source(data, self._layout, self._metadata, wanted)
        if isinstance(source, Stream):
            yield from source.batches()
        else:
            size = self._layout.fixed_batch_size or self._layout.batch_size(wanted, usual or source.batch_size)
            members = source.by_length()
            starts = range(0, len(members), size)[ranks.rank :: ranks.size]
            yield from source.batches(members[start : start + size] for start in starts)

    def _add(self, sums: _Totals, state: Buffers, batch: Arrays, factor: float) -> None:
        """All that adds up over batches."""
        count = self._layout.count(batch)
        outputs = self._batches.run(state, batch) | (self._counts.run(state, batch) if self._counts else {})
        results = {name: to_array(value) for name, value in outputs.items()}
        totals = {"loss": results[self._objective.loss].item() * count, "samples": count}
        for index, term in enumerate(self._terms):
            divisor = 1 if term.divisor is None else results[name_of(term.divisor)].item()
            value = results[name_of(term.value)].astype(float)
            totals |= {
                f"sum {index}": value * divisor if divisor else np.zeros_like(value),
                f"divisor {index}": divisor,
            }
        if (node := self._objective.class_loss) is not None:
            scores, labels = (results[name_of(value)] for value in required_inputs(node, 2))
            counted = labels != attributes(node).get("ignore_index")
            is_right = (scores.argmax(1) == labels) & ~np.isnan(scores).any(1)
            totals |= {"right": (is_right & counted).sum(), "counted": counted.sum()}
        _add_up(sums, totals, factor)

    def _loss(self, state: Buffers, batch: Arrays, totals: _Totals) -> float:
        if not self._terms:
            return float(totals["loss"] / totals["samples"])
        values = [
            totals[f"sum {index}"] / (1 if term.divisor is None else totals[f"divisor {index}"])
            for index, term in enumerate(self._terms)
        ]
        if self._finish is None:
            return float(values[0].item())
        batch = dict(batch)
        for term, value in zip(self._terms, values, strict=True):
            dtype = dtype_of(term.value)
            batch[name_of(term.value)] = np.asarray(
                value if dtype.is_floating_point() else np.rint(value), dtype.numpy()
            )
        return float(to_array(self._finish.run(state, batch)[self._objective.loss]).item())


def _add_up(totals: _Totals, part: _Totals, factor: float = 1) -> None:
    with np.errstate(all="ignore"):
        totals.update({name: np.multiply(total, factor) for name, total in part.items()})
