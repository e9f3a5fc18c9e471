"""MaxPoolGrad(dY, X), as Deeploy has it, and AveragePoolGrad(dY, X)."""

from __future__ import annotations

from typing import TYPE_CHECKING

import onnx_ir as ir

from onnx_poolgrad.errors import UnsupportedError
from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.nodes import describe, optional_input
from onnx_poolgrad.graph.window import WINDOW_ATTRIBUTES, Window, flag
from onnx_poolgrad.rewrites.read.dialects import common
from onnx_poolgrad.rewrites.read.dialects.input_shapes import InputShapes
from onnx_poolgrad.rewrites.read.dialects.ort_training import DOMAINS

if TYPE_CHECKING:
    from onnx_poolgrad.rewrites.read.dialects.reading import Reader


def reader_for(node: ir.Node) -> Reader | None:
    if node.domain not in DOMAINS or (second := optional_input(node, 1)) is None:
        return None
    if node.op_type == "MaxPoolGrad" and second.dtype is not None and second.dtype.is_floating_point():
        return _max
    return _average if node.op_type == "AveragePoolGrad" else None


def _average(b: Builder, node: ir.Node, shapes: InputShapes) -> ir.Value:
    dy, x = common.exact_inputs(node, "dY", "X")
    given = common.known_attributes(node, (*WINDOW_ATTRIBUTES, "count_include_pad"))
    if x.dtype is not None and not x.dtype.is_floating_point():
        raise UnsupportedError(f"its second input is {x.dtype.name.lower()}, expected the pooled tensor X")
    window = Window.from_attributes(given, describe(node))
    include_pad = flag(describe(node), "count_include_pad", given.get("count_include_pad"))
    return common.average_gradient(b, dy, b.shape(x), window, count_include_pad=include_pad)


def _max(b: Builder, node: ir.Node, shapes: InputShapes) -> ir.Value:
    dy, x = common.exact_inputs(node, "dY", "X")
    given = common.known_attributes(node, (*WINDOW_ATTRIBUTES, "storage_order"))
    return common.max_gradient(b, dy, x, Window.from_attributes(given, describe(node)))
