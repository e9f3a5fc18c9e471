"""A folder's images as a graph's batches, read ahead of the step."""

from __future__ import annotations

import collections
import json
import os
import zlib
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from onnx_poolgrad.data.batches import Arrays, DataFormat
from onnx_poolgrad.data.classes import check_count, kept_classes, recorded_names
from onnx_poolgrad.data.images.files import reader_threads
from onnx_poolgrad.data.images.preprocessing import PREPROCESSING_KEY, Preprocessing, Window
from onnx_poolgrad.data.names import Names
from onnx_poolgrad.data.samples import Batches, Examples, Samples
from onnx_poolgrad.data.stored import Request
from onnx_poolgrad.errors import DataError, FileError, warn
from onnx_poolgrad.export.losses.class_labels import ClassLabels
from onnx_poolgrad.format.keys import CLASS_NAMES_KEY
from onnx_poolgrad.format.loss_notes import read_notes
from onnx_poolgrad.graph.known_values import Array

_STAND_IN_OFFSETS = np.arange(1, 41) ** 3
"""They reach past the long run of damaged files that a broken copy leaves."""

_Sample = tuple[int, Array, Array | None]
"""Its number, its pixels and its answer."""


class Folder(Protocol):
    path: Path
    options: dict[str, Any]
    files: dict[str, list[str]]

    @property
    def fingerprints(self) -> dict[str, int]: ...


class ImageSamples(Samples):
    """Images without answers. `options` are those of their preprocessing."""

    def __init__(
        self, request: Request, folder: Folder, files: list[str], name: str, options: Mapping[str, Any]
    ) -> None:
        self._layout, self._folder, self._files, self._input = request.layout, folder, files, name
        dims, dtype = self._layout.dims[name] or [], self._layout.types[name]
        self._preprocessing = Preprocessing.settle(dims, dtype, options, request.metadata)
        self._reported: set[int] = set()
        self.is_augmented = self._preprocessing.flip or self._preprocessing.crop < 1
        self.members = np.arange(len(files))
        self.notes = {PREPROCESSING_KEY: self._preprocessing.to_json()}

    def batches(self, selections: Iterable[Array], entropy: Sequence[int] | None = None) -> Batches:
        for samples in self._read_ahead(selections, entropy):
            yield self._batch(samples)

    def examples(self, selections: Iterable[Array]) -> Iterator[Examples]:
        for samples in filter(None, self._read_ahead(selections, None)):
            indices, _, answers = zip(*samples, strict=True)
            names = {"file": [self._files[index] for index in indices]}
            yield Examples(self._batch(samples), names, None if answers[0] is None else np.stack(answers))

    def fingerprints(self) -> Array:
        return np.array([self._folder.fingerprints[file] for file in self._files], np.uint64)

    def _answer(self, index: int, window: Window) -> Array | None:
        """The place of the image's class, or of each pixel's."""
        return None

    def _labels(self, name: str, answers: Array) -> Array:
        """A batch's answers as this input takes them."""
        return answers

    def _read_ahead(
        self, selections: Iterable[Array], entropy: Sequence[int] | None
    ) -> Generator[list[_Sample], None, None]:
        readers = reader_threads()
        ahead: collections.deque[list[tuple[int, Future[_Sample]]]] = collections.deque()
        try:
            for indices in selections:
                ahead.append([(i, readers.submit(self._read, i, entropy)) for i in indices.tolist()])
                if len(ahead) > 1:
                    yield list(self._readable(ahead.popleft(), entropy))
            if ahead:
                yield list(self._readable(ahead.popleft(), entropy))
        finally:
            readers.shutdown(cancel_futures=True)

    def _read(self, index: int, entropy: Sequence[int] | None) -> _Sample:
        # Seeded by the image, so that neither threads, ranks nor a resume change what it looks like.
        window = self._preprocessing.window(
            None if entropy is None else np.random.default_rng([*entropy, index])
        )
        pixels = self._preprocessing.read(self._folder.path / self._files[index], window)
        return index, pixels, self._answer(index, window)

    def _readable(
        self, reading: list[tuple[int, Future[_Sample]]], entropy: Sequence[int] | None
    ) -> Iterator[_Sample]:
        for index, future in reading:
            try:
                yield future.result()
            except FileError as fault:
                self._report(index, fault)
                if entropy is not None:
                    yield self._stand_in(index, entropy)

    def _batch(self, samples: list[_Sample]) -> Arrays:
        if not samples:
            return self._layout.empty_batch()
        _, images, answers = zip(*samples, strict=True)
        batch = {
            name: np.stack(images) if name == self._input else self._labels(name, np.stack(answers))
            for name in self._layout.types
        }
        return self._layout.convert(self._layout.check(batch, whole_set=True))

    def _stand_in(self, damaged: int, entropy: Sequence[int]) -> _Sample:
        """A later member that can be read: a graph may take only whole batches."""
        following = np.searchsorted(self.members, damaged) + _STAND_IN_OFFSETS
        for index in self.members.take(following, mode="wrap").tolist():
            try:
                return self._read(index, entropy)
            except FileError as fault:
                self._report(index, fault)
        raise FileError(
            f"neither {self._folder.path / self._files[damaged]} nor the images after it can be read"
        )

    def _report(self, index: int, fault: FileError) -> None:
        if index not in self._reported:
            self._reported.add(index)
            warn(f"{fault}; it is left out")


