"""Reads a checkpoint, which since onnxruntime-training 1.16 is a FlatBuffer."""

from __future__ import annotations

import functools
import itertools
import math
import mmap
import struct
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

import numpy as np
import onnx_ir as ir

from onnx_poolgrad.errors import FileError
from onnx_poolgrad.io import files
from onnx_poolgrad.io.checkpoints import folder, schema
from onnx_poolgrad.io.checkpoints.flat import Buffer, Table
from onnx_poolgrad.io.checkpoints.schema import Checkpoint, OptimizerState, Property, Tensors, data_file
from onnx_poolgrad.io.file_kinds import HEAD_BYTES, recognise
from onnx_poolgrad.io.files import AnyPath, as_path, reading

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
    if data[4:8] != schema.IDENTIFIER:
        kind = recognise(data[:HEAD_BYTES])
        raise FileError("onnxruntime-training did not write it" + (f"; it is {kind}" if kind else ""))

    @functools.cache
    def external_data() -> Buffer:
        if external is None:
            raise FileError("its weights are in a separate file")
        return _map(external)

    def tensors(tables: Iterable[Table]) -> Tensors:
        return _by_name(tables, lambda table: _tensor(table, is_nominal, external_data))

    try:
        root = Table(schema.ROOT, data)
        if (version := root["version"]) > schema.VERSION:
            raise FileError(f"it has format version {version}, and we know {schema.VERSION}")
        if (module := root["module"]) is None:
            raise FileError("it holds no weights")
        is_nominal = bool(module["is_nominal"])
        weights = tensors(module["trained"]), tensors(module["frozen"])
        return Checkpoint(*weights, _optimizer_state(root, tensors), _properties(root), is_nominal)
    except (struct.error, TypeError, ValueError, OverflowError) as fault:
        raise FileError("it is truncated or damaged") from fault


def _tensor(table: Table, is_nominal: bool, external_data: Callable[[], Buffer]) -> ir.TensorProtocol:
    name, dims, dtype = table["name"], table["dims"], ir.DataType(table["type"])
    if dtype in (ir.DataType.UNDEFINED, ir.DataType.STRING) or dtype.bitwidth < 8:
        raise FileError(f"{name!r} has the type {dtype}, which is no weight's")
    if len(dims) > _MOST_AXES or min(shape := [0] if is_nominal else dims.tolist(), default=0) < 0:
        raise ValueError("an impossible shape")
    if (offset := table["external_offset"]) >= 0:
        items = np.frombuffer(external_data(), dtype.numpy(), math.prod(shape), offset)
    else:
        items = np.frombuffer(table["raw"], dtype.numpy())
    return ir.Tensor(items.reshape(shape), name=name)


def _optimizer_state(root: Table, tensors: Callable[[Iterable[Table]], Tensors]) -> OptimizerState | None:
    group, *others = list(itertools.islice(root["optimizers"], 2)) or [None]
    if others:
        raise FileError("its optimizer has several groups of weights, and onnxruntime-training writes one")
    if group is None:
        return None
    if group["step"] < 0:
        raise ValueError("a negative count")
    moments = _by_name(group["moments"], lambda pair: tensors(pair["value"]))
    return OptimizerState(int(group["step"]), float(group["rate"]), moments)


def _properties(root: Table) -> dict[str, Property]:
    pairs = (pair for kind in schema.PROPERTY_KINDS if (bag := root["properties"]) for pair in bag[kind])
    return _by_name(pairs, lambda pair: x if isinstance(x := pair["value"], str) else x.item())


def _by_name(tables: Iterable[Table], read: Callable[[Table], Item]) -> dict[str, Item]:
    found: dict[str, Item] = {}
    for table in tables:
        if len(name := table["name"]) > _LONGEST_NAME:
            raise ValueError("a name is absurdly long")
        if name in found:
            raise FileError(f"it holds {name!r} twice")
        found[name] = read(table)
    return found


def _map(path: Path) -> Buffer:
    with reading(path) as file:
        # On Windows a mapping would keep the program from saving over its checkpoint.
        if files.OPEN_FILES_ARE_LOCKED or not path.stat().st_size:
            return file.read()
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
