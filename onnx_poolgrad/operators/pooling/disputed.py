"""The pools that onnxruntime runs with other windows than ONNX describes."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import onnx_ir as ir

from onnx_poolgrad.errors import GeometryError, warn
from onnx_poolgrad.graph import traits
from onnx_poolgrad.graph.editing import Refusals
from onnx_poolgrad.graph.facts import Dim, dims_of
from onnx_poolgrad.graph.nodes import attributes, describe
from onnx_poolgrad.graph.shape_inference import infer_model
from onnx_poolgrad.graph.window import Window

_ROUNDED_UP = "VALID padding with ceil_mode"


def pool_as_onnxruntime_does(model: ir.Model) -> None:
    """Makes each such pool of an inferred net say what onnxruntime computes, or refuses it.

    With SAME padding that depends on the kernel chosen, or contradicts the shape that onnxruntime infers.
    """
    refusals, found = Refusals(), list(_disputed(model.graph))
    for node, corner in found:
        if corner == _ROUNDED_UP:
            del node.attributes["auto_pad"]
            node.attributes.pop("pads", None)
        else:
            advice = "Give it explicit pads; `onnx-poolgrad rewrite` writes those that ONNX means"
            refusals.add(node, f"it has {corner}. {advice}")
    refusals.raise_any("onnxruntime and ONNX disagree on what the model computes")
    if found:
        infer_model(model)


def warn_of_changed_pools(root: ir.Graph) -> None:
    for node, corner in _disputed(root):
        warn(f"{describe(node)} has {corner}. It now pools as ONNX describes, which onnxruntime does not")


def _disputed(root: ir.Graph) -> Iterator[tuple[ir.Node, str]]:
    for node in root.all_nodes():
        if node.op_type in traits.WINDOWED_POOLS and not node.domain and "auto_pad" in node.attributes:
            with contextlib.suppress(GeometryError):
                window, sizes = Window.from_attributes(attributes(node)), dims_of(node.inputs[0])
                axes = zip(range(window.rank), [*sizes[2:], *[None] * window.rank], strict=False)
                if corner := next(filter(None, (_corner(node, window, *axis) for axis in axes)), None):
                    yield node, corner


def _corner(node: ir.Node, window: Window, index: int, size: Dim) -> str | None:
    stride, extent = window.strides[index], window.extents[index]
    left_over = size - window.axis(index, size).reach if isinstance(size, int) else None
    if window.is_same and extent > window.kernel_shape[index]:
        return "SAME padding with dilation"
    # onnxruntime halves the negative padding, and shifts the windows unless that rounds to 0.
    harmless = 2 if window.auto_pad == "SAME_LOWER" else 1
    if window.is_same and (stride - extent if left_over is None else left_over) > harmless:
        return "SAME padding with a stride beyond its window"
    is_rounded_up = window.auto_pad == "VALID" and attributes(node).get("ceil_mode")
    return _ROUNDED_UP if is_rounded_up and stride > 1 and left_over != 0 else None
