"""Cuts a part out of a model."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import onnx_ir as ir

from onnx_poolgrad.graph.nodes import is_used
from onnx_poolgrad.graph.tidying import remove_unused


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
    part = model.clone()
    graph, values = part.graph, named_values(part.graph)
    graph.outputs[:] = [values[name] for name in outputs]
    for name in given:
        inner = values[name]
        graph.inputs.append(ir.Value(name=name, type=inner.type, shape=inner.shape))
        inner.replace_all_uses_with(graph.inputs[-1])
    remove_unused(graph)
    graph.inputs[:] = [value for value in graph.inputs if is_used(value) or value.name in kept]
    remove_unused(graph)
    return part
