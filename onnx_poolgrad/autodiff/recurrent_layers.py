"""Has the recurrent layers that a gradient passes keep their gates, so that none runs twice."""

from __future__ import annotations

from collections.abc import Collection

import onnx_ir as ir

from onnx_poolgrad.autodiff.fused_nodes import put_definition_in_place
from onnx_poolgrad.autodiff.reach import find_dependents, find_reached
from onnx_poolgrad.autodiff.registry import RULES, Forward
from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.nodes import op_key
from onnx_poolgrad.operators.recurrent.layers import LAYERS, recurrent_layer


def as_recurrences(b: Builder, n: Forward) -> list[ir.Value]:
    return recurrent_layer(b, n.node.op_type, n.inputs, n.attributes)


def open_recurrent_layers(model: ir.Model, ends: Collection[ir.Value], wrt: Collection[ir.Value]) -> None:
    graph = model.graph
    layers = [n for n in graph if not n.domain and n.op_type in LAYERS and not RULES[op_key(n)].is_users]
    passed = find_dependents(graph, wrt) & find_reached(graph, ends) if layers else set()
    for node in layers:
        if not passed.isdisjoint(node.outputs):
            put_definition_in_place(model, node, as_recurrences, {*ends, *wrt})
