"""Walks along a graph's edges: what a value comes from, and where it goes."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator

import onnx_ir as ir

from onnx_poolgrad.graph import traits
from onnx_poolgrad.graph.nodes import captured

Sources = Callable[[ir.Node], Iterable[ir.Value | None]]
"""The values that a walk counts as a node's inputs."""


def reads_items(node: ir.Node, index: int) -> bool:
    """Whether the node takes more from this input than its shape or type."""
    return node.op_type not in traits.SHAPE_ONLY and (node.op_type, index) != ("CastLike", 1)


def all_inputs(node: ir.Node) -> list[ir.Value]:
    """With the outer values that its subgraphs read."""
    return [*filter(None, node.inputs), *captured(node)]


def item_inputs(node: ir.Node) -> list[ir.Value]:
    """`all_inputs`, without those of which it takes only the shape or type."""
    return [x for index, x in enumerate(node.inputs) if x and reads_items(node, index)] + captured(node)


def upstream(values: Iterable[ir.Value], sources: Sources = all_inputs) -> list[ir.Value]:
    """The values and all that they are computed from, the nearest first."""
    found = list(dict.fromkeys(values))
    seen = set(found)
    for value in found:
        for source in sources(node) if (node := value.producer()) else ():
            if source is not None and source not in seen:
                seen.add(source)
                found.append(source)
    return found


def downstream(
    nodes: Iterable[ir.Node], values: Iterable[ir.Value], sources: Sources = all_inputs
) -> set[ir.Value]:
    """The values and all that these sorted nodes compute from them."""
    found = set(values)
    for node in nodes:
        if not found.isdisjoint(sources(node)):
            found.update(node.outputs)
    return found


def uses_past(
    uses: Iterable[tuple[ir.Node, int]], passes: Callable[[ir.Node, int], object]
) -> Iterator[tuple[ir.Node, int]]:
    """Where the items end up, the nearest first: a use that `passes` gives way to those of its results."""
    pending, seen = list(uses), set()
    for node, index in pending:
        if not reads_items(node, index):
            continue
        if not passes(node, index):
            yield node, index
        elif node not in seen:
            seen.add(node)
            pending.extend(use for output in node.outputs for use in output.uses())


def leads_to(value: ir.Value, op_type: str, passed: Collection[str]) -> bool:
    """Whether such a node reads the value, perhaps after some of the `passed` types."""
    return any(
        node.op_type == op_type for node, _ in uses_past(value.uses(), lambda n, _: n.op_type in passed)
    )
