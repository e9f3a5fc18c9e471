"""Builds a rule's form once for each signature, and copies it for the other nodes of that signature."""

from __future__ import annotations

import functools
from collections.abc import Hashable

import onnx_ir as ir

from onnx_poolgrad.graph import known_values
from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.editing import Replacement, Rule, discard, listed, needed_for
from onnx_poolgrad.graph.facts import Dim, Fact, fact_of
from onnx_poolgrad.graph.names import name_provisionally, stem
from onnx_poolgrad.graph.node_signatures import MOST_REMEMBERED, renamed, signature
from onnx_poolgrad.graph.nodes import is_used, subgraphs, transposition
from onnx_poolgrad.graph.shape_inference import assume, declare

_Form = tuple[ir.Graph, list[bool], dict[Dim, Dim]]
"""A copy of the first node's form, which of its outputs that gives, and the aliases of its symbols."""


@functools.cache
def reusing(rule: Rule) -> Rule:
    """For a rule that looks at nothing but its node: not at producers, readers or subgraphs."""
    forms: dict[Hashable, _Form] = {}

    def apply(b: Builder, node: ir.Node) -> Replacement | None:
        aliases: dict[Dim, Dim] = {}
        # The builder looks through a Transpose, so the form would read values that are not the node's.
        transposed = any(x is not None and transposition(x) for x in node.inputs)
        if transposed or (own := signature(node, b.opset, aliases)) is None:
            return rule(b, node)
        roles = tuple((node.inputs.index(x), x is not None and x.is_graph_input()) for x in node.inputs)
        key = own, b.engine.name, roles, tuple(map(is_used, node.outputs))
        if key not in forms:
            # Even the first node gets a copy, so that the result does not depend on what was built before.
            scratch = Builder(b.opset, engine=b.engine)
            try:
                if (outputs := rule(scratch, node)) is None:
                    return None
                if any(map(subgraphs, scratch.nodes)):  # No two nodes can share a body.
                    return rule(b, node)
                if len(forms) >= MOST_REMEMBERED:
                    forms.clear()
                given = listed(outputs)
                inputs, results = (list(filter(None, values)) for values in (node.inputs, given))
                view = ir.GraphView(inputs, results, nodes=needed_for(scratch.nodes, results))
                forms[key] = view.clone(), list(map(bool, given)), aliases
                for x in forms[key][0].inputs:
                    x.const_value = None  # It would outlive its model.
            finally:
                discard(scratch)
        return _copied(b, node, forms[key], aliases)

    return apply


def _copied(b: Builder, node: ir.Node, form: _Form, aliases: dict[Dim, Dim]) -> Replacement:
    graph, gives, first_aliases = form
    symbols = dict(zip(first_aliases, aliases, strict=True))
    copies = dict(zip(graph.inputs, filter(None, node.inputs), strict=True))
    for step in graph:
        if step.op_type == "Constant":
            copies[step.outputs[0]] = b.constant(step.attributes["value"].value.numpy())
            continue
        inputs, given = [x and copies[x] for x in step.inputs], list(step.attributes.data.values())
        made = ir.Node(step.domain, step.op_type, inputs, given, num_outputs=len(step.outputs))
        name_provisionally(made, b.scope + stem(step).rpartition("/")[0])
        for first, output in zip(step.outputs, made.outputs, strict=True):
            declare(output, Fact())
            assume(output, renamed(fact_of(first), symbols))
            copies[first] = output
        if made.outputs[0].dtype == ir.DataType.INT64:
            known_values.track(made)
        b.nodes.append(made)
    results = iter(graph.outputs)
    return [copies[next(results)] if is_given else None for is_given in gives]
