"""Keeps `--recompute` from being undone. XLA would see that a copy equals its original, and keep that."""

from __future__ import annotations

import onnx_ir as ir

from onnx_poolgrad.graph.domains import DOMAIN
from onnx_poolgrad.graph.editing import builder_for
from onnx_poolgrad.graph.waiting import starts_a_token
from onnx_poolgrad.graph.walking import uses_past
from onnx_poolgrad.rewrites.memory.recomputing import is_costly_copy


def _hands_on(node: ir.Node, index: int) -> bool:
    return node.op_type in ("Cast", "Concat") or (node.op_type, index) == ("Reshape", 0)


def hold_back_copies(graph: ir.Graph, opset: int) -> None:
    """Turns each token into a barrier. Where all copies are cheap, it is faster to let XLA choose."""
    if not any(map(is_costly_copy, graph)):
        return
    for token in list(filter(starts_a_token, graph)):
        for reader, _ in list(uses_past(token.outputs[0].uses(), _hands_on)):
            b = builder_for(reader, opset)
            reader.replace_input_with(0, b.op("After", reader.inputs[0], token.inputs[0], domain=DOMAIN))
            graph.insert_before(reader, b.nodes)
