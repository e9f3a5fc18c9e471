"""Spells out onnxruntime's fused operators, so that the backward pass can read what they compute inside."""

from __future__ import annotations

import onnx_ir as ir

from onnx_poolgrad.autodiff.forward import hand_over_outputs
from onnx_poolgrad.autodiff.registry import RULES, Forward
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
        if entry is None or entry.expansion is None or (entry.runs_whole and not only_standard):
            continue
        b = WeightKeepingBuilder(model.opset_imports[""], stem(node) or label(node))
        with Refusals().about(node):
            built = dict(enumerate(entry.expansion(b, Forward(node))))
            needed = {i for i, output in enumerate(node.outputs) if is_used(output) or output in kept}
            results = [built.get(i) if i in needed else None for i in range(len(node.outputs))]
            if all(results[i] is not None for i in needed):
                model.graph.insert_before(node, needed_for(b.nodes, results))
                hand_over_outputs(node, results)
        discard(b)
