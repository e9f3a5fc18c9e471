"""Reads the checkpoints of onnxruntime-training 1.15 and earlier: a folder of TensorProto lists."""

from __future__ import annotations

from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from onnx_poolgrad.errors import FileError
from onnx_poolgrad.io.checkpoints.schema import GROUP, MOMENTS, Checkpoint, OptimizerState, Property, Tensors
from onnx_poolgrad.io.files import reading
from onnx_poolgrad.io.models.wire import read_varint

SUFFIX = ".pbseq"

_TRAINED, _FROZEN = "paramtrain_tensors", "paramfrozen_tensors"


def read_folder(path: Path) -> Checkpoint:
    """`path` is the folder, or any of its files."""
    if not path.is_dir():
        _read_list(path)  # so that a missing or damaged file is reported as such
        path = path.parent

    def part(stem: str) -> Tensors:
        file = path / f"{stem}{SUFFIX}"
        return _read_list(file) if file.exists() else {}

    trained, frozen, optimizer = part(_TRAINED), part(_FROZEN), None
    if not trained and not frozen:
        raise FileError(f"the directory {path} has no weights in {_TRAINED}{SUFFIX} or {_FROZEN}{SUFFIX}")
    if settings := _properties(part(f"optim_{GROUP}_properties")):
        lists = {moment: part(f"optim_{GROUP}_{moment}_tensors") for moment in MOMENTS}
        moments = {
            name: {moment: tensors[name] for moment, tensors in lists.items() if name in tensors}
            for name in trained
        }
        step, rate = settings.get("builtin.step"), settings.get("builtin.initial_learning_rate")
        if not isinstance(step, int) or step < 0 or not isinstance(rate, float):
            raise FileError("its optimizer's state lacks the step or the learning rate")
        optimizer = OptimizerState(step, rate, moments)
    return Checkpoint(trained, frozen, optimizer, _properties(part("custom_properties")))


def _read_list(path: Path) -> Tensors:
    """The file has a count, and then each tensor's length and bytes."""
    tensors: Tensors = {}
    with reading(path) as file:
        size = path.stat().st_size
        try:
            for _ in range(read_varint(file)):
                if (length := read_varint(file)) > size - file.tell():
                    raise ValueError("a tensor runs past the end")
                proto = onnx.TensorProto.FromString(file.read(length))
                if proto.name in tensors or proto.data_location == proto.EXTERNAL:
                    raise ValueError("a name comes twice, or a tensor refers to another file")
                tensors[proto.name] = tensor = ir.serde.deserialize_tensor(proto)
                tensor.numpy()
            if file.read(1):
                raise ValueError("more follows the last tensor")
        except (DecodeError, ir.serde.SerdeError, AssertionError, KeyError, TypeError, ValueError) as fault:
            raise FileError(f"{path.name} is truncated or damaged") from fault
    return tensors


def _properties(tensors: Tensors) -> dict[str, Property]:
    if wrong := [name for name, tensor in tensors.items() if tensor.size != 1]:
        raise FileError(f"its property {wrong[0]!r} is not a single value")
    items = {name: tensor.numpy().item() for name, tensor in tensors.items()}
    return {name: x.decode(errors="replace") if isinstance(x, bytes) else x for name, x in items.items()}
