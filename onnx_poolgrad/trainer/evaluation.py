"""Scores the inference model on held-out data."""

from __future__ import annotations

import contextlib
import zlib
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from onnx_poolgrad.data.batches import Arrays, DataFormat, non_finite
from onnx_poolgrad.data.objective import Objective
from onnx_poolgrad.data.preparing import without_imputed
from onnx_poolgrad.data.samples import Batches, Samples
from onnx_poolgrad.data.streams import Stream
from onnx_poolgrad.errors import DataError, warn
from onnx_poolgrad.format.interface import TARGET, name_of
from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.domains import DOMAIN, DOMAIN_VERSION
from onnx_poolgrad.graph.names import settle_names
from onnx_poolgrad.graph.nodes import attributes, dtype_of, required_inputs
from onnx_poolgrad.rewrites.recognise.heads import has_many_classes
from onnx_poolgrad.runtime.opening import to_array
from onnx_poolgrad.runtime.placement import Placement
from onnx_poolgrad.runtime.sessions import Buffers, Session
from onnx_poolgrad.trainer import metrics
from onnx_poolgrad.trainer.parallel import Ranks
from onnx_poolgrad.trainer.parts import filled

_Totals = dict[str, Any]
"""A Counter, whose `update` adds."""

Watch = Callable[[Arrays], None]

_UNKNOWN = "the graph does not show how its loss combines samples"


@dataclass(frozen=True)
class Scores:
    loss: float
    accuracy: float | None
    """The share of labels that the highest score names, for cross-entropy and for bce on one output."""
    mean_iou: float | None = None
    """For masks, each class's intersection over union, averaged over those that occur or are predicted."""


