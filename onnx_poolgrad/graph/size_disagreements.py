"""Rewrites the nodes whose sizes onnx's inference and onnxruntime work out differently."""

from __future__ import annotations

import onnx_ir as ir

from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.domains import MICROSOFT
from onnx_poolgrad.graph.facts import dims_of
from onnx_poolgrad.graph.known_values import constant_list
from onnx_poolgrad.graph.nodes import all_graphs, attributes, describe, label, op_key, optional_input
from onnx_poolgrad.graph.shape_inference import infer_model
from onnx_poolgrad.graph.window import Window

_OPEN_ENDS = (2**31 - 1, 2**63 - 1)
# Which input holds the ends. The steps come two later.
_PLACE_OF_ENDS = {("", "Slice"): 2, (MICROSOFT, "SliceGrad"): 3}


def settle_size_disagreements(model: ir.Model) -> None:
    """Takes an inferred model, and leaves it inferred."""
    opset = model.opset_imports[""]
    while sum(
        _spell_out_same_padding(node)
        or _spell_out_open_ends(graph, node, opset)
        or _scalar_bounds(graph, node, opset)
        for graph in all_graphs(model.graph)
        for node in graph
    ):
        infer_model(model)


def _spell_out_open_ends(graph: ir.Graph, node: ir.Node, opset: int) -> bool:
    """Slicing backwards to the largest integer gives nothing in ONNX, but all cells on onnxruntime."""
    place = _PLACE_OF_ENDS.get(op_key(node))
    if place is None or (given := optional_input(node, place)) is None:
        return False
    ends, steps = constant_list(given), constant_list(optional_input(node, place + 2))
    if not ends or not steps or len(ends) != len(steps):
        return False
    meant = [
        -end - 1 if step < 0 and end in _OPEN_ENDS else end for end, step in zip(ends, steps, strict=True)
    ]
    if meant == ends:
        return False
    b = Builder(opset, label(node))
    node.replace_input_with(place, b.constant_like(meant, given))
    graph.insert_before(node, b.nodes)
    return True


def _scalar_bounds(graph: ir.Graph, node: ir.Node, opset: int) -> bool:
    """onnxruntime runs a Range on vectors of one item, but does not load one whose ranks it can infer."""
    if op_key(node) != ("", "Range"):
        return False
    b = Builder(opset, label(node))
    for index, bound in enumerate(node.inputs):
        if bound is not None and bound.shape:
            node.replace_input_with(index, b.Squeeze(bound))
    graph.insert_before(node, b.nodes)
    return bool(b.nodes)


def _spell_out_same_padding(node: ir.Node) -> bool:
    """A SAME ConvTranspose gives size * stride, to which onnx's inference wrongly adds output_padding."""
    if op_key(node) != ("", "ConvTranspose"):
        return False
    given, weights = attributes(node), dims_of(optional_input(node, 1))
    extra, kernel = given.get("output_padding", ()), given.get("kernel_shape") or weights[2:]
    is_affected = given.get("auto_pad", "").startswith("SAME") and any(extra) and "output_shape" not in given
    if not is_affected or len(kernel) != len(extra) or not all(isinstance(size, int) for size in kernel):
        return False
    window = Window.from_attributes({**given, "kernel_shape": kernel}, describe(node))
    totals = [max(window.extents[i] + extra[i] - window.strides[i], 0) for i in range(window.rank)]
    smaller, larger = [total // 2 for total in totals], [total - total // 2 for total in totals]
    del node.attributes["auto_pad"]
    node.attributes.add(
        ir.AttrInt64s("pads", smaller + larger if window.auto_pad == "SAME_UPPER" else larger + smaller)
    )
    return True
