"""From a model to a ModelProto, a file, or something that onnxruntime opens.

A model and its data file cannot be renamed in one step. So new data never takes an existing file's name,
and the model's own rename is the one moment at which the old pair gives way to the new.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import EncodeError

from onnx_poolgrad.errors import FileError, ModelError, PoolGradError, root_cause
from onnx_poolgrad.io import files, safe_writing
from onnx_poolgrad.io.models import wire
from onnx_poolgrad.io.models.external import DataFile, FileTensor, append_tensor, load_weights, write_tensor
from onnx_poolgrad.io.models.limits import LARGEST_PROTOBUF
from onnx_poolgrad.io.models.map_types import restore_map_types
from onnx_poolgrad.io.models.reading import FIRST_BYTE
from onnx_poolgrad.io.models.session_files import session_files
from onnx_poolgrad.io.models.tensors import Tensor, description_of, map_tensors, tensors

MOST_INLINE_BYTES = LARGEST_PROTOBUF - 2**27
"""Of weights in one file, which leaves room for the graph."""
MOST_ABSORBED_BYTES = 2**26
"""External weights up to this size move into the model's own file."""

_SMALLEST_EXTERNAL = 4096  # Runtimes want shapes and other small constants inline.
_TOO_LARGE = "even without its weights, the model is past protobuf's limit of 2 GB"
_SEARCHED_AT_ONCE = 2**22


def to_proto(model: ir.Model) -> onnx.ModelProto:
    """A ModelProto that holds all its weights, as `onnx.load` gives. The model is left alone.

    Past 2 GB, only `onnx.save(..., save_as_external_data=True)` can serialize it.
    """
    try:
        proto = ir.serde.serialize_model(model)
        restore_map_types(proto.graph)
        return proto
    except ir.serde.SerdeError as fault:
        cause = root_cause(fault, stop_at=(PoolGradError,))
        if isinstance(cause, PoolGradError | MemoryError):
            raise cause from None
        raise ModelError(f"the model cannot be written: {cause}") from fault


def save_model(model: ir.Model, path: files.AnyPath) -> None:
    """Replaces the file at `path`, with its data file if the model is large, or else changes nothing."""
    target = safe_writing.check_writable(path)
    sources = [x.file for x in tensors(model) if isinstance(x, FileTensor) and x.file.path == target]
    if not all(source.is_model for source in sources):
        raise FileError(f"cannot write {path}: it holds the input model's weights")
    load_weights(model, only=target)
    with safe_writing.write_errors(Path(path)):
        superseded = _own_data_files(target)
        if not _needs_data_file(model):
            _save_whole(model, path)
        elif safe_writing.is_stream(target) or not target.parent.samefile(Path(path).parent):
            raise FileError(
                f"cannot write {path}: this model needs a data file beside it,"
                " so name a regular file and not a pipe, a device or a link into another directory"
            )
        else:
            _save_with_data(model, target)
    for old in superseded:
        _remove_unless_used(old, model)


@contextlib.contextmanager
def session_source(model: ir.Model) -> Iterator[bytes | str]:
    """What InferenceSession opens for a model of any size. A session opened inside outlives the block."""
    if not _needs_data_file(model):
        yield _serialize(model)
        return
    with session_files() as (path, data):
        with safe_writing.write_errors(path):
            with data.open("wb") as file:
                offsets = _write_weights(model, file)
            path.write_bytes(_serialize_referring(model, data.name, offsets))
        yield str(path)


def _weights(model: ir.Model) -> list[Tensor]:
    return list(filter(_is_weight, tensors(model)))


def _is_weight(tensor: Tensor) -> bool:
    return tensor.dtype != ir.DataType.STRING and tensor.nbytes >= _SMALLEST_EXTERNAL


def _needs_data_file(model: ir.Model) -> bool:
    weights = _weights(model)
    external = sum(x.nbytes for x in weights if isinstance(x, FileTensor) and not x.file.is_model)
    return external > MOST_ABSORBED_BYTES or sum(tensor.nbytes for tensor in weights) > MOST_INLINE_BYTES


def _serialize(model: ir.Model) -> bytes:
    proto = to_proto(model)
    with contextlib.suppress(EncodeError, ValueError):  # Some builds of protobuf check the limit themselves.
        serialized: bytes = proto.SerializeToString()
        if len(serialized) <= LARGEST_PROTOBUF:
            return serialized
    raise ModelError(_TOO_LARGE)


