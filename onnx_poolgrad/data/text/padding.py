"""Rows of tokens as a graph's inputs."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from onnx_poolgrad.data.batches import Arrays, DataFormat
from onnx_poolgrad.format.interface import is_answer
from onnx_poolgrad.graph.known_values import Array

Rows = Sequence[Sequence[int] | Array]

_ROLES = {"mask": "mask", "type": "types", "segment": "types", "position": "positions"}
"""By a word in an input's name."""
_SHORTEST = 32
"""Where shapes should be few, lengths are powers of two from this one on."""


class TokenInputs:
    """The inputs that take one text: those in `names`, or else all but the labels and targets."""

    def __init__(self, layout: DataFormat, names: Sequence[str] | None = None) -> None:
        if names is None:
            masks = [name for name in layout.optional if _role(name) == "mask"]
            names = [*(name for name in layout.types if not is_answer(name)), *masks]
        self._roles = {name: _role(name) for name in names}
        tokens = [name for name, role in self._roles.items() if role == "tokens"]
        if (
            len(tokens) != 1
            or layout.types[tokens[0]].kind not in "iu"
            or len(layout.dims[tokens[0]] or "..") != 2
        ):
            raise layout.misfit("text gives only rows of tokens, with their mask, types and positions")
        size = (layout.dims[tokens[0]] or [None])[-1]
        self.length = size if isinstance(size, int) else None
        """The number of tokens in a row, if the graph fixes it."""
        self._wants_few_shapes = layout.wants_few_shapes
        self.longest = 0
        """Of the data's rows. No more padding is sure to fit the net's positions."""
        self.has_mask = "mask" in self._roles.values()

    def arrays(self, tokens: Rows, pad_id: int, types: Rows | None = None) -> Arrays:
        """Padded on the right."""
        ids = self.padded(tokens, pad_id)
        places = np.arange(ids.shape[1])
        made = {
            "tokens": ids,
            "mask": (places < np.array(list(map(len, tokens)), np.int64)[:, None]).astype(np.int64),
            "types": np.zeros_like(ids) if types is None else self.padded(types, 0),
            "positions": np.broadcast_to(places, ids.shape),
        }
        return {name: made[role] for name, role in self._roles.items()}

    def padded(self, rows: Rows, value: int) -> Array:
        needed = max(map(len, rows), default=0)
        if self._wants_few_shapes:
            needed = rounded_length(needed, self.longest)
        array = np.full((len(rows), self.length or needed), value, np.int64)
        for target, row in zip(array, rows, strict=True):
            target[: len(row)] = row
        return array


def rounded_length(needed: int, longest: int) -> int:
    return max(needed, min(max(_SHORTEST, 2 ** (needed - 1).bit_length()), longest))


def _role(name: str) -> str:
    return next((role for word, role in _ROLES.items() if word in name.lower()), "tokens")
