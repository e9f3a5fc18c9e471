"""Writes a checkpoint that onnxruntime-training 1.19 reads."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import BinaryIO

import flatbuffers
import numpy as np
import onnx_ir as ir

from onnx_poolgrad.io.checkpoints.schema import (
    GROUP,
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
from onnx_poolgrad.io.files import AnyPath, as_path
from onnx_poolgrad.io.safe_writing import atomic_write

MOST_INLINE_BYTES = 1_800_000_000
"""Of tensors. A FlatBuffer ends at 2 GB."""

_ALIGNMENT = 16
_OFFSET = "UOffsetTRelative"


def write_checkpoint(checkpoint: Checkpoint, path: AnyPath) -> None:
    moments = checkpoint.optimizer.moments.values() if checkpoint.optimizer else ()
    size = sum(t.nbytes for part in (checkpoint.trained, checkpoint.frozen, *moments) for t in part.values())
    is_large = size > MOST_INLINE_BYTES and not checkpoint.is_nominal
    with (
        atomic_write(path) as file,
        atomic_write(data_file(as_path(path))) if is_large else contextlib.nullcontext() as external,
    ):
        file.write(_Writer(external, checkpoint.is_nominal).checkpoint(checkpoint))


class _Writer:
    def __init__(self, external: BinaryIO | None, is_nominal: bool) -> None:
        self._builder = flatbuffers.Builder()
        self._external = external
        self._is_nominal = is_nominal

    def checkpoint(self, checkpoint: Checkpoint) -> bytes:
        module = self._table(
            (Module.TRAINED, _OFFSET, self._tensors(checkpoint.trained)),
            (Module.FROZEN, _OFFSET, self._tensors(checkpoint.frozen)),
            (Module.IS_NOMINAL, "Bool", checkpoint.is_nominal),
            (Module.HAS_EXTERNAL_DATA, "Bool", self._external is not None),
        )
        groups = [self._optimizer(checkpoint.optimizer)] if checkpoint.optimizer else []
        root = self._table(
            (Root.VERSION, "Int32", VERSION),
            (Root.MODULE, _OFFSET, module),
            (Root.OPTIMIZERS, _OFFSET, self._vector(groups)),
            (Root.PROPERTIES, _OFFSET, self._properties(checkpoint.properties)),
        )
        self._builder.Finish(root, IDENTIFIER)
        return bytes(self._builder.Output())

    def _optimizer(self, state: OptimizerState) -> int:
        states = [self._pair(name, _OFFSET, self._tensors(each)) for name, each in state.moments.items()]
        return self._table(
            (Group.NAME, _OFFSET, self._builder.CreateString(GROUP)),
            (Group.STEP, "Int64", state.step),
            (Group.RATE, "Float32", state.initial_learning_rate),
            (Group.STATES, _OFFSET, self._vector(states)),
        )

    def _properties(self, properties: Mapping[str, Property]) -> int:
        pairs: dict[int, list[int]] = {field: [] for field in Bag}
        for name, value in properties.items():
            if isinstance(value, str):
                pairs[Bag.STRINGS].append(self._pair(name, _OFFSET, self._builder.CreateString(value)))
            elif isinstance(value, int):
                pairs[Bag.INTEGERS].append(self._pair(name, "Int64", value))
            else:
                pairs[Bag.FLOATS].append(self._pair(name, "Float32", value))
        return self._table(*((field, _OFFSET, self._vector(items)) for field, items in pairs.items()))

    def _tensors(self, tensors: Tensors) -> int:
        return self._vector([self._tensor(name, tensors[name]) for name in sorted(tensors)])

    def _tensor(self, name: str, tensor: ir.TensorProtocol) -> int:
        builder = self._builder
        shape, data = ((), b"") if self._is_nominal else (tensor.shape.numpy(), tensor.tobytes())
        if self._external is None:
            contents = (Tensor.RAW, _OFFSET, builder.CreateByteVector(data))
        else:
            contents = (Tensor.EXTERNAL_OFFSET, "Int64", self._external.tell())
            self._external.write(data)
            self._external.write(bytes(-len(data) % _ALIGNMENT))
        return self._table(
            (Tensor.NAME, _OFFSET, builder.CreateString(name)),
            (Tensor.DIMS, _OFFSET, builder.CreateNumpyVector(np.array(shape, np.int64))),
            (Tensor.TYPE, "Int32", int(tensor.dtype)),
            contents,
        )

    def _pair(self, name: str, kind: str, value: float) -> int:
        return self._table((Pair.NAME, _OFFSET, self._builder.CreateString(name)), (Pair.VALUE, kind, value))

    def _table(self, *fields: tuple[int, str, float]) -> int:
        """Each field is its number, its kind as the builder's methods spell it, and its value."""
        self._builder.StartObject(max(number for number, _, _ in fields) + 1)
        for number, kind, value in fields:
            getattr(self._builder, f"Prepend{kind}")(value)
            self._builder.Slot(number)
        return int(self._builder.EndObject())

    def _vector(self, tables: Sequence[int]) -> int:
        self._builder.StartVector(4, len(tables), 4)
        for table in reversed(tables):
            self._builder.PrependUOffsetTRelative(table)
        return int(self._builder.EndVector())
