"""Walks a model and hands each foreign pooling node to its dialect's reader."""

from __future__ import annotations

import functools

import onnx_ir as ir

from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.editing import Refusals, Replacement, Rule, expand, listed
from onnx_poolgrad.graph.nodes import is_used, subgraphs
from onnx_poolgrad.graph.shape_inference import refresh
from onnx_poolgrad.rewrites.read.dialects import aten, ort_training, tensorflow
from onnx_poolgrad.rewrites.read.dialects.input_shapes import InputShapes, StatedShapes


def is_foreign(node: ir.Node) -> bool:
    """Whether this is another tool's pooling node, forward or backward, that a dialect reads."""
    return bool(aten.rule_for(node) or tensorflow.rule_for(node)) or ort_training.is_pool_gradient(node)


def read_dialects(model: ir.Model, x_shapes: StatedShapes, refusals: Refusals) -> None:
    """Replaces each foreign pooling node of a prepared model, which must then be sorted again."""
    foreign = list(filter(is_foreign, model.graph.all_nodes()))
    downstream = _downstream(model.graph, set(foreign))
    shapes = InputShapes(model.graph, foreign, downstream, x_shapes)
    released: list[ir.Value | None] = []

    def rule_for(node: ir.Node) -> Rule | None:
        if is_foreign(node):
            released.extend(node.inputs[1:])
            with_shapes = functools.partial(ort_training.read_pool_gradient, shapes)
            return functools.partial(_read, aten.rule_for(node) or tensorflow.rule_for(node) or with_shapes)
        if node in downstream:
            # Inference stopped at each foreign node, and the next one may need to know its inputs.
            refresh(node, model)
            shapes.pools.add(node)  # for the gradient nodes still to come
        return None

    if foreign:
        expand(model.graph, model.opset_imports[""], rule_for, refusals)
    _drop_unused_indices(released)


def _read(rule: Rule, b: Builder, node: ir.Node) -> Replacement | None:
    outputs = rule(b, node)
    # Only its rank was known, and the symbols made up for that would displace the new ones.
    for old, new in zip(node.outputs, listed(outputs or ()), strict=False):
        if new is not None and new.shape is not None:
            old.shape = None
    return outputs


def _downstream(graph: ir.Graph, reached: set[ir.Node]) -> set[ir.Node]:
    """Adds to `reached` all nodes that depend on one in it, or hold a subgraph that does."""
    for node in graph:
        sources = [value.producer() for value in node.inputs if value is not None]
        for body in subgraphs(node):
            _downstream(body, reached)
            sources += [*body, *(value.producer() for value in body.outputs)]
        if not reached.isdisjoint(sources):
            reached.add(node)
    return reached


def _drop_unused_indices(released: list[ir.Value | None]) -> None:
    """A MaxPool that writes Indices is many times slower, whether or not they are read."""
    for value in released:
        node = None if value is None or is_used(value) else value.producer()
        if node is None or node.graph is None or node.domain:
            continue
        if node.op_type == "MaxPool" and value is not node.outputs[0]:
            node.resize_outputs(1)
            node.attributes.pop("storage_order", None)
        elif node.op_type in ("Identity", "Mod", "Squeeze"):
            released.extend(node.inputs[:1])
            node.graph.remove(node, safe=True)
