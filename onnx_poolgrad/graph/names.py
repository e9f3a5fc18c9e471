"""Names for new nodes and values: unique at once, and the same on every run once settled."""

from __future__ import annotations

import collections
import itertools
import re

import onnx_ir as ir

from onnx_poolgrad.graph.nodes import all_graphs, subgraphs

_PROVISIONAL = "onnx_poolgrad.provisional"
_SERIAL = re.compile(r"#\d+")
_serials = itertools.count()


def name_provisionally(node: ir.Node, scope: str) -> None:
    """The scope may itself be a provisional name, whose serial number differs from run to run."""
    stem = f"{_SERIAL.sub('', scope)}/{node.op_type}" if scope else node.op_type
    items: list[ir.Node | ir.Value] = [node, *node.outputs]
    for item in items:
        give_provisional_name(item, stem)


def give_provisional_name(item: ir.Node | ir.Value, stem: str) -> None:
    item.name = item.meta[_PROVISIONAL] = f"{stem}#{next(_serials)}"


def is_provisional(item: ir.Node | ir.Value) -> bool:
    """Whether a builder chose the name, and nobody has given another since."""
    return item.name is not None and item.meta.get(_PROVISIONAL) == item.name


def stem(item: ir.Node | ir.Value) -> str:
    name = item.name or ""
    return name.rpartition("#")[0] if is_provisional(item) else name


def settle_names(root: ir.Graph) -> None:
    """Numbers the provisional names in graph order, and makes repeated ones unique. Others are kept."""
    graphs = all_graphs(root)
    for graph in graphs:
        _make_unique(list(graph), fixed=set())
    declared = [value for graph in graphs for value in (*graph.inputs, *graph.initializers.values())]
    results = [output for graph in graphs for node in graph for output in node.outputs if output.name != ""]
    # Sibling branches may share a name, so only a clash with an enclosing graph forces a new one.
    taken = {stem(value) for value in (*declared, *results) if not is_provisional(value)}
    results += [value for graph in graphs[1:] for value in graph.inputs]
    _make_unique([value for value in results if is_provisional(value)], fixed=taken)
    _rename_shadowed(root, collections.ChainMap(), taken | {value.name or "" for value in results})


def _make_unique(items: list[ir.Node] | list[ir.Value], fixed: set[str]) -> None:
    taken = fixed | {stem(item) for item in items if not is_provisional(item)}
    seen: set[str] = set()
    counts: collections.Counter[str] = collections.Counter()
    for item in items:
        base = stem(item)
        if is_provisional(item) or (base and base in seen):
            name = base
            while name in taken:
                counts[base] += 1
                name = f"{base}_{counts[base]}"
            item.name = name
            taken.add(name)
        seen.add(item.name or "")


def _rename_shadowed(graph: ir.Graph, outer: collections.ChainMap[str, ir.Value], taken: set[str]) -> None:
    visible = outer.new_child()
    results = (output for node in graph for output in node.outputs)
    for value in (*graph.inputs, *graph.initializers.values(), *graph.outputs, *results):
        if value.name and visible.setdefault(value.name, value) is not value:
            value.name = next(name for n in itertools.count(1) if (name := f"{value.name}_{n}") not in taken)
            taken.add(value.name)
            visible[value.name] = value
    for node in graph:
        for body in subgraphs(node):
            _rename_shadowed(body, visible, taken)
