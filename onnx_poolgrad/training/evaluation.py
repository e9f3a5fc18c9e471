"""Scores the inference model on held-out data."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from onnx_poolgrad.errors import warn
from onnx_poolgrad.graph.known_values import Array
from onnx_poolgrad.graph.nodes import attributes, dtype_of, required_inputs
from onnx_poolgrad.runtime import to_array
from onnx_poolgrad.training.data import Arrays, Data, DataFormat, non_finite
from onnx_poolgrad.training.interface import name_of
from onnx_poolgrad.training.objective import Objective
from onnx_poolgrad.training.parallel import Ranks
from onnx_poolgrad.training.sessions import Buffers, Session

_Totals = dict[str, Array]


@dataclass(frozen=True)
class Scores:
    loss: float
    accuracy: float | None
    """The share of labels that the highest score names. None unless the loss is a cross-entropy."""


class Evaluator:
    """Adds up each of the loss's reductions over all batches, and only then computes the loss from them."""

    def __init__(
        self, objective: Objective, state: list[str], layout: DataFormat, threads: int | None
    ) -> None:
        self._objective, self._layout = objective, layout
        self._terms = objective.averaging.terms if objective.averaging.has_all_terms else []
        wanted = [value for term in self._terms for value in (term.value, term.divisor) if value is not None]
        if objective.class_loss is not None:
            wanted += required_inputs(objective.class_loss, 2)
        names = dict.fromkeys([objective.loss, *map(name_of, wanted)])
        self._batches = Session.of_forward(objective.model, list(names), state, threads)
        given = [name_of(term.value) for term in self._terms]
        self._finish = None
        if self._terms and objective.loss not in given:
            self._finish = Session.of_forward(objective.model, [objective.loss], state, 1, given)

    def evaluate(self, state: Buffers, given: Data, wanted: int | None, usual: int, ranks: Ranks) -> Scores:
        """`wanted` and `usual` are batch sizes: the caller's, and that of training."""
        with ranks.failing_together():
            data = self._layout.check(given, whole_set=True)
            batch_size = self._layout.fixed_batch_size or self._layout.batch_size(wanted, usual)
        count, parts = self._layout.count(data), []
        if not self._terms and count > batch_size:
            warn(
                "the graph does not show how its loss combines samples, so this is the mean over the batches"
            )
        with ranks.failing_together():
            for start in range(0, count, batch_size)[ranks.rank :: ranks.size]:
                indices = np.arange(start, min(start + batch_size, count))
                if self._layout.fixed_batch_size and (spare := batch_size - len(indices)):
                    # Fills the batch with copies of one sample, and takes away what they add.
                    copies = np.zeros(batch_size, int)
                    parts.append(self._totals(state, data, copies, -spare / batch_size))
                    indices = np.concatenate([indices, copies[:spare]])
                parts.append(self._totals(state, data, indices))
        parts = [part for listed in ranks.gather(parts) for part in listed]
        with np.errstate(all="ignore"):
            totals = {name: np.sum([part[name] for part in parts], axis=0) for name in parts[0]}
            loss = self._loss(state, self._layout.take(data, np.arange(batch_size) % count), totals)
        if faulty := non_finite(data, only_nan=bool(np.isfinite(loss))):
            warn(f"{faulty[0]!r} holds NaN or infinity, so the scores mean little")
        right, counted = (round(float(totals.get(name, 0))) for name in ("right", "counted"))
        return Scores(loss, right / counted if counted else None)

    def _totals(self, state: Buffers, data: Arrays, indices: Array, factor: float = 1) -> _Totals:
        """All that adds up over batches."""
        batch = self._layout.take(data, indices)  # Labels that come back as an output still lie in this.
        outputs = self._batches.run(state, batch)
        results = {name: to_array(value) for name, value in outputs.items()}
        totals = {"loss": results[self._objective.loss].item() * len(indices), "samples": len(indices)}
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
        return {name: np.multiply(total, factor) for name, total in totals.items()}

    def _loss(self, state: Buffers, batch: Arrays, totals: _Totals) -> float:
        if not self._terms:
            return float(totals["loss"] / totals["samples"])
        values = [
            totals[f"sum {index}"] / (1 if term.divisor is None else totals[f"divisor {index}"])
            for index, term in enumerate(self._terms)
        ]
        if self._finish is None:
            return float(values[0].item())
        for term, value in zip(self._terms, values, strict=True):
            dtype = dtype_of(term.value)
            batch[name_of(term.value)] = np.asarray(
                value if dtype.is_floating_point() else np.rint(value), dtype.numpy()
            )
        return float(to_array(self._finish.run(state, batch)[self._objective.loss]).item())
