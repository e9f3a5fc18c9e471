"""TensorFlow's pooling gradients, which tf2onnx passes through unconverted."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from onnx_poolgrad.errors import GeometryError, UnsupportedError
from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.editing import Rule
from onnx_poolgrad.graph.matching import match, op
from onnx_poolgrad.graph.nodes import describe
from onnx_poolgrad.graph.window import Window, integers
from onnx_poolgrad.rewrites.read.dialects import common

_DOMAINS = ("", "ai.onnx.converters.tensorflow")
_ATTRIBUTES = ("ksize", "strides", "padding", "explicit_paddings", "data_format", "T", "TInput")
_FORMATS = {2: ("NHWC", "NCHW"), 3: ("NDHWC", "NCDHW")}
_AUTO_PADS = {"SAME": "SAME_UPPER", "VALID": "VALID", "EXPLICIT": "NOTSET"}


def rule_for(node: ir.Node) -> Rule | None:
    if node.domain not in _DOMAINS:
        return None
    if node.op_type == "MaxPoolGrad":
        return _max if "ksize" in node.attributes or len(node.inputs) == 3 else None
    return _RULES.get(node.op_type)


def _max(b: Builder, node: ir.Node) -> ir.Value:
    lists = ("ksize", "strides") if node.op_type.endswith("V2") else ()
    x, _, dy, *_ = common.exact_inputs(node, "orig_input", "orig_output", "grad", *lists)
    given = {name: common.constant_input(node, index, name) for index, name in enumerate(lists, 3)}
    return common.max_gradient(b, dy, x, *_window(node, **given))


def _average(b: Builder, node: ir.Node) -> ir.Value:
    x_shape, dy = common.exact_inputs(node, "orig_input_shape", "grad")
    # The int32 shape is mostly an int64 one cast down, of which more is known.
    if (cast := match(op.Cast("source"), x_shape)) and cast["source"].dtype == ir.DataType.INT64:
        x_shape = cast["source"]
    return common.average_gradient(b, dy, b.cast(x_shape, ir.DataType.INT64), *_window(node))


def _window(node: ir.Node, **from_inputs: Any) -> tuple[Window, bool]:
    """The window, and whether channels come last. TensorFlow's lists cover batch and channels too."""
    bookkeeping = [name for name in node.attributes if name.startswith("_")]
    given = common.known_attributes(node, (*_ATTRIBUTES, *bookkeeping)) | from_inputs
    where, rank = describe(node), 3 if "3D" in node.op_type else 2
    layout, padding = given.get("data_format", _FORMATS[rank][0]), given.get("padding")
    for name, value, known in (("data_format", layout, _FORMATS[rank]), ("padding", padding, [*_AUTO_PADS])):
        if value not in known:
            raise GeometryError(f"{where}: {name} is {value!r}, expected one of {', '.join(known)}")
    channels_last = layout.endswith("C")

    def spatial(name: str, neutral: int, per_axis: int = 1) -> tuple[int, ...]:
        values = integers(where, name, given.get(name), least=neutral)
        if len(values) != (rank + 2) * per_axis:
            raise GeometryError(f"{where}: {name} is {list(values)}, expected {(rank + 2) * per_axis} values")
        start = per_axis if channels_last else 2 * per_axis
        stop = start + rank * per_axis
        if any(value != neutral for value in values[:start] + values[stop:]):
            raise UnsupportedError(f"its {name} {list(values)} reaches across the batch or the channels")
        return values[start:stop]

    pairs = spatial("explicit_paddings", 0, per_axis=2) if padding == "EXPLICIT" else ()
    attributes = {
        "kernel_shape": spatial("ksize", 1),
        "strides": spatial("strides", 1),
        "auto_pad": _AUTO_PADS[str(padding)],
        "pads": pairs[0::2] + pairs[1::2],
    }
    return Window.from_attributes(attributes, where), channels_last


_RULES: dict[str, Rule] = {
    "AvgPool3DGrad": _average,
    "AvgPoolGrad": _average,
    "MaxPool3DGrad": _max,
    "MaxPoolGradV2": _max,
}
