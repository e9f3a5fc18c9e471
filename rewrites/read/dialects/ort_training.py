"""onnxruntime-training's AveragePoolGrad(dY) and MaxPoolGrad(dY, Indices), which lack X's shape.

experimental-experiment and yobx write the same AveragePoolGrad. Deeploy gives X as the second input.
"""

from __future__ import annotations

import onnx_ir as ir

from onnx_poolgrad.errors import UnsupportedError
from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.domains import DOMAIN, MICROSOFT
from onnx_poolgrad.graph.facts import input_fact
from onnx_poolgrad.graph.matching import made_by
from onnx_poolgrad.graph.nodes import attributes, describe, optional_input, required_inputs
from onnx_poolgrad.graph.window import WINDOW_ATTRIBUTES, Window, flag
from onnx_poolgrad.rewrites.read.dialects import common
from onnx_poolgrad.rewrites.read.dialects.input_shapes import InputShapes


def is_pool_gradient(node: ir.Node) -> bool:
    return node.domain in ("", MICROSOFT) and node.op_type in ("AveragePoolGrad", "MaxPoolGrad")


def read_pool_gradient(shapes: InputShapes, b: Builder, node: ir.Node) -> ir.Value:
    return (_max if node.op_type == "MaxPoolGrad" else _average)(b, node, shapes)


def is_own_form(node: ir.Node) -> bool:
    """Whether onnxruntime-training itself would load the node."""
    if node.domain or "ksize" in node.attributes or not node.outputs or None in node.inputs:
        return False
    if node.op_type == "MaxPoolGrad" and len(node.inputs) == 2:
        return required_inputs(node, 2)[1].dtype in (None, ir.DataType.INT64)
    return node.op_type == "AveragePoolGrad" and len(node.inputs) == 1


def _average(b: Builder, node: ir.Node, shapes: InputShapes) -> ir.Value:
    x = optional_input(node, 1)
    dy, *_ = common.exact_inputs(node, "dY", *["X"] * (x is not None))
    if x is not None and x.dtype is not None and not x.dtype.is_floating_point():
        raise UnsupportedError(f"its second input is {x.dtype.name.lower()}, expected the pooled tensor X")
    given = common.known_attributes(node, (*WINDOW_ATTRIBUTES, "count_include_pad"))
    window = Window.from_attributes(given, describe(node))
    include_pad = flag(describe(node), "count_include_pad", given.get("count_include_pad"))
    x_shape = shapes.x_shape(b, node, "AveragePool", window) if x is None else b.shape(x)
    return common.average_gradient(b, dy, x_shape, window, count_include_pad=include_pad)


def _max(b: Builder, node: ir.Node, shapes: InputShapes) -> ir.Value:
    is_given_x = (dtype := input_fact(node, 1).dtype) is not None and dtype.is_floating_point()
    dy, second = common.exact_inputs(node, "dY", "X" if is_given_x else "Indices")
    given = common.known_attributes(node, (*WINDOW_ATTRIBUTES, "storage_order"))
    if is_given_x:
        return common.max_gradient(b, dy, second, Window.from_attributes(given, describe(node)))
    if (forward := made_by(indices := common.origin(second), "MaxPool")) and indices.index() == 1:
        # The Indices are the forward node's winners, whatever the gradient node's attributes say.
        (x,) = required_inputs(forward, 1)
        return common.max_gradient(b, dy, x, Window.from_attributes(attributes(forward), describe(forward)))
    if dtype is None:
        raise UnsupportedError(f"the type of {second.name!r} is unknown, so it may be X or Indices")
    window = Window.from_attributes(given, describe(node)) if "kernel_shape" in given else None
    return b.op(
        "MaxPoolGradFromIndices",
        dy,
        b.cast(second, ir.DataType.INT64),
        shapes.x_shape(b, node, "MaxPool", window),
        domain=DOMAIN,
        storage_order=flag(describe(node), "storage_order", given.get("storage_order")) or None,
    )
