"""ORTModule's YieldOp, which pauses a graph while PyTorch works out the loss and its gradient."""

from __future__ import annotations

import onnx_ir as ir

from onnx_poolgrad.errors import ModelError, UnsupportedError
from onnx_poolgrad.graph.domains import MICROSOFT
from onnx_poolgrad.graph.editing import Refusals
from onnx_poolgrad.graph.nodes import attributes, op_key, required_inputs
from onnx_poolgrad.graph.shape_inference import declare, declared, infer_model

YIELD = (MICROSOFT, "YieldOp")


def open_yields(model: ir.Model, refusals: Refusals) -> None:
    """Makes the net's outputs the graph's first, and their gradients inputs, as in a step without a loss."""
    graph = model.graph
    nodes = [node for node in graph.all_nodes() if op_key(node) == YIELD]
    for node in nodes:
        with refusals.about(node):
            if node.graph is not graph:
                raise UnsupportedError("it must be in the main graph")
            results = required_inputs(node, len(node.inputs))
            skipped = attributes(node).get("non_differentiable_outputs") or ()
            differentiable = [value for index, value in enumerate(results) if index not in skipped]
            if len(differentiable) != len(node.outputs):
                raise ModelError(f"it has {len(node.outputs)} outputs, expected {len(differentiable)}")
            for result, old in zip(differentiable, node.outputs, strict=True):
                gradient = ir.Value(name=old.name, type=result.type, shape=result.shape)
                declare(gradient, declared(result))
                old.replace_all_uses_with(gradient, replace_graph_outputs=True)
                graph.inputs.append(gradient)
            graph.outputs[:] = dict.fromkeys((*results, *graph.outputs))
            graph.remove(node, safe=True)
    if nodes:
        infer_model(model)
