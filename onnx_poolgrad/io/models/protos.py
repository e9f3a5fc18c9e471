"""Walks a ModelProto without recursion."""

from __future__ import annotations

from collections.abc import Iterator

import onnx

Body = onnx.GraphProto | onnx.FunctionProto


def subgraph_protos(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def nested_bodies(root: Body) -> list[tuple[Body, int]]:
    """A graph or function and the graphs in it, each with its depth."""
    found: list[tuple[Body, int]] = [(root, 0)]
    for body, depth in found:
        found.extend((graph, depth + 1) for node in body.node for graph in subgraph_protos(node))
    return found


def all_bodies(model: onnx.ModelProto) -> list[Body]:
    roots: list[Body] = [model.graph, *model.functions]
    return [body for root in roots for body, _ in nested_bodies(root)]


def describe_proto(node: onnx.NodeProto) -> str:
    return f"{node.op_type} node {node.name or next(iter(node.output), '')!r}"
