"""Data whose samples can be read in any order."""

from __future__ import annotations

import abc
from collections.abc import Generator, Iterable, Sequence

import numpy as np

from onnx_poolgrad.array_files import ArrayFolder
from onnx_poolgrad.graph.known_values import Array
from onnx_poolgrad.training.data import Arrays, Data, DataFormat

Batches = Generator[Arrays, None, None]

_BYTES_CHECKED_AT_ONCE = 2**23


class Samples(abc.ABC):
    members: Array
    """The numbers of the samples in use. A held-out part has only some."""

    @abc.abstractmethod
    def batches(self, selections: Iterable[Array], entropy: Sequence[int] | None = None) -> Batches:
        """A batch for each selection of members. Training gives `entropy`, and gets every batch whole."""

    def mixed(self) -> Array:
        """The members in a lasting order, in which every nth makes a fair sample."""
        # RandomState's stream is the same in every NumPy, so an upgrade moves no sample across a split.
        return np.random.RandomState(0).permutation(self.members)

    def description(self) -> dict[str, str]:
        """Metadata that users of the trained model need."""
        return {}


class ArraySamples(Samples):
    def __init__(self, layout: DataFormat, data: Data) -> None:
        self._layout, self._arrays = layout, layout.check(data, whole_set=True)
        self.members = np.arange(layout.count(self._arrays))

    def batches(self, selections: Iterable[Array], entropy: Sequence[int] | None = None) -> Batches:
        return (self._layout.take(self._arrays, indices) for indices in selections)


class MappedSamples(Samples):
    """Maps its files anew for each batch, so that pages once read do not stay with the process."""

    def __init__(self, layout: DataFormat, folder: ArrayFolder) -> None:
        self._layout, self._folder = layout, folder
        outlines = layout.outline(folder, whole_set=True)
        count, size = layout.count(outlines), sum(array.nbytes for array in outlines.values())
        stride = max(1, _BYTES_CHECKED_AT_ONCE * count // max(1, size))
        for start in range(0, count, stride):
            layout.check_values(layout.rows(layout.arrays(folder), slice(start, start + stride)))
        self.members = np.arange(count)

    def batches(self, selections: Iterable[Array], entropy: Sequence[int] | None = None) -> Batches:
        layout = self._layout
        for indices in selections:
            yield layout.convert(layout.check_values(layout.rows(layout.arrays(self._folder), indices)))
