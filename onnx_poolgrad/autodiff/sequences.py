"""Tensor operations for the sequences in which exporters wrap split, chunk, unbind and cat.

Each function rebuilds the output of a node that reads a sequence, or gives None if it cannot.
"""

from __future__ import annotations

from collections.abc import Callable

import onnx_ir as ir

from onnx_poolgrad.graph.builder import Builder, Size
from onnx_poolgrad.graph.facts import fact_of
from onnx_poolgrad.graph.known_values import constant_list
from onnx_poolgrad.graph.matching import made_by
from onnx_poolgrad.graph.nodes import OpKey, attributes, optional_input, required_inputs


def listed_items(sequence: ir.Value) -> list[ir.Value] | None:
    """The tensors of a sequence that was put together one by one."""
    appended: list[ir.Value] = []
    while maker := made_by(sequence, "SequenceConstruct", "SequenceEmpty", "SequenceInsert"):
        if maker.op_type != "SequenceInsert":
            return [*required_inputs(maker, len(maker.inputs)), *reversed(appended)]
        if optional_input(maker, 2) is not None:
            break
        sequence, item = required_inputs(maker, 2)
        appended.append(item)
    return None


def _item(b: Builder, node: ir.Node) -> ir.Value | None:
    sequence, position = required_inputs(node, 2)
    if (known := constant_list(position)) is None:
        return None
    if (items := listed_items(sequence)) is not None:
        return items[known[0]] if -len(items) <= known[0] < len(items) else None
    return _piece(b, split, known[0]) if (split := made_by(sequence, "SplitToSequence")) else None


def _piece(b: Builder, split: ir.Node, index: int) -> ir.Value | None:
    (x,), lengths = required_inputs(split, 1), optional_input(split, 1)
    axis, dims = attributes(split).get("axis", 0), [] if lengths is None else fact_of(lengths).dims
    start: Size
    if dims == []:
        length = 1 if lengths is None else b.as_size(lengths)
        start = length * (index if index >= 0 else (b.size(x, axis) + length - 1) // length + index)
    elif lengths is not None and dims and isinstance(count := dims[0], int) and -count <= index < count:
        sizes = b.unpack(b.cast(lengths, ir.DataType.INT64), count)
        start, length = sum(sizes[:index]), sizes[index]
    else:
        return None
    piece = b.Slice(x, [start], [start + length], [axis])
    return piece if lengths is not None or attributes(split).get("keepdims", 1) else b.Squeeze(piece, [axis])


def _joined(b: Builder, node: ir.Node) -> ir.Value | None:
    items, given = listed_items(*required_inputs(node, 1)), attributes(node)
    if not items:
        return None
    if given.get("new_axis"):
        items = [b.Unsqueeze(item, [given["axis"]]) for item in items]
    return b.Concat(*items, axis=given["axis"])


SEQUENCE_READERS: dict[OpKey, Callable[[Builder, ir.Node], ir.Value | None]] = {
    ("", "ConcatFromSequence"): _joined,
    ("", "SequenceAt"): _item,
}
