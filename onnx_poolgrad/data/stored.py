"""What every kind of data in files has in common."""

from __future__ import annotations

import abc
import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from onnx_poolgrad.data.batches import DataFormat
from onnx_poolgrad.data.samples import ArraySamples, MappedSamples, Samples
from onnx_poolgrad.io.arrays import ArrayFile, ArrayFolder
from onnx_poolgrad.io.files import AnyPath, as_path, reading


@dataclass(frozen=True)
class Request:
    """What a graph asks of the data."""

    layout: DataFormat
    metadata: Mapping[str, str]
    """The graph's. It tells how the data was prepared and its classes numbered so far."""
    is_first_training: bool = False
    is_predicting: bool = False
    """Then the layout has only the net's inputs, and the data need have no labels."""


class StoredData(abc.ABC):
    """A file or a folder. Its class takes the path, and options that the commands have as flags."""

    path: Path

    @abc.abstractmethod
    def samples(self, request: Request) -> Samples:
        """Called for each `fit` and `evaluate`, so it should keep what takes long to find."""

    def paths(self) -> Iterable[Path]:
        """The files that it reads."""
        return [self.path]

    def content(self) -> object:
        """A summary whose `repr` changes with the samples, but not with the place where they lie."""
        return digest_of(self.paths())

    def would_read(self, new: Path) -> bool:
        """Whether a file that is written there would be taken for part of the data."""
        return False


class StoredArrays(StoredData):
    """An .npz file, or a folder of .npy files."""

    def __init__(self, path: AnyPath) -> None:
        self.path = as_path(path)
        self.arrays = ArrayFolder(path) if self.path.is_dir() else ArrayFile(path).keeping_arrays()

    def samples(self, request: Request) -> Samples:
        if isinstance(self.arrays, ArrayFolder):
            return MappedSamples(request.layout, self.arrays)
        return ArraySamples(request.layout, self.arrays)

    def paths(self) -> Iterable[Path]:
        return self.arrays.files.values() if isinstance(self.arrays, ArrayFolder) else [self.path]


def digest_of(paths: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for path in paths:
        with reading(path) as file:
            hashlib.file_digest(file, lambda: digest)  # type: ignore[call-overload]
    return digest.hexdigest()
