"""Carries map types, which onnx-ir lacks, through it as text. skl2onnx's classifiers give such outputs."""

from __future__ import annotations

import onnx
import onnx_ir as ir
from google.protobuf import text_format

_KEY = "onnx_poolgrad.type"


def hide_map_types(graph: onnx.GraphProto) -> None:
    for value in (*graph.input, *graph.output, *graph.value_info):
        inner = value.type
        while (kind := inner.WhichOneof("value")) in ("sequence_type", "optional_type"):
            inner = getattr(inner, kind).elem_type
        if kind == "map_type":
            value.metadata_props.add(key=_KEY, value=text_format.MessageToString(value.type))
            value.ClearField("type")


def restore_map_types(graph: onnx.GraphProto) -> None:
    for value in (*graph.input, *graph.output, *graph.value_info):
        for entry in [entry for entry in value.metadata_props if entry.key == _KEY]:
            text_format.Parse(entry.value, value.type)
            value.metadata_props.remove(entry)


def holds_maps(value: ir.Value) -> bool:
    return _KEY in value.metadata_props