class ClassSamples(ImageSamples):
    """Images whose sub-folders name their classes."""

    def __init__(self, request: Request, folder: Folder) -> None:
        name, own = image_input(request), _own_classes(request)
        classes = known_classes(request) if request.is_predicting else _class_names(request, folder)
        places = Names(classes)
        numbers = {name: places.find(name) or 0 for name in folder.files}
        names = sorted(numbers, key=numbers.__getitem__)
        super().__init__(
            request, folder, [x for name in names for x in folder.files[name]], name, folder.options
        )
        self._own = np.array(own or range(len(classes)))
        self._places = np.repeat(
            [numbers[name] for name in names], [len(folder.files[name]) for name in names]
        )
        self.notes = {CLASS_NAMES_KEY: json.dumps(classes), **self.notes}

    def mixed(self) -> Array:
        scrambled = np.array([zlib.crc32(os.fsencode(self._files[index])) for index in self.members])
        return self.members[np.lexsort((scrambled, self._places[self.members]))]

    def _answer(self, index: int, window: Window) -> Array:
        return np.asarray(self._places[index])

    def _labels(self, name: str, answers: Array) -> Array:
        return self._own.take(answers)


def image_input(request: Request) -> str:
    """The graph's one input that does not take a class for each sample."""
    layout = request.layout
    others = [name for name in layout.types if not _takes_classes(layout, name)]
    if (
        len(others) != 1
        or (len(layout.types) == 1) != request.is_predicting
        or len(layout.dims[others[0]] or []) != 4
    ):
        raise layout.misfit("a folder of images gives only images and a class for each, as for cross-entropy")
    return others[0]


def known_classes(request: Request) -> list[str]:
    return list(map(str, _own_classes(request))) or recorded_names(request.metadata)


def _takes_classes(layout: DataFormat, name: str) -> bool:
    dims = layout.dims[name]
    return layout.types[name].kind in "iu" and bool(dims) and set((dims or [])[1:]) <= {1}


def _own_classes(request: Request) -> Sequence[int | str]:
    """A model that names its classes answers with those names, so the folders must bear them."""
    return next((note.classes for note in read_notes(request.metadata, ClassLabels)), [])


def _class_names(request: Request, folder: Folder) -> list[str]:
    names, outputs = sorted(folder.files), request.layout.classes
    may_change = request.is_first_training and not _own_classes(request)
    if kept := kept_classes(names, known_classes(request), outputs, may_change, lambda _: folder.path):
        return kept
    if len(names) == 1:
        raise DataError(f"{folder.path} has only one class, {names[0]!r}; each class needs a sub-folder")
    check_count(folder.path, names, outputs)
    return names
