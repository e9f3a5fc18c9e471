"""From a path or a ModelProto to a checked, sorted model."""

from __future__ import annotations

import contextlib
import functools
import graphlib
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from onnx_poolgrad.errors import FileError, ModelError, UnsupportedError, UsageError, root_cause
from onnx_poolgrad.graph.nodes import describe, sort, subgraphs
from onnx_poolgrad.io.file_kinds import HEAD_BYTES, recognise
from onnx_poolgrad.io.files import as_path, reading
from onnx_poolgrad.io.models.external import DataFile, FileTensor, attach_data_files
from onnx_poolgrad.io.models.limits import DEEPEST_NESTING, LARGEST_PROTOBUF, check_limits
from onnx_poolgrad.io.models.normalising import normalise
from onnx_poolgrad.io.models.tensors import Tensor, description_of, tensors
from onnx_poolgrad.io.models.validation import validate
from onnx_poolgrad.io.models.wire import without_weights

ModelSource = onnx.ModelProto | str | os.PathLike[str]

# Writers start with ir_version, whose tag this is.
_PATH = "onnx_poolgrad.path"
FIRST_BYTE = b"\x08"

SMALLEST_STREAMED_MODEL = 2**22
_SMALLEST_STREAMED_TENSOR = 2**12

_LeftOut = dict[int, tuple[int, Callable[[Tensor], Tensor]]]
"""By an initializer's index: the length of its raw data, and what gives that to a tensor without any."""


def load_model(source: ModelSource) -> ir.Model:
    """A sorted model of our own to edit; a ModelProto is left alone. Large weights stay where they are."""
    if isinstance(source, onnx.ModelProto):
        if not source.HasField("graph"):
            raise ModelError("the model is empty: it has no graph")
        check_limits(source)
        return _deserialize(*_copy(source), None)
    if not isinstance(source, str | os.PathLike):
        kind = f"{type(source).__module__}.{type(source).__name__}".removeprefix("builtins.")
        raise UsageError(f"expected an onnx.ModelProto or a path, got {kind}")
    path = as_path(source)
    proto, left_out = _parse(path)
    try:
        check_limits(proto)
        model = _deserialize(proto, left_out, path)
    except ModelError as fault:
        raise type(fault)(f"{path}: {fault}") from fault
    model.meta[_PATH] = path
    return model


def path_of(model: ir.Model) -> Path | None:
    """The file that a model was read from."""
    path: Path | None = model.meta.get(_PATH)
    return path


def data_files_of(path: str | os.PathLike[str]) -> set[Path]:
    """The external data files that a model refers to."""
    stored = (tensor.file for tensor in tensors(load_model(path)) if isinstance(tensor, FileTensor))
    return {file.path for file in stored if not file.is_model}


def _copy(source: onnx.ModelProto) -> tuple[onnx.ModelProto, _LeftOut]:
    def fields(message: Any, but: str) -> dict[str, Any]:
        return {field.name: value for field, value in message.ListFields() if field.name != but}

    def borrow(original: onnx.TensorProto, like: Tensor) -> Tensor:
        return ir.LazyTensor(lambda: ir.serde.deserialize_tensor(original), **description_of(like))

    initializers, left_out = list(source.graph.initializer), _LeftOut()
    if sum(math.prod(tensor.dims) for tensor in initializers) * 4 >= SMALLEST_STREAMED_MODEL:
        with contextlib.suppress(ValueError):  # Text that is not UTF-8 can be copied, but not assigned.
            for index, tensor in enumerate(initializers):
                if (length := len(tensor.raw_data)) >= _SMALLEST_STREAMED_TENSOR:
                    left_out[index] = length, functools.partial(borrow, tensor)
                    initializers[index] = onnx.TensorProto(**fields(tensor, but="raw_data"))
            graph = onnx.GraphProto(**fields(source.graph, but="initializer"), initializer=initializers)
            return onnx.ModelProto(**fields(source, but="graph"), graph=graph), left_out
    proto = onnx.ModelProto()
    proto.CopyFrom(source)
    return proto, {}


