"""Decides which samples are held out, and notes in the checkpoint what keeps them apart from training."""

from __future__ import annotations

import base64
import copy
import json
from collections.abc import Mapping, MutableMapping
from dataclasses import dataclass

import numpy as np

from onnx_poolgrad.data.batches import Data
from onnx_poolgrad.data.fingerprints import hash_bytes, scramble
from onnx_poolgrad.data.samples import Samples
from onnx_poolgrad.data.stored import StoredData
from onnx_poolgrad.errors import DataError
from onnx_poolgrad.format.metadata import json_entry
from onnx_poolgrad.format.position import Position
from onnx_poolgrad.graph.known_values import Array

SPLIT_KEY = "onnx_poolgrad.split"

# The entries under that key. Each is a list of 64-bit numbers.
_TRAINED = "trained"
"""The fingerprints of some trained samples: the first that a larger fraction would hold out."""
_BY_ORDER = "by order"
"""Marks a run that began when samples were split by their order. Under a split's name, such a run has a
hash of all its data and then the held-out fingerprints."""

_SEED = 4
"""Any number would do, but another would move samples across every split."""
_MOST_TRAINED = 32
_NONE = np.zeros(0, np.uint64)


@dataclass(frozen=True, eq=False)
class Part:
    """One side of `hold_out`. Which samples it has is settled once a graph says what a sample is."""

    whole: Data | StoredData | Part
    fraction: float
    is_held_out: bool

    @property
    def root(self) -> Data | StoredData:
        return self.whole.root if isinstance(self.whole, Part) else self.whole

    def select(self, samples: Samples, metadata: Mapping[str, str]) -> Samples:
        """From the samples of the `root`."""
        record, prints = _read(metadata), samples.fingerprints()
        part, others = self._sides(samples, prints, record)
        own, trained = prints[part.members], record.get(_TRAINED, _NONE)
        if not self.is_held_out:
            trained = np.union1d(trained, np.setdiff1d(own, prints[others]))
            first = np.argsort(_draws(trained, self._depth), kind="stable")[:_MOST_TRAINED]
            record[_TRAINED] = trained[first]
        elif np.isin(trained, own).any():
            raise DataError(
                f"holding out {self.fraction:g} takes samples that the graph has been trained on; "
                "keep the fraction that it was trained with, or hold out other data"
            )
        part.notes = {**samples.notes, SPLIT_KEY: _text(record)}
        return part

    def _sides(self, samples: Samples, prints: Array, record: dict[str, Array]) -> tuple[Samples, Array]:
        """This side, and the members of the other."""
        if isinstance(self.whole, Part):
            samples, _ = self.whole._sides(samples, prints, record)
        prints = prints[samples.members]
        draws = _draws(prints, self._depth)
        is_held = draws < self.fraction
        if _BY_ORDER in record and (begun := self._as_begun(samples, prints, record)).any():
            is_held = begun
        self._refuse_empty_side(is_held, prints, draws)
        part = copy.copy(samples)
        part.members = samples.members[is_held == self.is_held_out]
        return part, samples.members[is_held != self.is_held_out]

    @property
    def _depth(self) -> int:
        return self.whole._depth + 1 if isinstance(self.whole, Part) else 0

    @property
    def _name(self) -> str:
        if not isinstance(self.whole, Part):
            return repr(self.fraction)
        return f"{self.fraction!r} of {'' if self.whole.is_held_out else 'all but '}{self.whole._name}"

    def _as_begun(self, samples: Samples, prints: Array, record: dict[str, Array]) -> Array:
        """The split by order while the data stays the same. After that, only what it held out."""
        order = np.searchsorted(samples.members, samples.mixed())
        data = np.array([hash_bytes(prints[order].astype("<u8").tobytes())], np.uint64)
        if (noted := record.get(self._name)) is not None and not np.array_equal(noted[:1], data):
            return np.isin(prints, noted[1:])
        is_held = np.zeros(len(order), bool)
        is_held[order] = np.diff(np.floor(np.arange(len(order) + 1) * self.fraction + 0.5)) > 0
        record[self._name] = np.concatenate([data, np.setdiff1d(prints, prints[~is_held])])
        return is_held

    def _refuse_empty_side(self, is_held: Array, prints: Array, draws: Array) -> None:
        if is_held.any() and not is_held.all():
            return
        distinct = len(np.unique(prints))
        copies = f", of which only {distinct} differ," if distinct < len(prints) else ""
        hint = f", such as {np.median(np.unique(draws)):.2g}" if distinct > 2 else ""
        raise DataError(
            f"holding out {self.fraction:g} of {len(prints)} samples{copies} leaves none to "
            f"{'train on' if is_held.any() else 'score'}, since each sample's content decides its side; "
            f"give more data, held-out data of its own, or another fraction{hint}"
        )


def carry_split(source: Mapping[str, str], target: MutableMapping[str, str]) -> None:
    """Goes with the counters, so that steps taken from now on do not pass for a run that split by order."""
    target[SPLIT_KEY] = _text(_read(source))


def _draws(prints: Array, depth: int) -> Array:
    """Evenly spread from 0 to 1. A part that is split again needs draws of its own."""
    draws: Array = (scramble(prints, _SEED + depth) >> np.uint64(11)) / 2.0**53
    return draws


def _read(metadata: Mapping[str, str]) -> dict[str, Array]:
    if SPLIT_KEY not in metadata:
        return {_BY_ORDER: _NONE} if Position.read(metadata).steps else {}
    with json_entry(metadata, SPLIT_KEY) as entries:
        return {name: np.frombuffer(base64.b64decode(text), "<u8") for name, text in entries.items()}


def _text(record: Mapping[str, Array]) -> str:
    texts = {name: base64.b64encode(x.astype("<u8").tobytes()).decode() for name, x in record.items()}
    return json.dumps(texts, sort_keys=True)