class Evaluator:
    """Adds up each of the loss's reductions over all batches, and only then computes the loss from them."""

    def __init__(
        self,
        objective: Objective,
        state: list[str],
        layout: DataFormat,
        placement: Placement,
    ) -> None:
        self._objective, self._layout = objective, layout
        self._terms = objective.averaging.terms if objective.averaging.has_all_terms else []
        scores = [term.value for term in self._terms]
        counts = [term.divisor for term in self._terms if term.divisor is not None]
        self._hits: ir.Value | None = None
        if objective.class_loss is not None:
            logits, labels = required_inputs(objective.class_loss, 2)
            needs_scores = objective.pairs or objective.is_per_pixel
            if placement.backend.takes_fused and has_many_classes(logits) and not needs_scores:
                self._hits = logits = add_hits(objective.model, logits, labels)
            scores, counts = [*scores, logits], [*counts, labels]
            if objective.pairs and (product := logits.producer()):
                self._sides = list(map(name_of, sides := required_inputs(product, 2)))
                scores, counts = list(sides), []
        elif objective.binary_logits is not None:
            scores.append(objective.binary_logits)
        # Counts are in 64 bits, which a GPU may lack, and mostly need only the labels.
        on_host = [] if placement.backend.takes_fused else list(dict.fromkeys(map(name_of, counts)))
        names = dict.fromkeys([objective.loss, *map(name_of, scores if on_host else scores + counts)])
        self._batches = Session.of_forward(objective.model, list(names), state, placement, is_exact=True)
        self._counts = Session.of_forward(objective.model, on_host, state, 1) if on_host else None
        given = [name_of(term.value) for term in self._terms]
        self._finish = None
        if self._terms and objective.loss not in given:
            self._finish = Session.of_forward(objective.model, [objective.loss], state, 1, given)

    def evaluate(
        self,
        state: Buffers,
        source: Samples | Stream,
        wanted: int | None,
        usual: int,
        ranks: Ranks,
        watch: Watch | None = None,
    ) -> Scores:
        """`wanted` and `usual` are batch sizes: the caller's, and that of training."""
        shares = self._shares(source, wanted, usual, ranks, watch)
        if self._objective.pairs:
            return self._of_pairs(state, shares, self._objective.pairs.scale, ranks)
        own: _Totals = Counter()
        with_nan: list[str] = []
        not_finite: list[str] = []
        example, size = None, self._layout.fixed_batch_size or 0
        with ranks.failing_together(), contextlib.closing(shares):
            for batch in shares:
                if (count := self._layout.count(batch)) < size and not self._terms:
                    own["left out"] += count  # Copies that fill it up could not be taken out of such a loss.
                    continue
                own["batches"] += 1
                for example, factor in filled(self._layout, batch, can_subtract=True):
                    self._add(own, state, example, factor)
                batch = without_imputed(self._objective.model, batch)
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
        iou = metrics.mean_iou(totals["overlaps"]) if "overlaps" in totals else None
        return Scores(loss, right / counted if counted else None, iou)

    def _of_pairs(self, state: Buffers, shares: Batches, scale: float, ranks: Ranks) -> Scores:
        """Each pair competes with all the others, so all their embeddings are kept."""
        own = []
        with ranks.failing_together(), contextlib.closing(shares):
            for batch in shares:
                results = self._batches.fetch(state, self._layout.filled(batch))
                own.append([results[name][: self._layout.count(batch)] for name in self._sides])
        if not (parts := [part for each in ranks.gather(own) for part in each]):
            raise DataError("the data holds no samples")
        first, second = map(np.concatenate, zip(*parts, strict=True))
        return Scores(*metrics.retrieval_scores(first, second, scale))

    def _shares(
        self, source: Samples | Stream, wanted: int | None, usual: int, ranks: Ranks, watch: Watch | None
    ) -> Batches:
        """This rank's batches."""
        if isinstance(source, Stream):
            batches = source.batches()
        else:
            size = self._layout.fixed_batch_size or self._layout.batch_size(
                wanted, usual or source.batch_size
            )
            members = source.by_length()
            starts = range(0, len(members), size)[ranks.rank :: ranks.size]
            batches = source.batches(members[start : start + size] for start in starts)
        with contextlib.closing(batches):
            for batch in filter(self._layout.count, batches):
                if watch:
                    watch(batch)
                yield batch

    def _add(self, sums: _Totals, state: Buffers, batch: Arrays, factor: float) -> None:
        """All that adds up over batches."""
        count = self._layout.count(batch)
        outputs = self._batches.run(state, batch) | (self._counts.run(state, batch) if self._counts else {})
        results = {name: to_array(value) for name, value in outputs.items()}
        totals: _Totals = {"loss": results[self._objective.loss].item() * count, "samples": count}
        for index, term in enumerate(self._terms):
            divisor = 1 if term.divisor is None else results[name_of(term.divisor)].item()
            value = results[name_of(term.value)].astype(float)
            totals |= {
                f"sum {index}": value * divisor if divisor else np.zeros_like(value),
                f"divisor {index}": divisor,
            }
        if (node := self._objective.class_loss) is not None:
            logits, given = required_inputs(node, 2)
            scores, labels = results[name_of(self._hits or logits)], results[name_of(given)]
            counted = labels != attributes(node).get("ignore_index")
            if self._hits:
                is_right = scores > 0
            else:
                is_right = ((chosen := scores.argmax(1)) == labels) & ~np.isnan(scores).any(1)
            totals |= {"right": (is_right & counted).sum(), "counted": counted.sum()}
            if self._objective.is_per_pixel:
                totals["overlaps"] = metrics.class_overlaps(chosen[counted], labels[counted], scores.shape[1])
        elif self._objective.mask_logits:
            logits, axis = self._objective.mask_logits
            totals["overlaps"] = metrics.mask_overlaps(results[name_of(logits)], batch[TARGET], axis)
        elif self._objective.binary_logits is not None and batch[TARGET].size == count:
            scores = results[name_of(self._objective.binary_logits)].ravel()
            is_right = np.where(batch[TARGET].ravel() > 0.5, scores > 0, scores <= 0)
            totals |= {"right": is_right.sum(), "counted": count}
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


def add_hits(model: ir.Model, logits: ir.Value, labels: ir.Value) -> ir.Value:
    """In place of a language model's logits, which then need never exist whole."""
    b = Builder(model.opset_imports[""], "accuracy")
    hits = b.op("Hits", logits, labels, domain=DOMAIN)
    model.graph.extend(b.nodes)
    model.opset_imports.setdefault(DOMAIN, DOMAIN_VERSION)
    settle_names(model.graph)
    return hits


def checksums(batch: Arrays) -> list[int]:
    """An array of strings holds only their addresses."""
    return [
        zlib.crc32(repr(x.tolist()).encode() if x.dtype.hasobject else x.reshape(-1).view(np.uint8).data)
        for x in batch.values()
    ]


def _add_up(totals: _Totals, part: _Totals, factor: float = 1) -> None:
    with np.errstate(all="ignore"):
        totals.update({name: np.multiply(total, factor) for name, total in part.items()})
