"""Reads and writes ONNX models."""

from __future__ import annotations

import os
from pathlib import Path

import onnx
import onnx_ir as ir

from onnx_poolgrad.files import atomic_write

ModelSource = onnx.ModelProto | str | os.PathLike[str]


def load_model(source: ModelSource) -> ir.Model:
    """A sorted model of our own to edit; a ModelProto is left alone."""
    if isinstance(source, onnx.ModelProto):
        proto = onnx.ModelProto()
        proto.CopyFrom(source)
        model = ir.serde.deserialize_model(proto)
    else:
        model = ir.load(source, format="protobuf")
    model.graph.sort()
    return model


def to_proto(model: ir.Model) -> onnx.ModelProto:
    return ir.serde.serialize_model(ir.external_data.load_to_model(model))


def save_model(model: ir.Model, path: str | os.PathLike[str]) -> None:
    with atomic_write(Path(path)) as file:
        file.write(to_proto(model).SerializeToString())