def _parse(path: Path) -> tuple[onnx.ModelProto, _LeftOut]:
    proto, left_out, is_damaged = onnx.ModelProto(), _LeftOut(), False
    with reading(path) as file:
        own, head = DataFile(Path(os.path.realpath(path)), is_model=True), file.read(HEAD_BYTES)
        is_too_large = own.size > LARGEST_PROTOBUF
        try:
            if SMALLEST_STREAMED_MODEL <= own.size <= LARGEST_PROTOBUF and head.startswith(FIRST_BYTE):
                proto, places = without_weights(file, _SMALLEST_STREAMED_TENSOR)
                for index, place in places.items():
                    left_out[index] = len(place), functools.partial(FileTensor, file=own, offset=place.start)
            elif not is_too_large:
                proto.ParseFromString(head + file.read())
        except (DecodeError, ValueError):
            proto, is_damaged = onnx.ModelProto(), True
    if proto.HasField("graph") and proto.ir_version > 0 and (proto.opset_import or proto.ir_version < 3):
        return proto, left_out
    # Only now, as a model may hold another format's signature by chance.
    if kind := recognise(head):
        cause = f": it is {kind}"
    elif not head.startswith(FIRST_BYTE):
        cause = ""
    elif is_too_large:
        cause = ": it is over 2 GB, which only a model's external data may be"
    elif is_damaged:
        cause = f": it is truncated or damaged, or nested deeper than the limit of {DEEPEST_NESTING}"
    else:
        cause = f": it has no {'opset' if proto.HasField('graph') else 'graph'}, so it may be truncated"
    raise FileError(f"{path} is not {'a valid' if head.startswith(FIRST_BYTE) else 'an'} ONNX model{cause}")


def _deserialize(proto: onnx.ModelProto, left_out: _LeftOut, path: Path | None) -> ir.Model:
    stored = proto.graph.initializer
    left_out = {i: x for i, x in left_out.items() if stored[i].data_location != onnx.TensorProto.EXTERNAL}
    for index in left_out:
        stored[index].data_location = onnx.TensorProto.EXTERNAL
        del stored[index].external_data[:]
        stored[index].external_data.add(key="location", value="inline")
    normalise(proto)
    validate(proto)
    try:
        model = ir.serde.deserialize_model(proto)
    except (ir.serde.SerdeError, ValueError, TypeError) as fault:
        cause = root_cause(fault)
        kind = UnsupportedError if isinstance(cause, NotImplementedError) else ModelError
        summary = str(cause).partition(". ")[0].partition("\n")[0][:200]
        raise kind(f"the model cannot be read: {summary}") from fault
    for index, (length, fill) in left_out.items():
        value = model.graph.initializers.get(name := stored[index].name)
        like = value.const_value if value else None
        if value is None or like is None or like.dtype == ir.DataType.STRING or like.nbytes != length:
            shape = list(stored[index].dims)
            raise ModelError(f"the tensor {name!r} is damaged: its data does not match its shape {shape}")
        value.const_value = fill(like)
    attach_data_files(model, path)
    for graph in (model.graph, *(function.graph for function in model.functions.values())):
        try:
            sort(graph)
        except ValueError as fault:
            raise ModelError(f"the graph has a cycle{_cycle(graph)}") from fault
    return model


def _cycle(graph: ir.Graph) -> str:
    sorter: graphlib.TopologicalSorter[ir.Node] = graphlib.TopologicalSorter()
    for node in graph.all_nodes():
        producers = [value.producer() for value in node.inputs if value is not None]
        sorter.add(node, *(source for source in producers if source is not None))
        sorter.add(node, *(inner for body in subgraphs(node) for inner in body))
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        return f": {describe(error.args[1][0])} depends on its own output"
    return ""
