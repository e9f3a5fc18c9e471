"""Weights that stay in their data files until something needs them."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path, PureWindowsPath
from typing import Any, BinaryIO, Generic, TypeVar

import numpy as np
import onnx
import onnx_ir as ir

from onnx_poolgrad.errors import FileError, UsageError
from onnx_poolgrad.io.files import reading
from onnx_poolgrad.io.models.tensors import Tensor, description_of, in_memory, map_tensors

_CHUNK_BYTES = 2**23
_SMALL = 2**16
_MAPPABLE, _MAPPING_ALIGNMENT, _ALIGNMENT = 2**20, 2**16, 64

Source = TypeVar("Source", bound="DataFile")


class DataFile:
    """A file as it was when first seen. Reading it after a change is an error, not a wrong weight."""

    def __init__(self, path: Path, is_model: bool = False) -> None:
        self.path, self.is_model = path, is_model
        with self.open() as file:
            self.size, self._identity = file.seek(0, os.SEEK_END), _identity_of(file)

    def open(self) -> AbstractContextManager[BinaryIO]:
        return reading(self.path)

    def verify(self, file: BinaryIO) -> None:
        if _identity_of(file) != self._identity:
            raise FileError(f"the data file {self.path} has changed since its model was read")

    def chunks(self, start: int, length: int, chunk: int) -> Iterator[bytes]:
        with self.open() as file:
            for done in range(0, length, chunk):
                file.seek(start + done)
                data = file.read(min(chunk, length - done))
                self.verify(file)
                yield data


class StreamedTensor(ir.LazyTensor, Generic[Source]):
    """Read at each use, and never kept.

    Unlike ir.ExternalTensor it serializes as its contents, so no model can end up with a reference that
    holds only in the directory that it came from.
    """

    def __init__(self, like: Tensor, file: Source, offset: int) -> None:
        super().__init__(self._load, **description_of(like))
        self.file, self.offset = file, offset

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r}, offset={self.offset})"

    def tobytes(self) -> bytes:
        return b"".join(self.file.chunks(self.offset, self.nbytes, chunk=self.nbytes or 1))

    def tofile(self, file: Any) -> None:
        for chunk in self.file.chunks(self.offset, self.nbytes, _CHUNK_BYTES):
            file.write(chunk)

    def _load(self) -> Tensor:
        dims, data = self.shape.numpy(), self.tobytes()
        if self.dtype.bitwidth < 8:
            return ir.serde.deserialize_tensor(
                onnx.TensorProto(data_type=self.dtype, dims=dims, raw_data=data)
            )
        return ir.Tensor(np.frombuffer(data, self.dtype.numpy()).reshape(dims))


class FileTensor(StreamedTensor[DataFile]):
    """One that needs its file to stay where it is."""


def write_tensor(tensor: Tensor, file: BinaryIO) -> None:
    """Writes the raw data, if possible without a copy of it."""
    if isinstance(tensor, StreamedTensor):
        tensor.tofile(file)
    elif tensor.dtype.bitwidth < 8 or sys.byteorder != "little":
        file.write(tensor.tobytes())
    else:
        file.write(np.ascontiguousarray(tensor.numpy()).reshape(-1).view(np.uint8).data)


def append_tensor(tensor: Tensor, file: BinaryIO) -> int:
    """Returns its offset, which is aligned so that a runtime can map it."""
    file.write(bytes(-file.tell() % (_MAPPING_ALIGNMENT if tensor.nbytes >= _MAPPABLE else _ALIGNMENT)))
    offset = file.tell()
    write_tensor(tensor, file)
    return offset


def attach_data_files(model: ir.Model, path: Path | None) -> None:
    """Checks each external tensor of the model at `path` against its file, and reads none."""
    files: dict[str, DataFile] = {}

    def attach(tensor: Tensor) -> Tensor:
        if not isinstance(tensor, ir.ExternalTensor):
            return tensor
        location = os.fsdecode(tensor.location)
        if path is None:
            raise UsageError(
                f"the tensor {tensor.name!r} is in the external data file {location!r}, and a ModelProto does"
                " not say in which directory; pass the model's path instead"
            )
        if location not in files:
            files[location] = DataFile(_locate(location, path))
        file, offset = files[location], tensor.offset or 0
        if tensor.dtype == ir.DataType.STRING or (tensor.length or tensor.nbytes) != tensor.nbytes:
            raise FileError(f"{path}: the external data of {tensor.name!r} does not match its type and shape")
        if offset + tensor.nbytes > file.size:
            raise FileError(
                f"the external data file {file.path} is truncated: {tensor.name!r} ends at byte"
                f" {offset + tensor.nbytes}, and it has {file.size}"
            )
        return FileTensor(tensor, file, offset)

    map_tensors(model, attach)


def load_weights(model: ir.Model, only: Path | None = None) -> None:
    """Brings external weights, or those of one data file, into memory, so that the files may go."""

    def load(tensor: Tensor) -> Tensor:
        is_chosen = isinstance(tensor, FileTensor) and only in (None, tensor.file.path)
        # A tensor that is still part of the parsed file keeps all of that in memory.
        is_small_part = isinstance(tensor, ir.serde.TensorProtoTensor) and tensor.size < _SMALL
        return in_memory(tensor) if is_chosen or is_small_part else tensor

    map_tensors(model, load)


def _locate(location: str, model: Path) -> Path:
    if not location or "\0" in location:
        raise FileError(f"{model}: {location!r} is not the name of an external data file")
    found = Path(os.path.realpath(model.parent / location))
    # Download caches link both the model and its data to files in another directory.
    homes = (Path(os.path.realpath(model.parent)), Path(os.path.realpath(model)).parent)
    spelt = PureWindowsPath(os.path.normpath(location))
    if spelt.anchor or spelt.parts[:1] == ("..",) or not any(map(found.is_relative_to, homes)):
        raise FileError(f"{model}: the external data path {location!r} leads outside the model's folder")
    if not os.path.lexists(found):
        raise FileError(f"{model}: its external data file {model.parent / location} is missing")
    return found


def _identity_of(file: BinaryIO) -> tuple[int, ...]:
    status = os.fstat(file.fileno())
    return status.st_ino, status.st_size, status.st_mtime_ns
