"""The loop over epochs and batches."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import math
import zlib
from collections.abc import Callable, Generator, Iterator, MutableMapping
from dataclasses import dataclass
from typing import NamedTuple

import onnx_ir as ir

from onnx_poolgrad.arguments import checked_count
from onnx_poolgrad.data.batches import Arrays, DataFormat
from onnx_poolgrad.data.samples import Samples
from onnx_poolgrad.data.sources import Source, open_source
from onnx_poolgrad.data.streams import Stream
from onnx_poolgrad.errors import DataError, UsageError
from onnx_poolgrad.format.position import Position, epoch_batches
from onnx_poolgrad.graph.known_values import Array
from onnx_poolgrad.runtime.idling import ReadAhead, meanwhile
from onnx_poolgrad.trainer.early_stopping import EarlyStopping
from onnx_poolgrad.trainer.evaluation import Scores, checksums
from onnx_poolgrad.trainer.features import Features
from onnx_poolgrad.trainer.journal import Reader
from onnx_poolgrad.trainer.locking import Lock
from onnx_poolgrad.trainer.parallel import Ranks
from onnx_poolgrad.trainer.settings import with_horizon
from onnx_poolgrad.trainer.state import State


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
    held_out: Scores | None = None
    """At an epoch's last step, if `fit` has held-out data."""
    is_out_of_patience: bool = False
    """If so, this step is the last."""


class _Batch(NamedTuple):
    number: int
    shard: Arrays
    samples: int
    """Over all ranks. A batch of none only marks the end of an epoch."""
    reached: Position
    reader: Reader | None = None
    head: ir.Model | None = None
    """The step graph that takes the features in the shard, if it has any."""
    prepare_next: Callable[[], None] | None = None


OnStep = Callable[[Progress], bool | None]
TakeBatch = Callable[[Arrays, Position, Reader | None, ir.Model | None], float | None]
"""Trains on this rank's shard and moves to the position. Gives the loss, or None if no label counts."""
_Epoch = Generator[_Batch, None, None]


