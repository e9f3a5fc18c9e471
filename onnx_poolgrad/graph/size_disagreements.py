"""Rewrites the nodes whose sizes onnx's inference and onnxruntime work out differently."""

from __future__ import annotations

import onnx_ir as ir

from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.domains import MICROSOFT
from onnx_poolgrad.graph.editing import Mends, mend
from onnx_poolgrad.graph.facts import dims_of, may_equal
from onnx_poolgrad.graph.known_values import constant_list
from onnx_poolgrad.graph.nodes import attributes, describe, op_key, optional_input
from onnx_poolgrad.graph.shape_inference import infer_model
from onnx_poolgrad.graph.window import Window

_OPEN_ENDS = (2**31 - 1, 2**63 - 1)
# Which input holds the ends. The steps come two later.
_PLACE_OF_ENDS = {("", "Slice"): 2, (MICROSOFT, "SliceGrad"): 3}


def settle_size_disagreements(model: ir.Model) -> None:
    """Takes an inferred model, and leaves it inferred."""
    while mend(model, _MENDS):
        infer_model(model)


def _spell_out_open_ends(b: Builder, node: ir.Node) -> None:
    """Slicing backwards to the largest integer gives nothing in ONNX, but all cells on onnxruntime."""
    place = _PLACE_OF_ENDS[op_key(node)]
    given = optional_input(node, place)
    ends, steps = constant_list(given), constant_list(optional_input(node, place + 2))
    if not given or not ends or not steps or len(ends) != len(steps):
        return
    meant = [
        -end - 1 if step < 0 and end in _OPEN_ENDS else end for end, step in zip(ends, steps, strict=True)
    ]
    if meant != ends:
        node.replace_input_with(place, b.constant_like(meant, given))


def _scalar_bounds(b: Builder, node: ir.Node) -> None:
    """onnxruntime runs a Range on vectors of one item, but does not load one whose ranks it can infer."""
    for index, bound in enumerate(node.inputs):
        if (dims := dims_of(bound)) and may_equal(dims, [1] * len(dims)):
            node.replace_input_with(index, b.Squeeze(bound))


def _spell_out_same_padding(b: Builder, node: ir.Node) -> None:
    """A SAME ConvTranspose gives size * stride, to which onnx's inference wrongly adds output_padding."""
    given, weights = attributes(node), dims_of(optional_input(node, 1))
    extra, kernel = given.get("output_padding", ()), given.get("kernel_shape") or weights[2:]
    is_affected = given.get("auto_pad", "").startswith("SAME") and any(extra) and "output_shape" not in given
    if not is_affected or len(kernel) != len(extra) or not all(isinstance(size, int) for size in kernel):
        return
    window = Window.from_attributes({**given, "kernel_shape": kernel}, describe(node))
    totals = [max(window.extents[i] + extra[i] - window.strides[i], 0) for i in range(window.rank)]
    smaller, larger = [total // 2 for total in totals], [total - total // 2 for total in totals]
    del node.attributes["auto_pad"]
    node.attributes.add(
        ir.AttrInt64s("pads", smaller + larger if window.auto_pad == "SAME_UPPER" else larger + smaller)
    )


_MENDS: Mends = {
    ("", "ConvTranspose"): _spell_out_same_padding,
    ("", "Range"): _scalar_bounds,
    **dict.fromkeys(_PLACE_OF_ENDS, _spell_out_open_ends),
}
