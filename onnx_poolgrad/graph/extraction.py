"""Cuts a part out of a model."""

from __future__ import annotations

import copy
from collections.abc import Collection, Iterable, Sequence

import onnx_ir as ir

from onnx_poolgrad.graph.tidying import remove_unused
from onnx_poolgrad.graph.walking import all_inputs, upstream


def named_values(graph: ir.Graph) -> dict[str, ir.Value]:
    """A graph's own values, without those of its subgraphs."""
    results = (output for node in graph for output in node.outputs)
    return {v.name: v for v in (*graph.inputs, *graph.initializers.values(), *results) if v.name}


def extract(
    model: ir.Model, outputs: Sequence[str], given: Collection[str] = (), kept: Collection[str] = ()
) -> ir.Model:
    """A copy that computes only `outputs`. It shares the model's tensors.

    The `given` inner values become inputs. Inputs that nothing reads are dropped, except those `kept`.
    """
    graph, values = model.graph, named_values(model.graph)
    results, cuts = [values[name] for name in outputs], dict.fromkeys(values[name] for name in given)
    needed = upstream(results, lambda node: [x for x in all_inputs(node) if x not in cuts])
    makers = {value.producer() for value in needed}
    nodes = [node for node in graph if node in makers]
    read = {*needed, *(x for node in nodes for x in all_inputs(node)), *(values.get(name) for name in kept)}
    view = ir.GraphView(
        [value for value in (*graph.inputs, *cuts) if value in read],
        results,
        nodes=nodes,
        initializers=[value for value in graph.initializers.values() if value in read],
        doc_string=graph.doc_string,
        opset_imports=graph.opset_imports,
        name=graph.name,
        metadata_props=graph.metadata_props,
    )
    view.meta.update(graph.meta)
    shell = copy.copy(model)
    shell.graph = view  # type: ignore[assignment]  # Cloning a view copies only the nodes in it.
    part = shell.clone()
    drop_empty_stores([*nodes, *read, *(y for node in nodes for y in node.outputs)])
    # A given value's node may stay for another of its outputs.
    inputs = {value.name: value for value in part.graph.inputs}
    for value in (y for node in part.graph for y in node.outputs if y.name in inputs):
        value.replace_all_uses_with(inputs[value.name])
    remove_unused(part.graph)
    return part


def drop_empty_stores(owners: Iterable[ir.Node | ir.Value | None]) -> None:
    """A mere look makes one, as in cloning, and in a large graph they take much memory."""
    for each in owners:
        for store in ("_metadata", "_metadata_props"):
            if not getattr(each, store, True):
                setattr(each, store, None)