class Fitting:
    """One call of `Trainer.fit`, from the state's position.

    Making it checks the data and the settings, and notes in the graph's `metadata` how the data is prepared.
    """

    def __init__(
        self,
        state: State,
        lock: Lock,
        layout: DataFormat,
        ranks: Ranks,
        features: Features,
        metadata: MutableMapping[str, str],
        data: Source,
        epochs: int,
        size: int | None,
    ) -> None:
        self._state, self._lock, self._layout, self._ranks = state, lock.inner, layout, ranks
        self._begun = begun = state.position
        self._features = features
        self.size = 0
        """Of a batch, unless the data comes in batches."""
        with ranks.failing_together():
            self._epochs = checked_count("the number of epochs", epochs, 0)
            self.source = source = open_source(data, layout, metadata, size, not begun.steps)
            if isinstance(source, Samples):
                self.size = layout.batch_size(size, begun.batch_size or source.batch_size, ranks.size)
                if source.lengths is not None and self.size != begun.batch_size:
                    self._begun = begun = begun.at_epoch(begun.epochs)  # The order depends on the size.
            check_repeatable(source, data, epochs)
        self._batches: int | None
        if isinstance(source, Samples):
            notes, count = dict(source.notes), len(source.members)
            ranks.check_same("their data or settings", (count, self.size, epochs, *notes.values()))
            metadata.update(notes)
            self._batches = math.ceil(count / self.size)
            left = count - begun.taken_from(count)
            self._done = self._batches - math.ceil(left / self.size)
        else:
            ranks.check_same("their data or settings", epochs)
            lengths = ranks.gather(source.length)
            self._batches = None if None in lengths else max(length or 0 for length in lengths)

    def run(
        self, take_batch: TakeBatch, on_step: OnStep | None, stopping: EarlyStopping | None
    ) -> list[float]:
        """Each epoch's mean loss."""
        reached, losses, state, is_planned = self._begun, [], self._state, False
        for _ in range(self._epochs):
            begun, total, seen = reached, 0.0, 0
            losses.append(math.nan)
            with contextlib.closing(self._epoch(begun)) as epoch:
                for batch in epoch:
                    reached = batch.reached
                    if not batch.samples:
                        with self._lock:
                            state.move(reached)
                        if stopping and stopping.end_epoch(reached.epochs)[1]:
                            return losses
                        continue
                    if self._batches and not is_planned:  # Only now is a broken-off epoch's rest known.
                        is_planned, left = True, self._epochs - len(losses) + 1
                        with self._lock:
                            state.scalars = with_horizon(
                                state.scalars, self._batches * left - batch.number + 1
                            )
                    with meanwhile(batch.prepare_next):
                        loss = take_batch(batch.shard, reached, batch.reader, batch.head)
                    if loss is not None:
                        total, seen = total + loss * batch.samples, seen + batch.samples
                        losses[-1] = total / seen
                    progress = begun.epochs + 1, batch.number, self._batches, losses[-1], loss, batch.samples
                    scores, is_over = None, False
                    if stopping and reached.epochs > begun.epochs:
                        scores, is_over = stopping.end_epoch(reached.epochs)
                    with self._ranks.failing_together():
                        wants_to_stop = bool(on_step and on_step(Progress(*progress, scores, is_over)))
                    if self._ranks.any(wants_to_stop or is_over):
                        return losses
            if not seen and not begun.samples:
                raise DataError("the data has no loss: none of its labels counts")
        return losses

    def _epoch(self, begun: Position) -> _Epoch:
        if not isinstance(samples := self.source, Samples):
            return (yield from self._given(samples, begun))
        state, layout = self._state, self._layout
        members, is_fixed = samples.members, not layout.takes_any_batch
        lengths = None if samples.lengths is None else samples.lengths[members]
        plan, ahead = itertools.tee(epoch_batches(begun, len(members), self.size, is_fixed, lengths))
        selections = (members[self._ranks.shard(indices)] for indices, _ in ahead)
        first = 1 + (self._done if begun is self._begun else 0)

        def read(indices: Array) -> Arrays:
            (shard,) = samples.batches([members[self._ranks.shard(indices)]], begun.image_entropy())
            return shard

        def read_with_features(indices: Array) -> Arrays:
            return self._features.added_to(read(indices), indices, read)

        head, may_have_features = None, self._ranks.size == 1 and not samples.is_augmented and lengths is None
        with contextlib.closing(samples.batches(selections, begun.image_entropy())) as batches:
            shards = ReadAhead(batches, lambda shard: state.placement.send(shard, layout.axes.of(shard)))
            for number, (indices, reached) in enumerate(plan, first):
                with self._ranks.failing_together():
                    shard = next(shards)
                if number == first and may_have_features:
                    with self._lock:
                        head = self._features.prepare(shard, begun.seed, len(members), self.size)
                reader = functools.partial(read if head is None else read_with_features, indices)
                shard = shard if head is None else self._features.added_to(shard, indices, read)
                yield _Batch(number, shard, len(indices), reached, reader, head, shards.prepare)

    def _given(self, stream: Stream, begun: Position) -> _Epoch:
        """Passes over what a broken-off epoch has taken only if the very same batches come again."""
        batches = self._read(stream, begun)
        if begun.digest and not stream.is_one_shot:
            first = next(batches)
            batches = itertools.chain([first], batches)
            if first.reached.first_digest == begun.first_digest:
                last = next((batch for batch in batches if batch.reached.samples >= begun.samples), first)
                if last.reached.digest != begun.digest:
                    batches = self._read(stream, begun)
        ended, is_marked = begun.at_epoch(begun.epochs + 1), False
        for batch in batches:
            ended = dataclasses.replace(ended, batch_size=batch.reached.batch_size)
            is_marked = batch.number == self._batches
            yield batch._replace(reached=ended) if is_marked else batch
        if not is_marked:
            yield _Batch(0, {}, 0, ended)

    def _read(self, stream: Stream, begun: Position) -> Iterator[_Batch]:
        """Each rank's stream is its own share. One that ends early goes on with empty shards."""
        reached, shards = begun.at_epoch(begun.epochs), stream.whole_batches()
        for number in itertools.count(1):
            with self._ranks.failing_together():
                shard = next(shards, None)
            parts = self._ranks.gather(
                None if shard is None else (self._layout.count(shard), checksums(shard))
            )
            if not any(parts):
                break
            if samples := sum(part[0] for part in parts if part):
                digest = 1 + zlib.crc32(repr((reached.digest, parts)).encode())
                reached = dataclasses.replace(
                    reached,
                    samples=reached.samples + samples,
                    batch_size=max(reached.batch_size if reached.samples else 0, samples),
                    first_digest=reached.first_digest or digest,
                    digest=digest,
                )
                shard = shard or self._layout.empty_batch()
                shard = shard if self._layout.takes_any_batch else self._layout.filled(shard)
                yield _Batch(number, shard, samples, reached)
        if not reached.samples:
            hint = "" if begun is self._begun else " this time; it must start again for each epoch"
            raise DataError(f"the data gave no samples{hint}")


def check_repeatable(source: Samples | Stream, data: Source, epochs: int) -> None:
    if isinstance(source, Stream) and source.is_one_shot and epochs > 1:
        raise UsageError(
            f"a {type(data).__name__} gives its batches only once, not for {epochs} epochs; "
            "pass a list, a DataLoader or another object that can be iterated again"
        )
