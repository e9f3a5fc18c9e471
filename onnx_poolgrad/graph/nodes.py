"""Small questions about nodes and values."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import onnx_ir as ir

from onnx_poolgrad.errors import ModelError, UnsupportedError

OpKey = tuple[str, str]
"""An operator's domain and type."""

_GRAPH_TYPES = (ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS)


def op_key(node: ir.Node) -> OpKey:
    return node.domain, node.op_type


def op_name(node: ir.Node) -> str:
    return f"{node.domain}::{node.op_type}" if node.domain else node.op_type


def label(node: ir.Node) -> str:
    """The node's name or, as many have none, its first output's."""
    return node.name or next((output.name for output in node.outputs if output.name), "")


def describe(node: ir.Node) -> str:
    return f"{node.op_type} node {label(node)!r}"


def attributes(node: ir.Node) -> dict[str, Any]:
    """The node's attributes as plain Python values."""
    return {name: attribute.value for name, attribute in node.attributes.data.items()}


def optional_input(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def required_inputs(node: ir.Node, count: int) -> tuple[ir.Value, ...]:
    """The first `count` inputs, none of which may be absent."""
    present = tuple(value for value in node.inputs[:count] if value is not None)
    if len(present) < count:
        raise ModelError(f"{describe(node)} has {len(present)} of its {count} required inputs")
    return present


def detach(node: ir.Node) -> None:
    """Makes the node read nothing, so that it counts as nobody's consumer."""
    for index in range(len(node.inputs)):
        node.replace_input_with(index, None)


def sort(graph: ir.Graph) -> None:
    """Graph.sort, which is slow, if the graph needs it."""
    if not _is_sorted(graph, {None}):
        graph.sort()


def _is_sorted(graph: ir.Graph, seen: set[ir.Node | None]) -> bool:
    for node in graph:
        if any(value.producer() not in seen for value in node.inputs if value is not None):
            return False
        if not all(_is_sorted(body, seen) for body in subgraphs(node)):
            return False
        seen.add(node)
    return True


def transposition(value: ir.Value) -> tuple[ir.Value, list[int]] | None:
    """The source and the order of axes, if the value is a Transpose that names one."""
    node = value.producer()
    if node is None or node.op_type != "Transpose" or node.domain or "perm" not in node.attributes:
        return None
    source, order = optional_input(node, 0), list(node.attributes["perm"].as_ints())
    return (source, order) if source is not None and sorted(order) == list(range(len(order))) else None


def is_absent(value: ir.Value) -> bool:
    """Our operators have no optional inputs or outputs; an empty vector stands for one that is left out."""
    return value.shape == [0]


def is_used(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()


def output_is_used(node: ir.Node, index: int) -> bool:
    return index < len(node.outputs) and is_used(node.outputs[index])


def rank_of(value: ir.Value) -> int:
    if value.shape is None:
        raise UnsupportedError(f"the rank of {value.name!r} is unknown; declare its shape in the model")
    return len(value.shape)


def dtype_of(value: ir.Value) -> ir.DataType:
    if value.dtype is None:
        raise UnsupportedError(f"the type of {value.name!r} is unknown; declare it in the model")
    return value.dtype


def tensor_of(value: ir.Value) -> ir.TensorProtocol:
    """What an initializer holds."""
    assert value.const_value is not None
    return value.const_value


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    found: list[ir.Graph] = []
    for attribute in node.attributes.data.values():
        if attribute.type in _GRAPH_TYPES and not attribute.is_ref():
            found += [attribute.value] if attribute.type == ir.AttributeType.GRAPH else attribute.value
    return found


def inner_nodes(node: ir.Node) -> list[ir.Node]:
    """Those of its subgraphs, however deep."""
    return [inner for body in subgraphs(node) for inner in body.all_nodes()]


def all_graphs(graph: ir.Graph) -> list[ir.Graph]:
    """A graph and those nested in it, each before its children."""
    graphs = [graph]
    for current in graphs:
        for node in current:
            graphs.extend(subgraphs(node))
    return graphs


def scopes(graph: ir.Graph, outer: tuple[ir.Graph, ...] = ()) -> dict[ir.Graph | None, tuple[ir.Graph, ...]]:
    """For a graph and each one nested in it, those whose values its nodes can read, the nearest first."""
    found: dict[ir.Graph | None, tuple[ir.Graph, ...]] = {graph: (graph, *outer)}
    for body in (body for node in graph for body in subgraphs(node)):
        found |= scopes(body, found[graph])
    return found


def captured(node: ir.Node) -> list[ir.Value]:
    """The outer values that the node's subgraphs read, each once."""
    if not (graphs := [graph for body in subgraphs(node) for graph in all_graphs(body)]):
        return []
    read = [x for graph in graphs for inner in graph for x in inner.inputs if x is not None]
    read += [y for graph in graphs for y in graph.outputs]
    own = {x for graph in graphs for x in (*graph.inputs, *graph.initializers.values())}
    own.update(y for graph in graphs for inner in graph for y in inner.outputs)
    return [value for value in dict.fromkeys(read) if value not in own]


def model_nodes(model: ir.Model) -> Iterator[ir.Node]:
    """Every node of a model, in its subgraphs and functions too."""
    for root in (model.graph, *(function.graph for function in model.functions.values())):
        for graph in all_graphs(root):
            yield from graph
