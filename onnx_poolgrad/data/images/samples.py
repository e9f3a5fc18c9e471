"""A folder's images as a graph's batches, read ahead of the step."""

from __future__ import annotations

import collections
import json
import os
import zlib
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from onnx_poolgrad.data.batches import Arrays, DataFormat
from onnx_poolgrad.data.images.files import reader_threads
from onnx_poolgrad.data.images.preprocessing import PREPROCESSING_KEY, Preprocessing
from onnx_poolgrad.data.samples import Batches, Samples
from onnx_poolgrad.errors import DataError, FileError, some_names, warn
from onnx_poolgrad.export.losses.class_labels import ClassLabels
from onnx_poolgrad.format.loss_notes import read_notes
from onnx_poolgrad.graph.known_values import Array

CLASS_NAMES_KEY = "class_names"

_STAND_IN_OFFSETS = np.arange(1, 41) ** 3
"""They reach past the long run of damaged files that a broken copy leaves."""

_Reading = list[tuple[int, Future[Array]]]


class _Folder(Protocol):
    path: Path
    options: dict[str, Any]
    files: dict[str, list[str]]

    @property
    def fingerprints(self) -> dict[str, int]: ...


class ImageSamples(Samples):
    def __init__(
        self, layout: DataFormat, folder: _Folder, metadata: Mapping[str, str], is_first_training: bool
    ) -> None:
        self._layout, self._folder, self._root = layout, folder, folder.path
        self._input = _image_input(layout)
        dims, dtype = layout.dims[self._input] or [], layout.types[self._input]
        self._preprocessing = Preprocessing.settle(dims, dtype, folder.options, metadata)
        # A model that names its classes answers with those names, so the folders must bear them.
        own = next((note.classes for note in read_notes(metadata, ClassLabels)), [])
        recorded = list(map(str, own)) or _recorded_names(metadata)
        self._classes = _class_names(folder, recorded, layout.classes, is_first_training and not own)
        self._answers = np.array(own or range(len(self._classes)))
        numbers = _numbers(folder.files, self._classes)
        names = sorted(numbers, key=numbers.__getitem__)
        self._files = [file for name in names for file in folder.files[name]]
        self._labels = np.repeat(
            [numbers[name] for name in names], [len(folder.files[name]) for name in names]
        )
        self._reported: set[int] = set()
        self.is_augmented = self._preprocessing.flip or self._preprocessing.crop < 1
        self.members = np.arange(len(self._files))
        self.notes = {
            CLASS_NAMES_KEY: json.dumps(self._classes),
            PREPROCESSING_KEY: self._preprocessing.to_json(),
        }

    def batches(self, selections: Iterable[Array], entropy: Sequence[int] | None = None) -> Batches:
        readers = reader_threads()
        ahead: collections.deque[_Reading] = collections.deque()
        try:
            for indices in selections:
                ahead.append([(i, readers.submit(self._read, i, entropy)) for i in indices.tolist()])
                if len(ahead) > 1:
                    yield self._batch(ahead.popleft(), entropy)
            if ahead:
                yield self._batch(ahead.popleft(), entropy)
        finally:
            readers.shutdown(cancel_futures=True)

    def fingerprints(self) -> Array:
        return np.array([self._folder.fingerprints[file] for file in self._files], np.uint64)

    def mixed(self) -> Array:
        scrambled = np.array([zlib.crc32(os.fsencode(self._files[index])) for index in self.members])
        return self.members[np.lexsort((scrambled, self._labels[self.members]))]

    def _read(self, index: int, entropy: Sequence[int] | None) -> Array:
        # Seeded by the image, so that neither threads, ranks nor a resume change what it looks like.
        random = None if entropy is None else np.random.default_rng([*entropy, index])
        return self._preprocessing.read(self._root / self._files[index], random)

    def _batch(self, reading: _Reading, entropy: Sequence[int] | None) -> Arrays:
        samples = []
        for index, future in reading:
            try:
                samples.append((index, future.result()))
            except FileError as fault:
                self._report(index, fault)
                if entropy is not None:
                    samples.append(self._stand_in(index, entropy))
        if not samples:
            return self._layout.empty_batch()
        indices, images = zip(*samples, strict=True)
        batch = dict.fromkeys(self._layout.types, self._answers[self._labels[list(indices)]]) | {
            self._input: np.stack(images)
        }
        return self._layout.convert(self._layout.check(batch, whole_set=True))

    def _stand_in(self, damaged: int, entropy: Sequence[int]) -> tuple[int, Array]:
        """A later member that can be read: a graph may take only whole batches."""
        following = np.searchsorted(self.members, damaged) + _STAND_IN_OFFSETS
        for index in self.members.take(following, mode="wrap").tolist():
            try:
                return index, self._read(index, entropy)
            except FileError as fault:
                self._report(index, fault)
        raise FileError(f"neither {self._root / self._files[damaged]} nor the images after it can be read")

    def _report(self, index: int, fault: FileError) -> None:
        if index not in self._reported:
            self._reported.add(index)
            warn(f"{fault}; it is left out")


def _image_input(layout: DataFormat) -> str:
    """The graph's one input that does not take a class for each sample."""

    def takes_classes(name: str) -> bool:
        dims = layout.dims[name]
        return layout.types[name].kind in "iu" and bool(dims) and set((dims or [])[1:]) <= {1}

    others = [name for name in layout.types if not takes_classes(name)]
    if len(others) != 1 or len(layout.types) == 1 or len(layout.dims[others[0]] or []) != 4:
        raise layout.misfit("a folder of images gives only images and a class for each, as for cross-entropy")
    return others[0]


def _recorded_names(metadata: Mapping[str, str]) -> list[str]:
    """Another tool may have used the key in another way."""
    try:
        names = json.loads(metadata.get(CLASS_NAMES_KEY, "[]"))
    except ValueError:
        return []
    return names if isinstance(names, list) and all(isinstance(name, str) for name in names) else []


def _numbers(folders: Iterable[str], classes: list[str]) -> dict[str, int]:
    """The class of each folder that has one. Letter case counts only where it tells two classes apart."""
    exact = {name: number for number, name in enumerate(classes)}
    folded = {name.casefold(): number for name, number in exact.items()}
    loose = folded if len(folded) == len(exact) else {}
    numbers = {name: exact.get(name, loose.get(name.casefold())) for name in folders}
    return {name: number for name, number in numbers.items() if number is not None}


def _class_names(
    folder: _Folder, recorded: list[str], outputs: int | None, is_first_training: bool
) -> list[str]:
    """The graph's own, so that a folder which lacks a class does not renumber the others."""
    names = sorted(folder.files)
    if recorded and len(recorded) <= (outputs or len(recorded)):
        unknown = sorted(set(names) - set(_numbers(names, recorded)))
        if not unknown:
            return recorded
        if not is_first_training:
            raise DataError(
                f"{folder.path} has {some_names(unknown)}, but the graph's classes are {some_names(recorded)}"
            )
    if len(names) == 1:
        raise DataError(f"{folder.path} has only one class, {names[0]!r}; each class needs a sub-folder")
    if outputs is not None and outputs != len(names):
        message = (
            f"{folder.path} has {len(names)} classes, {some_names(names)}, and the graph has {outputs}; "
            f"export with --classes {len(names)} for a last layer that fits"
        )
        if outputs < len(names):
            raise DataError(message)
        warn(message)
    return names