def _save_whole(model: ir.Model, path: files.AnyPath) -> None:
    """The bytes that `_serialize` gives, with one weight in memory at a time."""
    stored = [value for value in model.graph.initializers.values() if value.const_value is not None]
    weights = {index: x for index, value in enumerate(stored) if (x := value.const_value) and _is_weight(x)}
    try:
        for index, tensor in weights.items():
            stored[index].const_value = ir.LazyTensor(
                lambda: ir.Tensor(np.empty(0)), **description_of(tensor)
            )
        pieces = wire.with_weights(to_proto(model), weights)
    except (EncodeError, ValueError) as fault:
        raise ModelError(_TOO_LARGE) from fault
    finally:
        for index, tensor in weights.items():
            stored[index].const_value = tensor
    if wire.size_of(pieces) > LARGEST_PROTOBUF:
        raise ModelError(_TOO_LARGE)
    with safe_writing.atomic_write(path) as file:
        for piece in pieces:
            if isinstance(piece, bytes):
                file.write(piece)
            else:
                write_tensor(piece, file)


def _write_weights(model: ir.Model, file: BinaryIO) -> dict[int, int]:
    """Returns each tensor's offset, by its id."""
    distinct = {id(tensor): tensor for tensor in _weights(model)}
    return {key: append_tensor(tensor, file) for key, tensor in distinct.items()}


def _serialize_referring(model: ir.Model, location: str, offsets: Mapping[int, int]) -> bytes:
    originals: dict[int, Tensor] = {}

    def refer(tensor: Tensor) -> Tensor:
        if id(tensor) not in offsets:
            return tensor
        reference = ir.ExternalTensor(location, offsets[id(tensor)], tensor.nbytes, **description_of(tensor))
        originals[id(reference)] = tensor
        return reference

    try:
        map_tensors(model, refer)
        return _serialize(model)
    finally:
        map_tensors(model, lambda tensor: originals.get(id(tensor), tensor))


def _save_with_data(model: ir.Model, target: Path) -> None:
    with (
        safe_writing.temporary_beside(target) as new_data,
        safe_writing.temporary_beside(target) as new_model,
    ):
        with safe_writing.create_durably(new_data, like=target) as file:
            offsets = _write_weights(model, file)
        data, is_written = _reserve_data_name(target), False
        try:
            with safe_writing.create_durably(new_model, like=target) as file:
                file.write(_serialize_referring(model, data.name, offsets))
            is_written = True
            safe_writing.rename_durably(new_data, data)
            safe_writing.rename_durably(new_model, target)
        finally:
            # An interrupt may come just after the last rename, so ask the directory whether it happened.
            if not is_written or new_model.exists():
                data.unlink(missing_ok=True)
    # The file that these came from may be about to go.
    moved = DataFile(data)
    map_tensors(
        model,
        lambda x: (
            FileTensor(x, moved, offsets[id(x)]) if isinstance(x, FileTensor) and id(x) in offsets else x
        ),
    )


def _data_stem(target: Path) -> str:
    """A model can refer only to a name in UTF-8."""
    return target.name.encode(errors="replace").decode()


def _reserve_data_name(target: Path) -> Path:
    stem = _data_stem(target)
    names = itertools.chain([f"{stem}.data"], (f"{stem}.{number}.data" for number in itertools.count(1)))
    while True:
        with contextlib.suppress(FileExistsError):
            path = target.with_name(next(names))
            path.touch(exist_ok=False)
            return path


def _own_data_files(target: Path) -> list[Path]:
    """The data files that are named after the model at `target`, and that it refers to."""
    pattern = re.compile(re.escape(_data_stem(target)) + r"(\.\d+)?\.data")
    try:
        named = [path for path in target.parent.iterdir() if pattern.fullmatch(path.name)]
        return [path for path in named if _mentions(target, path.name)]
    except OSError:
        return []


def _remove_unless_used(data: Path, model: ir.Model) -> None:
    """A copy of the old model may still need its data. If in doubt, the file stays."""
    with contextlib.suppress(OSError):
        if not any(_mentions(neighbour, data.name) for neighbour in data.parent.iterdir()):
            load_weights(model, only=data)
            data.unlink()


def _mentions(path: Path, name: str) -> bool:
    """Whether a file may be a model with a data file of this name."""
    if not path.is_file() or path.suffix == ".data" or path.stat().st_size > LARGEST_PROTOBUF:
        return False
    with path.open("rb") as file:
        if file.read(1) != FIRST_BYTE:
            return False
        # In pieces: the pages of a mapping would count as memory in use.
        wanted, seen = os.fsencode(name), b""
        while wanted not in seen and (piece := file.read(_SEARCHED_AT_ONCE)):
            seen = seen[-len(wanted) :] + piece
        return wanted in seen
