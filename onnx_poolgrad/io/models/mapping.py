"""Weights that are mapped from a file, so that the system may share their pages or drop them."""

from __future__ import annotations

import contextlib
import mmap
import os
import tempfile
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np
import onnx_ir as ir

from onnx_poolgrad.graph.known_values import Array
from onnx_poolgrad.io import files
from onnx_poolgrad.io.models.external import DataFile, FileTensor, StreamedTensor, append_tensor
from onnx_poolgrad.io.models.tensors import Tensor, in_memory

SMALLEST_MAPPED = 2**16
_MOST_OPEN_FILES = 32


class MappedFile(DataFile):
    """Holds a file open, so that it outlives a rename over it or its removal.

    `chunks` reads past the mapping, whose pages would count as memory in use.
    """

    def __init__(self, file: BinaryIO, path: Path) -> None:
        self._file = os.fdopen(os.dup(file.fileno()), "rb")
        weakref.finalize(self, self._file.close)
        super().__init__(path)
        self.memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

    def open(self) -> contextlib.AbstractContextManager[BinaryIO]:
        return contextlib.nullcontext(self._file)

    def check(self) -> None:
        self.verify(self._file)


class MappedTensor(StreamedTensor[MappedFile]):
    def view(self) -> Array:
        return np.frombuffer(self.file.memory, self.dtype.numpy(), self.size, self.offset).reshape(
            self.shape.numpy()
        )


def map_weights(values: Sequence[ir.Value]) -> None:
    """Frees these initializers from where they came from: maps the large ones, and reads the rest.

    Those in a data file are mapped from there. The others go to a nameless temporary file first: programs
    write over a model's own file, and its weights are not aligned. On Windows all do, as a mapped data file
    could not be removed once a save has superseded it.
    """
    large = {value: tensor for value in values if (tensor := value.const_value) and _is_mappable(tensor)}
    opened: dict[DataFile, MappedFile] = {}
    for value, tensor in list(large.items()):
        if (
            files.OPEN_FILES_ARE_LOCKED
            or not isinstance(tensor, FileTensor)
            or tensor.file.is_model
            or tensor.offset % tensor.dtype.itemsize
        ):
            continue
        if tensor.file not in opened and len(opened) < _MOST_OPEN_FILES:
            with tensor.file.open() as file:
                tensor.file.verify(file)
                opened[tensor.file] = MappedFile(file, tensor.file.path)
        if tensor.file in opened:
            value.const_value = MappedTensor(large.pop(value), opened[tensor.file], tensor.offset)
    if large:
        with contextlib.suppress(OSError):  # Without room on the disk, they are read too.
            _map_copies(large)
    for value in values:
        if isinstance(tensor := value.const_value, ir.LazyTensor) and not isinstance(tensor, MappedTensor):
            value.const_value = in_memory(tensor)


def _is_mappable(tensor: Tensor) -> bool:
    is_plain = tensor.dtype != ir.DataType.STRING and tensor.dtype.numpy().kind in "biuf"
    is_fed = (is_plain and tensor.dtype.numpy().isbuiltin == 1) or tensor.dtype == ir.DataType.BFLOAT16
    return is_fed and tensor.nbytes >= SMALLEST_MAPPED


def _map_copies(tensors: dict[ir.Value, Tensor]) -> None:
    with tempfile.TemporaryFile(prefix="onnx-poolgrad-") as file:
        offsets = {value: append_tensor(tensor, file) for value, tensor in tensors.items()}
        file.flush()
        mapped = MappedFile(file, Path("of the frozen weights"))
    for value, tensor in tensors.items():
        value.const_value = MappedTensor(tensor, mapped, offsets[value])
