"""The loop over epochs and batches."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Callable, Generator, MutableMapping
from dataclasses import dataclass

import numpy as np

from onnx_poolgrad.errors import DataError, UsageError
from onnx_poolgrad.training.data import Arrays, DataFormat, checked_count
from onnx_poolgrad.training.parallel import Ranks
from onnx_poolgrad.training.position import Position, epoch_batches
from onnx_poolgrad.training.sources import Samples, Source, Stream, open_source


@dataclass(frozen=True)
class Progress:
    """Where `Trainer.fit` stands after a step. Epochs count from 1, over all resumed runs."""

    epoch: int
    batch: int
    batches: int | None
    """In an epoch. None for an iterable without a length."""
    loss: float
    """The mean over the steps that this call has taken in this epoch."""
    batch_loss: float | None = None
    """None if none of the batch's labels counts."""
    samples: int = 0
    """In this batch, over all ranks."""


@dataclass(frozen=True)
class _Batch:
    number: int
    shard: Arrays
    samples: int
    """Over all ranks. A batch of none only marks the end of an epoch."""
    reached: Position


OnStep = Callable[[Progress], bool | None]
TakeBatch = Callable[[Arrays, Position], float | None]
"""Trains on this rank's shard and moves to the position. Gives the loss, or None if no label counts."""

_Epoch = Generator[_Batch, None, None]


class Fitting:
    """One call of `Trainer.fit`, from the position `begun`.

    Making it checks the data and the settings, and notes in the graph's `metadata` how the data is prepared.
    """

    def __init__(
        self,
        layout: DataFormat,
        ranks: Ranks,
        begun: Position,
        data: Source,
        epochs: int,
        size: int | None,
        metadata: MutableMapping[str, str],
    ) -> None:
        self._layout, self._ranks, self._begun = layout, ranks, begun
        with ranks.failing_together():
            self._epochs = checked_count("the number of epochs", epochs, 0)
            self._source = source = open_source(data, layout, metadata, size, not begun.steps)
            if isinstance(source, Samples):
                self._size = layout.batch_size(size, begun.batch_size, ranks.size)
            elif source.is_one_shot and epochs > 1:
                raise UsageError(
                    f"a {type(data).__name__} gives its batches only once, not for {epochs} epochs; "
                    "pass a list, a DataLoader or another object that can be iterated again"
                )
        self._batches: int | None
        if isinstance(source, Samples):
            notes, count = source.description(), len(source.members)
            ranks.check_same("their data or settings", (count, self._size, epochs, *notes.values()))
            metadata.update(notes)
            self._batches = math.ceil(count / self._size)
            left = count - (begun.samples if begun.samples < count else 0)
            self._done = self._batches - math.ceil(left / self._size)
        else:
            ranks.check_same("their data or settings", epochs)
            lengths = ranks.gather(source.length)
            self._batches = None if None in lengths else max(length or 0 for length in lengths)
            self._done = 0 if source.is_one_shot else begun.samples // (begun.batch_size or 1)

    @property
    def batches_ahead(self) -> int | None:
        """How many batches `run` will take, or None if the data does not tell."""
        return None if self._batches is None else max(0, self._batches * self._epochs - self._done)

    def run(
        self, take_batch: TakeBatch, move: Callable[[Position], None], on_step: OnStep | None
    ) -> list[float]:
        """Each epoch's mean loss. `move` goes to a position without a step."""
        reached, losses, source = self._begun, [], self._source
        for _ in range(self._epochs):
            begun, total, seen = reached, 0.0, 0
            losses.append(math.nan)
            epoch = (
                self._shuffled(source, begun) if isinstance(source, Samples) else self._given(source, begun)
            )
            with contextlib.closing(epoch):
                for batch in epoch:
                    reached = batch.reached
                    if not batch.samples:
                        move(reached)
                        continue
                    loss = take_batch(batch.shard, reached)
                    if loss is not None:
                        total, seen = total + loss * batch.samples, seen + batch.samples
                        losses[-1] = total / seen
                    progress = Progress(
                        begun.epochs + 1, batch.number, self._batches, losses[-1], loss, batch.samples
                    )
                    with self._ranks.failing_together():
                        wants_to_stop = bool(on_step and on_step(progress))
                    if self._ranks.any(wants_to_stop):
                        return losses
            if not seen and not begun.samples:
                raise DataError("the data has no loss: none of its labels counts")
        return losses

    def _shuffled(self, samples: Samples, begun: Position) -> _Epoch:
        members, is_fixed = samples.members, bool(self._layout.fixed_batch_size)
        plan, ahead = itertools.tee(epoch_batches(begun, len(members), self._size, is_fixed))
        selections = (members[self._ranks.shard(indices)] for indices, _ in ahead)
        first = 1 + (self._done if begun.samples else 0)
        with contextlib.closing(samples.batches(selections, begun.image_entropy())) as shards:
            for number, (indices, reached) in enumerate(plan, first):
                with self._ranks.failing_together():
                    shard = next(shards)
                yield _Batch(number, shard, len(indices), reached)

    def _given(self, stream: Stream, begun: Position) -> _Epoch:
        """Each rank's stream is its own share. One that ends early goes on with empty shards."""
        ended = dataclasses.replace(begun, epochs=begun.epochs + 1, samples=0)
        skipped, taken, largest = 0 if stream.is_one_shot else begun.samples, 0, 0
        shards, empty = stream.batches(), self._layout.empty_batch()
        for number in itertools.count(1):
            with self._ranks.failing_together():
                shard = next(shards, None)
            counts = self._ranks.gather(None if shard is None else self._layout.count(shard))
            if all(count is None for count in counts):
                break
            samples = sum(filter(None, counts))
            taken, largest = taken + samples, max(largest, samples)
            if taken > skipped:
                reached = ended if number == self._batches else dataclasses.replace(begun, samples=taken)
                shard = self._filled(shard or empty)
                yield _Batch(number, shard, samples, dataclasses.replace(reached, batch_size=largest))
        if not taken:
            hint = "" if begun is self._begun else " this time; it must start again for each epoch"
            raise DataError(f"the data gave no samples{hint}")
        if number - 1 != self._batches or taken <= skipped:
            yield _Batch(number, empty, 0, dataclasses.replace(ended, batch_size=largest))

    def _filled(self, shard: Arrays) -> Arrays:
        """A graph that takes only whole batches sees some samples of a short one twice."""
        count, size = self._layout.count(shard), self._layout.fixed_batch_size or 0
        return self._layout.take(shard, np.arange(size) % count) if 0 < count < size else shard
