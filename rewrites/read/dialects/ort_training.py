"""onnxruntime-training's AveragePoolGrad(dY) and MaxPoolGrad(dY, Indices), which lack X's shape.

experimental-experiment and yobx write the same AveragePoolGrad.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import onnx_ir as ir

from onnx_poolgrad.errors import UnsupportedError
from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.domains import DOMAIN, MICROSOFT
from onnx_poolgrad.graph.nodes import attributes, describe, op_key, required_inputs
from onnx_poolgrad.graph.window import WINDOW_ATTRIBUTES, Window, flag
from onnx_poolgrad.rewrites.read.dialects import common
from onnx_poolgrad.rewrites.read.dialects.input_shapes import InputShapes

if TYPE_CHECKING:
    from onnx_poolgrad.rewrites.read.dialects.reading import Reader

DOMAINS = ("", MICROSOFT)


def reader_for(node: ir.Node) -> Reader | None:
    return _READERS.get(node.op_type) if node.domain in DOMAINS else None


def is_own_form(node: ir.Node) -> bool:
    """Whether onnxruntime-training itself would load the node."""
    if node.domain or "ksize" in node.attributes or not node.outputs or None in node.inputs:
        return False
    if node.op_type == "MaxPoolGrad" and len(node.inputs) == 2:
        return required_inputs(node, 2)[1].dtype in (None, ir.DataType.INT64)
    return node.op_type == "AveragePoolGrad" and len(node.inputs) == 1


def _indices_producer(indices: ir.Value) -> ir.Node | None:
    source = common.origin(indices)
    node = source.producer()
    return node if node is not None and op_key(node) == ("", "MaxPool") and source.index() == 1 else None


def _average(b: Builder, node: ir.Node, shapes: InputShapes) -> ir.Value:
    (dy,) = common.exact_inputs(node, "dY")
    given = common.known_attributes(node, (*WINDOW_ATTRIBUTES, "count_include_pad"))
    window = Window.from_attributes(given, describe(node))
    include_pad = flag(describe(node), "count_include_pad", given.get("count_include_pad"))
    x_shape = shapes.x_shape(b, node, "AveragePool", window)
    return common.average_gradient(b, dy, x_shape, window, count_include_pad=include_pad)


def _max(b: Builder, node: ir.Node, shapes: InputShapes) -> ir.Value:
    dy, indices = common.exact_inputs(node, "dY", "Indices")
    given = common.known_attributes(node, (*WINDOW_ATTRIBUTES, "storage_order"))
    if (forward := _indices_producer(indices)) is not None:
        # The Indices are the forward node's winners, whatever the gradient node's attributes say.
        (x,) = required_inputs(forward, 1)
        return common.max_gradient(b, dy, x, Window.from_attributes(attributes(forward), describe(forward)))
    if indices.dtype is None:
        raise UnsupportedError(f"the type of {indices.name!r} is unknown, so it may be X or Indices")
    window = Window.from_attributes(given, describe(node)) if "kernel_shape" in given else None
    return b.op(
        "MaxPoolGradFromIndices",
        dy,
        b.cast(indices, ir.DataType.INT64),
        shapes.x_shape(b, node, "MaxPool", window),
        domain=DOMAIN,
        storage_order=flag(describe(node), "storage_order", given.get("storage_order")) or None,
    )


_READERS: dict[str, Reader] = {"AveragePoolGrad": _average, "MaxPoolGrad": _max}
