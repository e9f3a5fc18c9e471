"""Scores held-out data after each epoch, and counts the epochs since its loss last fell."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import math
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass

from onnx_poolgrad.errors import DataError
from onnx_poolgrad.format.metadata import json_entry
from onnx_poolgrad.trainer.evaluation import Scores, Watch, checksums
from onnx_poolgrad.trainer.parallel import Ranks

PATIENCE_KEY = "onnx_poolgrad.patience"


@dataclass(frozen=True)
class Lowest:
    """It is saved with the state, so that a resumed run stops where an unbroken one would."""

    loss: float | None = None
    epoch: int = 0
    """From which the count runs."""
    last_scored: int = 0
    data: int = 0
    """A checksum of the held-out data."""

    @classmethod
    def read(cls, metadata: Mapping[str, str]) -> Lowest:
        with json_entry(metadata, PATIENCE_KEY) as fields:
            loss, *counts = dataclasses.astuple(cls(**fields))
            return cls(None if loss is None else float(loss), *map(int, counts))


class EarlyStopping:
    """For one call of `fit`. `evaluate` scores the held-out data, and shows each batch to its argument."""

    def __init__(
        self,
        evaluate: Callable[[Watch], Scores],
        patience: int | None,
        metadata: MutableMapping[str, str],
        ranks: Ranks,
    ) -> None:
        self._evaluate, self._patience, self._metadata, self._ranks = evaluate, patience, metadata, ranks
        self._lowest = Lowest.read(metadata)
        self.scores: list[Scores] = []

    def end_epoch(self, epoch: int) -> tuple[Scores, bool]:
        """The scores, and whether the patience has run out."""
        sums: list[int] = []
        with naming_held_out():
            scores = self._evaluate(lambda batch: sums.extend([] if self.scores else checksums(batch)))
        lowest, data = self._lowest, sum(self._ranks.gather(sum(sums))) or self._lowest.data
        # Losses on other data, or from before unscored epochs, are nothing to go by.
        if lowest.data != data or not lowest.epoch <= epoch <= lowest.last_scored + 1:
            lowest = Lowest(epoch=epoch - 1)
        if scores.loss < (math.inf if lowest.loss is None else lowest.loss):
            lowest = Lowest(scores.loss, epoch)
        is_over = self._patience is not None and epoch - lowest.epoch >= self._patience
        # Whoever trains on after a stop gets the whole patience again.
        self._lowest = Lowest(lowest.loss, epoch if is_over else lowest.epoch, epoch, data)
        self._metadata[PATIENCE_KEY] = json.dumps(dataclasses.asdict(self._lowest))
        self.scores.append(scores)
        return scores, is_over


def carry_patience(source: Mapping[str, str], target: MutableMapping[str, str]) -> None:
    target.pop(PATIENCE_KEY, None)
    target.update({key: source[key] for key in source.keys() & {PATIENCE_KEY}})


@contextlib.contextmanager
def naming_held_out() -> Iterator[None]:
    try:
        yield
    except DataError as fault:
        raise DataError(f"the held-out data: {fault}") from fault
