"""From a path or a ModelProto to a checked, sorted model."""

from __future__ import annotations

import graphlib
import os
from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from onnx_poolgrad.errors import FileError, ModelError, UnsupportedError, UsageError
from onnx_poolgrad.file_kinds import HEAD_BYTES, recognise
from onnx_poolgrad.files import as_path, reading
from onnx_poolgrad.graph.nodes import describe, sort, subgraphs
from onnx_poolgrad.model_io.external import FileTensor, attach_data_files
from onnx_poolgrad.model_io.limits import DEEPEST_NESTING, LARGEST_PROTOBUF, check_limits
from onnx_poolgrad.model_io.normalising import normalise
from onnx_poolgrad.model_io.tensors import tensors
from onnx_poolgrad.model_io.validation import validate

ModelSource = onnx.ModelProto | str | os.PathLike[str]

# Writers start with ir_version, whose tag this is.
FIRST_BYTE = b"\x08"


def load_model(source: ModelSource) -> ir.Model:
    """A sorted model of our own to edit; a ModelProto is left alone. External weights stay on the disk."""
    if isinstance(source, onnx.ModelProto):
        if not source.HasField("graph"):
            raise ModelError("the model is empty: it has no graph")
        check_limits(source)
        proto = onnx.ModelProto()
        proto.CopyFrom(source)
        return _deserialize(proto, None)
    if not isinstance(source, str | os.PathLike):
        kind = f"{type(source).__module__}.{type(source).__name__}".removeprefix("builtins.")
        raise UsageError(f"expected an onnx.ModelProto or a path, got {kind}")
    path = as_path(source)
    proto = _parse(path)
    try:
        check_limits(proto)
        return _deserialize(proto, path)
    except ModelError as fault:
        raise type(fault)(f"{path}: {fault}") from fault


def data_files_of(path: str | os.PathLike[str]) -> set[Path]:
    """The external data files that a model refers to."""
    return {tensor.file.path for tensor in tensors(load_model(path)) if isinstance(tensor, FileTensor)}


def _parse(path: Path) -> onnx.ModelProto:
    proto = onnx.ModelProto()
    with reading(path) as file:
        head = file.read(HEAD_BYTES)
        is_too_large = file.seek(0, os.SEEK_END) > LARGEST_PROTOBUF
        file.seek(0)
        data = b"" if is_too_large else file.read()
    try:
        proto.ParseFromString(data)
    except (DecodeError, UnicodeDecodeError) as fault:
        complaint = str(fault)
    else:
        if proto.HasField("graph") and proto.ir_version > 0 and (proto.opset_import or proto.ir_version < 3):
            return proto
        complaint = ""
    # Only now, as a model may hold another format's signature by chance.
    if kind := recognise(head):
        cause = f": it is {kind}"
    elif not head.startswith(FIRST_BYTE):
        cause = ""
    elif is_too_large:
        cause = ": it is over 2 GB, which only a model's external data may be"
    elif complaint:
        cause = f": it is truncated or damaged, or nested deeper than the limit of {DEEPEST_NESTING}"
    else:
        cause = f": it has no {'opset' if proto.HasField('graph') else 'graph'}, so it may be truncated"
    raise FileError(f"{path} is not {'a valid' if head.startswith(FIRST_BYTE) else 'an'} ONNX model{cause}")


def _deserialize(proto: onnx.ModelProto, path: Path | None) -> ir.Model:
    normalise(proto)
    validate(proto)
    try:
        model = ir.serde.deserialize_model(proto)
    except (ir.serde.SerdeError, ValueError, TypeError) as fault:
        cause: BaseException = fault
        while cause.__cause__ is not None:
            cause = cause.__cause__
        kind = UnsupportedError if isinstance(cause, NotImplementedError) else ModelError
        summary = str(cause).partition(". ")[0].partition("\n")[0][:200]
        raise kind(f"the model cannot be read: {summary}") from fault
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
