"""Builds a rule's form once for each signature, and copies it for the other nodes of that signature."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import onnx_ir as ir

from onnx_poolgrad.graph import known_values
from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.editing import Replacement, Rule, discard, needed_for
from onnx_poolgrad.graph.facts import Dim, Fact, fact_of
from onnx_poolgrad.graph.names import name_provisionally, stem
from onnx_poolgrad.graph.node_signatures import MOST_REMEMBERED, renamed, signature
from onnx_poolgrad.graph.nodes import is_used, subgraphs, transposition
from onnx_poolgrad.graph.shape_inference import assume, declare


class _Step(NamedTuple):
    """A node whose inputs are places in the list of values so far."""

    domain: str
    op_type: str
    inputs: list[int]
    attributes: list[ir.Attr]
    facts: list[Fact]
    scope: str


_Form = tuple[list[_Step | known_values.Array], list[int]]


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
                forms[key] = _recorded(
                    scratch, node, [outputs] if isinstance(outputs, ir.Value) else outputs, aliases
                )
            finally:
                discard(scratch)
        return _copied(b, node, forms[key], {alias: symbol for symbol, alias in aliases.items()})

    return apply


def _recorded(
    b: Builder, node: ir.Node, outputs: Sequence[ir.Value | None], aliases: dict[Dim, Dim]
) -> _Form:
    places: dict[ir.Value | None, int] = {value: index for index, value in enumerate([None, *node.inputs])}
    count, steps = 1 + len(node.inputs), list[_Step | known_values.Array]()
    for made in needed_for(b.nodes, outputs):
        if made.op_type == "Constant":
            steps.append(made.attributes["value"].as_tensor().numpy())
        else:
            inputs, scope = [places[value] for value in made.inputs], stem(made).rpartition("/")[0]
            facts = [renamed(fact_of(output), aliases) for output in made.outputs]
            steps.append(
                _Step(made.domain, made.op_type, inputs, list(made.attributes.values()), facts, scope)
            )
        places.update((output, count + index) for index, output in enumerate(made.outputs))
        count += len(made.outputs)
    return steps, [places[value] for value in outputs]


def _copied(b: Builder, node: ir.Node, form: _Form, symbols: dict[Dim, Dim]) -> Replacement:
    values = [None, *node.inputs]
    for step in form[0]:
        if not isinstance(step, _Step):
            values.append(b.constant(step))
            continue
        inputs = [values[index] for index in step.inputs]
        made = ir.Node(step.domain, step.op_type, inputs, step.attributes, num_outputs=len(step.facts))
        name_provisionally(made, b.scope + step.scope)
        for output, fact in zip(made.outputs, step.facts, strict=True):
            declare(output, Fact())
            assume(output, renamed(fact, symbols))
        if step.facts[0].dtype == ir.DataType.INT64:
            known_values.track(made)
        b.nodes.append(made)
        values.extend(made.outputs)
    return [values[index] for index in form[1]]
