"""Writes If, Scan and Loop nodes. A body is built by a builder of its own, and may read outer values."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.editing import discard, each_its_own, needed_for
from onnx_poolgrad.graph.facts import Fact, fact_of
from onnx_poolgrad.graph.known_values import constant_list
from onnx_poolgrad.graph.loops import COUNT_AND_CONDITION
from onnx_poolgrad.graph.names import give_provisional_name, name_provisionally, stem
from onnx_poolgrad.graph.nodes import detach, inner_nodes, optional_input
from onnx_poolgrad.graph.shape_inference import assume, declare


def inner_builder(b: Builder) -> Builder:
    return type(b)(b.opset, b.scope, b.engine)


def body_input(b: Builder, like: ir.Value | Fact) -> ir.Value:
    value = ir.Value()
    if isinstance(like, ir.Value) and like.is_graph_input():
        value.meta.update(like.meta)  # such as which of its sizes may be broadcast
    give_provisional_name(value, f"{b.scope}/input")
    return _described(value, like)


def loop_inputs(b: Builder) -> list[ir.Value]:
    return [body_input(b, fact) for fact in COUNT_AND_CONDITION]


def as_body(b: Builder, inputs: Sequence[ir.Value], results: Sequence[ir.Value]) -> ir.Graph:
    """Takes the nodes that the results need from an inner builder, which is then spent."""
    outputs = each_its_own(b, results)
    body = ir.Graph(inputs, outputs, nodes=needed_for(b.nodes, outputs), name="body")
    discard(b)
    return body


def control_flow(
    b: Builder,
    op_type: str,
    inputs: Sequence[ir.Value | None],
    outputs: Sequence[ir.Value | Fact],
    **attributes: Any,
) -> list[ir.Value]:
    """Adds a node with bodies, whose outputs are like the given ones."""
    given = ir.convenience.convert_attributes(attributes)
    node = ir.Node("", op_type, inputs, given, num_outputs=len(outputs))
    name_provisionally(node, b.scope)
    b.nodes.append(node)
    return [_described(output, like) for output, like in zip(node.outputs, outputs, strict=True)]


def replay(b: Builder, body: ir.Graph, inputs: Sequence[ir.Value]) -> list[ir.Value]:
    """Copies a body's nodes into the builder, to run on these inputs. Returns its outputs."""
    copies: dict[ir.Value, ir.Value] = dict(zip(body.inputs, inputs, strict=True))
    b.nodes.extend(_copied_nodes(body, copies))
    return [copies.get(output, output) for output in body.outputs]


def taken_branch(b: Builder, node: ir.Node) -> list[ir.Value] | None:
    """An If's results, if its condition is known before the graph runs."""
    if not (condition := constant_list(optional_input(node, 0))):
        return None
    results = replay(b, node.attributes["then_branch" if condition[0] else "else_branch"].as_graph(), [])
    for inner in inner_nodes(node):
        detach(inner)
    return results


def _described(value: ir.Value, like: ir.Value | Fact) -> ir.Value:
    if isinstance(like, ir.Value):
        value.type, like = like.type, fact_of(like)
    declare(value, Fact())
    assume(value, like)
    return value


def _copy_of(value: ir.Value, copies: dict[ir.Value, ir.Value]) -> ir.Value:
    copy = copies[value] = ir.Value(name="", type=value.type, shape=value.shape)
    copy.meta.update(value.meta)
    if value.name:
        give_provisional_name(copy, stem(value))
    return copy


def _copied_nodes(graph: ir.Graph, copies: dict[ir.Value, ir.Value]) -> list[ir.Node]:
    stored = Builder(1, graph.name or "")
    for value in graph.initializers.values():
        if value not in copies and value.const_value is not None:
            copies[value] = stored.constant(value.const_value.numpy())
    nodes = stored.nodes
    for node in graph:
        attributes = [
            ir.AttrGraph(name, _copied_graph(given.as_graph(), copies))
            if given.type == ir.AttributeType.GRAPH
            else given
            for name, given in node.attributes.items()
        ]
        copy = ir.Node(
            node.domain,
            node.op_type,
            [value and copies.get(value, value) for value in node.inputs],
            attributes,
            overload=node.overload,
            outputs=[_copy_of(output, copies) for output in node.outputs],
            metadata_props=dict(node.metadata_props),
        )
        copy.meta.update(node.meta)
        give_provisional_name(copy, stem(node) or node.op_type)
        nodes.append(copy)
    return nodes


def _copied_graph(graph: ir.Graph, copies: dict[ir.Value, ir.Value]) -> ir.Graph:
    inputs = [_copy_of(value, copies) for value in graph.inputs]
    nodes = _copied_nodes(graph, copies)
    return ir.Graph(inputs, [copies.get(y, y) for y in graph.outputs], nodes=nodes, name=graph.name)
