"""The loop over epochs and batches."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from onnx_poolgrad.errors import DataError
from onnx_poolgrad.training.data import Arrays, Data, DataFormat, checked_count
from onnx_poolgrad.training.parallel import Ranks
from onnx_poolgrad.training.position import Position, epoch_batches


@dataclass(frozen=True)
class Progress:
    """Where `Trainer.fit` stands after a step. Epochs count from 1, over all resumed runs."""

    epoch: int
    batch: int
    batches: int
    loss: float
    """The mean over the steps that this call has taken in this epoch."""


OnStep = Callable[[Progress], bool | None]
TakeBatch = Callable[[Arrays, Position], float | None]
"""Trains on this rank's shard and moves to the position. Gives the loss, or None if no label counts."""


class Fitting:
    """One call of `Trainer.fit`, from the position `begun`. Making it checks the data and the settings."""

    def __init__(
        self, layout: DataFormat, ranks: Ranks, begun: Position, data: Data, epochs: int, size: int | None
    ) -> None:
        self._layout, self._ranks, self._begun = layout, ranks, begun
        with ranks.failing_together():
            self._arrays = layout.check(data, whole_set=True)
            self._size = layout.batch_size(size, begun.batch_size, ranks.size)
            self._epochs = checked_count("the number of epochs", epochs, 0)
        self._count = layout.count(self._arrays)
        ranks.check_same("their data or settings", (self._count, self._size, self._epochs))

    @property
    def batches_ahead(self) -> int | None:
        """How many batches `run` will take, or None if the data does not tell."""
        left = self._count - (self._begun.samples if self._begun.samples < self._count else 0)
        whole = math.ceil(self._count / self._size)
        return math.ceil(left / self._size) + whole * (self._epochs - 1) if self._epochs else 0

    def run(self, take_batch: TakeBatch, on_step: OnStep | None) -> list[float]:
        """Each epoch's mean loss."""
        reached, losses, is_fixed = self._begun, [], bool(self._layout.fixed_batch_size)
        for _ in range(self._epochs):
            epoch = reached.epochs + 1
            batches = list(epoch_batches(reached, self._count, self._size, is_fixed))
            skipped = max(0, math.ceil(self._count / self._size) - len(batches))
            total, seen = 0.0, 0
            losses.append(math.nan)
            for number, (indices, reached) in enumerate(batches, skipped + 1):
                loss = take_batch(self._layout.take(self._arrays, self._ranks.shard(indices)), reached)
                if loss is not None:
                    total, seen = total + loss * len(indices), seen + len(indices)
                    losses[-1] = total / seen
                progress = Progress(epoch, number, skipped + len(batches), losses[-1])
                with self._ranks.failing_together():
                    wants_to_stop = bool(on_step and on_step(progress))
                if self._ranks.any(wants_to_stop):
                    return losses
            if not seen and not skipped:
                raise DataError("the data has no loss: none of its labels counts")
        return losses
