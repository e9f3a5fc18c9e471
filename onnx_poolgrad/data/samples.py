"""Data whose samples can be read in any order."""

from __future__ import annotations

import abc
import itertools
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from onnx_poolgrad.data.batches import Arrays, Data, DataFormat
from onnx_poolgrad.data.fingerprints import row_fingerprints
from onnx_poolgrad.format.interface import is_answer
from onnx_poolgrad.graph.known_values import Array
from onnx_poolgrad.io.arrays import ArrayFolder

Batches = Generator[Arrays, None, None]

_BYTES_CHECKED_AT_ONCE = 2**21


class Examples(NamedTuple):
    """A batch to predict."""

    inputs: Arrays
    names: Mapping[str, Sequence[Any]]
    """What tells the user which sample is which, by the title of its column: "row" or "file"."""
    answers: Array | None = None
    """If the data has them: the places of the classes, or the targets, as the loss would get them."""


class Samples(abc.ABC):
    members: Array
    """The numbers of the samples in use. A held-out part has only some."""
    notes: Mapping[str, str] = MappingProxyType({})
    """What training adds to the graph's metadata: how the data was prepared and split."""
    is_augmented = False
    """Whether a sample looks different in each epoch."""
    lengths: Array | None = None
    """Each sample's, by its number, if batches are padded. Samples of like length then share a batch."""
    batch_size = 0
    """The default, if this kind of data has its own."""

    @abc.abstractmethod
    def batches(self, selections: Iterable[Array], entropy: Sequence[int] | None = None) -> Batches:
        """A batch for each selection of members. Training gives `entropy`, and gets every batch whole."""

    @abc.abstractmethod
    def fingerprints(self) -> Array:
        """A hash of each sample's inputs, by its number."""

    def examples(self, selections: Iterable[Array]) -> Iterator[Examples]:
        """As `batches`, for samples that were opened to predict."""
        selections, ahead = itertools.tee(selections)
        for batch, indices in zip(self.batches(ahead), selections, strict=True):
            yield Examples(batch, {"row": (indices + 1).tolist()})

    def by_length(self) -> Array:
        """The members in an order that needs little padding."""
        members = self.members
        return members if self.lengths is None else members[np.argsort(self.lengths[members], kind="stable")]

    def mixed(self) -> Array:
        """The members in the order by which older checkpoints split them."""
        # RandomState's stream is the same in every NumPy, so an upgrade moves no sample across a split.
        return np.random.RandomState(0).permutation(self.members)


class _Arrays(Samples):
    _data: Data
    _count: int

    def examples(self, selections: Iterable[Array]) -> Iterator[Examples]:
        names = [name for name in self._data if is_answer(str(name))]
        for examples in super().examples(selections):
            if len(names) == 1 and np.shape(answers := self._data[names[0]])[:1] == (self._count,):
                examples = examples._replace(answers=np.asarray(answers)[np.array(examples.names["row"]) - 1])
            yield examples


class ArraySamples(_Arrays):
    def __init__(self, layout: DataFormat, data: Data) -> None:
        self._layout, self._arrays = layout, layout.check(data, whole_set=True)
        self._data, self._count = data, layout.count(self._arrays)
        self.members = np.arange(self._count)

    def batches(self, selections: Iterable[Array], entropy: Sequence[int] | None = None) -> Batches:
        return (self._layout.take(self._arrays, indices) for indices in selections)

    def fingerprints(self) -> Array:
        layout, arrays = self._layout, self._arrays
        pieces = (layout.rows(arrays, rows) for rows in _slices(layout, arrays))
        return np.concatenate([row_fingerprints(layout, piece) for piece in pieces])


class MappedSamples(_Arrays):
    """Maps its files anew for each batch, so that pages once read do not stay with the process."""

    def __init__(self, layout: DataFormat, folder: ArrayFolder) -> None:
        self._layout, self._folder = layout, folder
        outlines = layout.outline(folder, whole_set=True)
        self._slices = list(_slices(layout, outlines))
        for piece in self._pieces():
            layout.check_values(piece)
        self._data, self._count = folder, layout.count(outlines)
        self.members = np.arange(self._count)

    def batches(self, selections: Iterable[Array], entropy: Sequence[int] | None = None) -> Batches:
        layout = self._layout
        for indices in selections:
            yield layout.convert(layout.check_values(layout.rows(layout.arrays(self._folder), indices)))

    def fingerprints(self) -> Array:
        """Reads the files again only if they have changed."""
        layout, known = self._layout, self._folder.derived
        stats = (path.stat() for path in self._folder.files.values())
        version = (*layout.types, *((stat.st_ino, stat.st_size, stat.st_mtime_ns) for stat in stats))
        if version not in known:
            known[version] = np.concatenate([row_fingerprints(layout, piece) for piece in self._pieces()])
        return known[version]

    def _pieces(self) -> Iterator[Arrays]:
        return (self._layout.rows(self._layout.arrays(self._folder), rows) for rows in self._slices)


def _slices(layout: DataFormat, arrays: Arrays) -> Iterator[slice]:
    """All the samples, a few megabytes at a time."""
    count, size = layout.count(arrays), sum(array.nbytes for array in arrays.values())
    stride = max(1, _BYTES_CHECKED_AT_ONCE * count // max(1, size))
    return (slice(start, start + stride) for start in range(0, count, stride))
