"""How far training has come, and what comes next."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterator, Mapping, MutableMapping
from dataclasses import dataclass

import numpy as np

from onnx_poolgrad.errors import ModelError
from onnx_poolgrad.graph.known_values import Array

POSITION_KEY = "onnx_poolgrad.position"

# Keep the random streams of one seed apart.
_SHUFFLING, _MASKS, _IMAGES = 1, 2, 3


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

    @classmethod
    def read(cls, metadata: Mapping[str, str]) -> Position:
        try:
            fields = json.loads(metadata.get(POSITION_KEY, "{}"))
            if all(isinstance(number, int) and number >= 0 for number in fields.values()):
                return cls(**fields)
        except (ValueError, TypeError, AttributeError):
            pass
        raise ModelError(f"the metadata entry {POSITION_KEY} is damaged")

    def write(self, metadata: MutableMapping[str, str]) -> None:
        metadata[POSITION_KEY] = json.dumps(dataclasses.asdict(self))

    def image_entropy(self) -> list[int]:
        return [self.seed, _IMAGES, self.epochs]

    def mask_entropy(self, rank: int) -> list[int]:
        return [self.seed, _MASKS, self.steps, rank]


def epoch_batches(begun: Position, count: int, size: int, is_fixed: bool) -> Iterator[tuple[Array, Position]]:
    """The samples of each batch that is left of the epoch, and the position after it."""
    order = np.random.default_rng([begun.seed, _SHUFFLING, begun.epochs]).permutation(count)
    for start in range(begun.samples if begun.samples < count else 0, count, size):
        end = start + size
        # A graph that takes only whole batches sees some of the epoch's first samples twice.
        indices = order[np.arange(start, end if is_fixed else min(end, count)) % count]
        epochs, samples = (begun.epochs, end) if end < count else (begun.epochs + 1, 0)
        yield indices, dataclasses.replace(begun, epochs=epochs, samples=samples, batch_size=size)
