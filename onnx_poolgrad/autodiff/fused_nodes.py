"""Spells out onnxruntime's fused operators, so that the backward pass can read what they compute inside."""

from __future__ import annotations

import onnx_ir as ir

from onnx_poolgrad.autodiff.forward import hand_over_outputs
from onnx_poolgrad.autodiff.registry import RULES, Definition, Forward
from onnx_poolgrad.builder import WeightKeepingBuilder
from onnx_poolgrad.graph.editing import Refusals, discard, needed_for
from onnx_poolgrad.graph.names import stem
from onnx_poolgrad.graph.nodes import is_used, label, op_key


def expand_fused_nodes(model: ir.Model, kept: set[ir.Value], only_standard: bool = False) -> None:
    """Takes an inferred model. The values in `kept` stay, as do all that are read.

    A node in a form that has no definition stays too: its rule refuses it if it is on the gradient's path.
    """
    for node in list(model.graph):
        entry = RULES.get(op_key(node))
        if entry is not None and entry.expansion is not None and (only_standard or not entry.runs_whole):
            put_definition_in_place(model, node, entry.expansion, kept)


def put_definition_in_place(
    model: ir.Model, node: ir.Node, definition: Definition, kept: set[ir.Value]
) -> None:
    """Unless the definition refuses the node, or lacks an output that is read or in `kept`."""
    b = WeightKeepingBuilder(model.opset_imports[""], stem(node) or label(node))
    with Refusals().about(node):
        built = dict(enumerate(definition(b, Forward(node))))
        needed = {i for i, output in enumerate(node.outputs) if is_used(output) or output in kept}
        results = [built.get(i) if i in needed else None for i in range(len(node.outputs))]
        if all(results[i] is not None for i in needed):
            model.graph.insert_before(node, needed_for(b.nodes, results))
            hand_over_outputs(node, results)
    discard(b)
