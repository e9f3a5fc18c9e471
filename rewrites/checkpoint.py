"""Reads onnxruntime-training's checkpoint, a FlatBuffer, and stores its weights in a model."""

from __future__ import annotations

import math
import mmap
import os
import struct
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir
from flatbuffers import number_types
from flatbuffers.table import Table

from onnx_poolgrad.errors import FileError, warn
from onnx_poolgrad.file_kinds import HEAD_BYTES, recognise
from onnx_poolgrad.files import as_path, reading
from onnx_poolgrad.schemas import GRAD_SUFFIX

Buffer = bytes | mmap.mmap

_IDENTIFIER = b"ODTC"
_NEWEST_VERSION = 2
_MOST_AXES = 32
_LONGEST_NAME = 4096

# Each field's place in its table's vtable.
_VERSION, _MODULE, _OPTIMIZERS = 4, 6, 8
_TRAINED, _FROZEN, _IS_NOMINAL = 4, 6, 8
_NAME, _DIMS, _DATA_TYPE, _RAW_DATA, _EXTERNAL_OFFSET = 4, 8, 10, 12, 16


@dataclass(frozen=True)
class Checkpoint:
    trained: dict[str, ir.TensorProtocol]
    frozen: dict[str, ir.TensorProtocol]
    has_optimizer_state: bool


def read_checkpoint(path: str | os.PathLike[str]) -> Checkpoint:
    """The tensors stay mapped from the file, and from `<path>.data` if the checkpoint is a large one."""
    path = as_path(path)
    data = _map(path)
    try:
        return parse_checkpoint(data, path.with_name(f"{path.name}.data"))
    except FileError as fault:
        raise FileError(f"cannot read the checkpoint {path}: {fault}") from fault


def parse_checkpoint(data: Buffer, external: Path | None = None) -> Checkpoint:
    if data[4:8] != _IDENTIFIER:
        kind = recognise(data[:HEAD_BYTES])
        raise FileError("onnxruntime-training did not write it" + (f"; it is {kind}" if kind else ""))
    try:
        root = Table(data, struct.unpack_from("<I", data)[0])
        if (version := root.GetSlot(_VERSION, 0, number_types.Int32Flags)) > _NEWEST_VERSION:
            raise FileError(f"it has format version {version}, and we know {_NEWEST_VERSION}")
        if not root.Offset(_MODULE):
            raise FileError("it holds no weights")
        module = Table(data, root.Indirect(root.Pos + root.Offset(_MODULE)))
        if module.GetSlot(_IS_NOMINAL, False, number_types.BoolFlags):
            raise FileError("it is a nominal checkpoint, which names the weights but does not hold them")
        reader = _TensorReader(data, external)
        optimizers = len(_vector(root, _OPTIMIZERS, item_size=4))
        return Checkpoint(reader.tensors(module, _TRAINED), reader.tensors(module, _FROZEN), optimizers > 0)
    except (struct.error, TypeError, ValueError, OverflowError) as fault:
        raise FileError("it is truncated or damaged") from fault


def store_weights(model: ir.Model, path: str | os.PathLike[str]) -> None:
    """Makes each weight the default of the input with its name."""
    checkpoint, graph = read_checkpoint(path), model.graph
    if any(isinstance(value.type, ir.SequenceType) for value in graph.inputs):
        warn("an optimizer model takes its weights as sequences, which a file cannot store; it holds none")
        return
    inputs = {value.name: value for value in graph.inputs}
    weights = checkpoint.frozen | checkpoint.trained
    trained = [(value.name or "").removesuffix(GRAD_SUFFIX) for value in graph.outputs]
    faults = [f"the model has no input {name!r}" for name in checkpoint.trained if name not in inputs]
    faults += [f"it lacks {name!r}" for name in trained if name in inputs and name not in weights]
    stored = {inputs[name]: tensor for name, tensor in weights.items() if name in inputs}
    faults += [
        f"{value.name!r} is {tensor.dtype} {tensor.shape} there and {value.dtype} {value.shape} in the model"
        for value, tensor in stored.items()
        if not _fits(tensor, value)
    ]
    if faults or not stored:
        others = f", and {len(faults) - 1} more do not match" if len(faults) > 1 else ""
        cause = faults[0] if faults else "they share no weight"
        raise FileError(f"the checkpoint {path} belongs to another model: {cause}{others}")
    for value, tensor in stored.items():
        value.const_value = tensor
        graph.register_initializer(value)
    if checkpoint.has_optimizer_state:
        warn("the checkpoint's optimizer state is not carried over, only its weights")


def _fits(tensor: ir.TensorProtocol, value: ir.Value) -> bool:
    if value.shape is None:
        return tensor.dtype == value.dtype
    pairs = zip(value.shape, tensor.shape, strict=False)
    same_sizes = all(wanted == size for wanted, size in pairs if isinstance(wanted, int))
    return tensor.dtype == value.dtype and len(value.shape) == len(tensor.shape) and same_sizes


def _map(path: Path) -> Buffer:
    with reading(path) as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if path.stat().st_size else b""


def _vector(table: Table, field: int, item_size: int) -> range:
    """The byte offsets of a vector's items."""
    if not (offset := table.Offset(field)):
        return range(0)
    start = table.Vector(offset)
    stop = start + table.VectorLen(offset) * item_size
    if stop > len(table.Bytes):
        raise ValueError("a vector runs past the end")
    return range(start, stop, item_size)


class _TensorReader:
    def __init__(self, data: Buffer, external: Path | None) -> None:
        self._data = data
        self._external_path = external
        self._external: Buffer | None = None

    def tensors(self, module: Table, field: int) -> dict[str, ir.TensorProtocol]:
        found: dict[str, ir.TensorProtocol] = {}
        for offset in _vector(module, field, item_size=4):
            name, tensor = self._tensor(Table(self._data, module.Indirect(offset)))
            if found.setdefault(name, tensor) is not tensor:
                raise FileError(f"it holds {name!r} twice")
        return found

    def _tensor(self, table: Table) -> tuple[str, ir.TensorProtocol]:
        letters, axes = _vector(table, _NAME, item_size=1), _vector(table, _DIMS, item_size=8)
        if len(letters) > _LONGEST_NAME or len(axes) > _MOST_AXES:
            raise ValueError("an absurd name or rank")
        name = self._data[letters.start : letters.stop].decode()
        shape = [table.Get(number_types.Int64Flags, offset) for offset in axes]
        dtype = ir.DataType(table.GetSlot(_DATA_TYPE, 0, number_types.Int32Flags))
        if dtype in (ir.DataType.UNDEFINED, ir.DataType.STRING) or dtype.bitwidth < 8:
            raise FileError(f"{name!r} has the type {dtype}, which is no weight's")
        count, raw = math.prod(shape), _vector(table, _RAW_DATA, item_size=1)
        source, start = self._data, raw.start
        if (offset := table.GetSlot(_EXTERNAL_OFFSET, -1, number_types.Int64Flags)) >= 0:
            source, start = self._external_data(), offset
        elif len(raw) != count * dtype.itemsize:
            raise ValueError("the data does not fill the shape")
        if min(shape, default=0) < 0:
            raise ValueError("a negative size")
        return name, ir.Tensor(np.frombuffer(source, dtype.numpy(), count, start).reshape(shape), name=name)

    def _external_data(self) -> Buffer:
        if self._external is None:
            if self._external_path is None:
                raise FileError("its weights are in a separate file")
            self._external = _map(self._external_path)
        return self._external
