"""How far training has come, and what comes next."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, MutableMapping
from dataclasses import dataclass

import numpy as np

from onnx_poolgrad.format.metadata import json_entry
from onnx_poolgrad.graph.known_values import Array

POSITION_KEY = "onnx_poolgrad.position"

# Keep the random streams of one seed apart.
_SHUFFLING, _MASKS, _IMAGES = 1, 2, 3
_OPTIONAL = ("total", "first_digest", "digest")


@dataclass(frozen=True)
class Position:
    """With the state, this is all that resuming needs."""

    seed: int = 0
    steps: int = 0
    epochs: int = 0
    samples: int = 0
    """Taken so far from the unfinished epoch."""
    batch_size: int = 0
    """As last used; 0 before the first epoch."""
    total: int = 0
    """How many samples the unfinished epoch has, if the trainer shuffles them."""
    first_digest: int = 0
    digest: int = 0
    """If an iterable gives them, checksums of the epoch's first batch and of all those taken."""

    @classmethod
    def read(cls, metadata: Mapping[str, str]) -> Position:
        with json_entry(metadata, POSITION_KEY) as fields:
            if not all(isinstance(number, int) and number >= 0 for number in fields.values()):
                raise ValueError(fields)
            return cls(**fields)

    def write(self, metadata: MutableMapping[str, str]) -> None:
        stated = {name: count for name, count in vars(self).items() if count or name not in _OPTIONAL}
        metadata[POSITION_KEY] = json.dumps(stated)

    def at_epoch(self, epochs: int) -> Position:
        """The start of the epoch that follows so many."""
        return Position(self.seed, self.steps, epochs, 0, self.batch_size)

    def taken_from(self, count: int) -> int:
        """How many of `count` shuffled samples are done: none, if the epoch began on other data."""
        return self.samples if self.samples < count and self.total in (0, count) and not self.digest else 0

    def image_entropy(self) -> list[int]:
        return [self.seed, _IMAGES, self.epochs]

    def mask_entropy(self, rank: int, part: int) -> list[int]:
        return [self.seed, _MASKS, self.steps, rank, *[part] * (part > 0)]


def epoch_batches(
    begun: Position, count: int, size: int, is_fixed: bool, lengths: Array | None = None
) -> Iterator[tuple[Array, Position]]:
    """The samples of each batch that is left of the epoch, and the position after it."""
    random = np.random.default_rng([begun.seed, _SHUFFLING, begun.epochs])
    order = random.permutation(count)
    if lengths is not None:
        # Whole batches hold samples of like length. The noise gives them other company in every epoch.
        whole = order[: count - count % size]
        ranked = whole[np.argsort(lengths[whole] * random.uniform(0.9, 1.1, len(whole)), kind="stable")]
        whole[:] = random.permutation(ranked.reshape(-1, size)).ravel()
    for start in range(begun.taken_from(count), count, size):
        end = start + size
        # A graph that takes only whole batches sees some of the epoch's first samples twice.
        indices = order[np.arange(start, end) % count] if is_fixed else order[start:end]
        epochs, samples, total = (begun.epochs, end, count) if end < count else (begun.epochs + 1, 0, 0)
        yield indices, Position(begun.seed, begun.steps, epochs, samples, size, total)
