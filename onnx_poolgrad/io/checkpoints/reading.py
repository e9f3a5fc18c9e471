"""Reads a checkpoint, which since onnxruntime-training 1.16 is a FlatBuffer."""

from __future__ import annotations

import math
import mmap
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import onnx_ir as ir
from flatbuffers import number_types
from flatbuffers.table import Table

from onnx_poolgrad.errors import FileError
from onnx_poolgrad.io.checkpoints import folder
from onnx_poolgrad.io.checkpoints.schema import (
    IDENTIFIER,
    VERSION,
    Bag,
    Checkpoint,
    Group,
    Module,
    OptimizerState,
    Pair,
    Property,
    Root,
    Tensor,
    Tensors,
    data_file,
)
from onnx_poolgrad.io.file_kinds import HEAD_BYTES, recognise
from onnx_poolgrad.io.files import AnyPath, as_path, reading

Buffer = bytes | mmap.mmap
Item = TypeVar("Item")

_MOST_AXES = 32
_LONGEST_NAME = 4096


def read_checkpoint(path: AnyPath, may_be_nominal: bool = False) -> Checkpoint:
    """The tensors stay mapped from the file, and from its data file if the checkpoint is a large one."""
    path = as_path(path)
    data = None if path.is_dir() or path.suffix == folder.SUFFIX else _map(path)
    try:
        checkpoint = folder.read_folder(path) if data is None else parse_checkpoint(data, data_file(path))
        if checkpoint.is_nominal and not may_be_nominal:
            raise FileError("it is a nominal checkpoint, which names the weights but does not hold them")
        return checkpoint
    except FileError as fault:
        raise FileError(f"cannot read the checkpoint {path}: {fault}") from fault


def parse_checkpoint(data: Buffer, external: Path | None = None) -> Checkpoint:
    if data[4:8] != IDENTIFIER:
        kind = recognise(data[:HEAD_BYTES])
        raise FileError("onnxruntime-training did not write it" + (f"; it is {kind}" if kind else ""))
    try:
        root = _Table(data, struct.unpack_from("<I", data)[0])
        if (version := root.number(Root.VERSION, number_types.Int32Flags)) > VERSION:
            raise FileError(f"it has format version {version}, and we know {VERSION}")
        if (module := root.table(Root.MODULE)) is None:
            raise FileError("it holds no weights")
        is_nominal = bool(module.number(Module.IS_NOMINAL, number_types.BoolFlags))
        reader = _TensorReader(data, external, is_nominal)
        return Checkpoint(
            reader.tensors(module, Module.TRAINED),
            reader.tensors(module, Module.FROZEN),
            _optimizer_state(root, reader),
            _each_once(_properties(root.table(Root.PROPERTIES))),
            is_nominal,
        )
    except (struct.error, TypeError, ValueError, OverflowError) as fault:
        raise FileError("it is truncated or damaged") from fault


class _Table:
    """A FlatBuffers table whose fields go by their numbers, and cannot lead past the end."""

    def __init__(self, data: Buffer, position: int) -> None:
        self._data = data
        self._table = Table(data, position)

    def number(self, field: int, flags: Any, default: int = 0) -> Any:
        return self._table.GetSlot(4 + 2 * field, default, flags)

    def table(self, field: int) -> _Table | None:
        offset = self._table.Offset(4 + 2 * field)
        return _Table(self._data, self._table.Indirect(self._table.Pos + offset)) if offset else None

    def tables(self, field: int) -> Iterator[_Table]:
        return (_Table(self._data, self._table.Indirect(offset)) for offset in self.vector(field, 4))

    def vector(self, field: int, item_size: int, most: float = math.inf) -> range:
        """The byte offsets of a vector's items."""
        if not (offset := self._table.Offset(4 + 2 * field)):
            return range(0)
        start, length = self._table.Vector(offset), self._table.VectorLen(offset)
        if length > most or start + length * item_size > len(self._data):
            raise ValueError("a vector is absurdly long")
        return range(start, start + length * item_size, item_size)

    def text(self, field: int, most: float = _LONGEST_NAME) -> str:
        letters = self.vector(field, 1, most)
        return self._data[letters.start : letters.stop].decode()


class _TensorReader:
    def __init__(self, data: Buffer, external: Path | None, is_nominal: bool) -> None:
        self._data = data
        self._external_path = external
        self._external: Buffer | None = None
        self._is_nominal = is_nominal

    def tensors(self, owner: _Table, field: int) -> Tensors:
        return _each_once(map(self._tensor, owner.tables(field)))

    def _tensor(self, table: _Table) -> tuple[str, ir.TensorProtocol]:
        name, axes = table.text(Tensor.NAME), table.vector(Tensor.DIMS, 8, _MOST_AXES)
        shape = [0] if self._is_nominal else [struct.unpack_from("<q", self._data, at)[0] for at in axes]
        dtype = ir.DataType(table.number(Tensor.TYPE, number_types.Int32Flags))
        if dtype in (ir.DataType.UNDEFINED, ir.DataType.STRING) or dtype.bitwidth < 8:
            raise FileError(f"{name!r} has the type {dtype}, which is no weight's")
        count, raw = math.prod(shape), table.vector(Tensor.RAW, 1)
        source, start = self._data, raw.start
        if (offset := table.number(Tensor.EXTERNAL_OFFSET, number_types.Int64Flags, -1)) >= 0:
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


def _optimizer_state(root: _Table, reader: _TensorReader) -> OptimizerState | None:
    if len(root.vector(Root.OPTIMIZERS, 4)) > 1:
        raise FileError("its optimizer has several groups of weights, and onnxruntime-training writes one")
    if (group := next(root.tables(Root.OPTIMIZERS), None)) is None:
        return None
    moments = (
        (pair.text(Pair.NAME), reader.tensors(pair, Pair.VALUE)) for pair in group.tables(Group.STATES)
    )
    if (step := group.number(Group.STEP, number_types.Int64Flags)) < 0:
        raise ValueError("a negative count")
    return OptimizerState(step, group.number(Group.RATE, number_types.Float32Flags), _each_once(moments))


def _properties(bag: _Table | None) -> Iterator[tuple[str, Property]]:
    if bag is None:
        return
    for pair in bag.tables(Bag.INTEGERS):
        yield pair.text(Pair.NAME), pair.number(Pair.VALUE, number_types.Int64Flags)
    for pair in bag.tables(Bag.FLOATS):
        yield pair.text(Pair.NAME), float(pair.number(Pair.VALUE, number_types.Float32Flags))
    for pair in bag.tables(Bag.STRINGS):
        yield pair.text(Pair.NAME), pair.text(Pair.VALUE, most=math.inf)


def _each_once(items: Iterable[tuple[str, Item]]) -> dict[str, Item]:
    found: dict[str, Item] = {}
    for name, item in items:
        if name in found:
            raise FileError(f"it holds {name!r} twice")
        found[name] = item
    return found


def _map(path: Path) -> Buffer:
    with reading(path) as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if path.stat().st_size else b""
