"""Expands ONNX's own Gradient operator."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import onnx_ir as ir

from onnx_poolgrad.autodiff.driver import differentiate
from onnx_poolgrad.autodiff.forward import prepare_forward, simplify_forward
from onnx_poolgrad.autodiff.reach import find_dependents, is_differentiable
from onnx_poolgrad.errors import ModelError, UnsupportedError
from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.editing import builder_for, replace
from onnx_poolgrad.graph.nodes import attributes, describe, is_used, op_key, required_inputs, subgraphs
from onnx_poolgrad.graph.shape_inference import infer_model
from onnx_poolgrad.graph.walking import upstream

GRADIENT = ("ai.onnx.preview.training", "Gradient")


def find_gradient_nodes(model: ir.Model) -> list[ir.Node]:
    """Takes a prepared model. If it has any, it is left fit to differentiate."""
    pending = [node for node in model.graph.all_nodes() if op_key(node) == GRADIENT]
    if pending and model.functions:
        prepare_forward(model, model.opset_imports[""])
    for node in pending:
        if node.graph is not model.graph:
            raise UnsupportedError(f"{describe(node)} is inside control flow, where it cannot be expanded")
    if pending:
        simplify_forward(model)
    return pending


def expand_gradient_nodes(model: ir.Model, pending: list[ir.Node]) -> None:
    while pending:
        named = ir.convenience.create_value_mapping(model.graph, include_subgraphs=False)
        # A node names its `y` in an attribute, so the graph's order does not tell which comes first.
        ready = next((node for node in pending if not _waits(node, named)), None)
        if ready is None:
            raise ModelError(f"{describe(pending[0])} differentiates its own result")
        _expand(model, ready, named)
        pending.remove(ready)
        model.graph.sort()
        infer_model(model)


def _find(node: ir.Node, attribute: str, named: Mapping[str, ir.Value]) -> list[ir.Value]:
    names = attributes(node).get(attribute, [])
    names = [names] if isinstance(names, str) else names
    if not names and attribute != "zs":
        raise ModelError(f"{describe(node)} lacks the attribute {attribute}")
    for name in names:
        if name not in named:
            raise ModelError(f"{describe(node)}: {attribute} names {name!r}, which is not in the graph")
    return [named[name] for name in names]


def _waits(node: ir.Node, named: Mapping[str, ir.Value]) -> bool:
    variables = [*_find(node, "xs", named), *_find(node, "zs", named)]
    return any(op_key(other) == GRADIENT for other in _between(variables, _find(node, "y", named)[0]))


def _between(variables: Sequence[ir.Value], y: ir.Value) -> set[ir.Node]:
    """The nodes that compute y once the variables are given."""
    given = set(variables)
    values = upstream({y} - given, lambda node: (x for x in node.inputs if x not in given))
    return {node for value in values if (node := value.producer())}


def _expand(model: ir.Model, node: ir.Node, named: Mapping[str, ir.Value]) -> None:
    xs, zs, (y,) = (_find(node, attribute, named) for attribute in ("xs", "zs", "y"))
    variables = [*xs, *zs]
    if len(node.inputs) != len(variables) or len(node.outputs) > len(xs):
        raise ModelError(
            f"{describe(node)} must have an input for each of xs and zs, and at most an output for each of xs"
        )
    for value in (*xs, y):
        if not is_differentiable(value):
            raise ModelError(f"{describe(node)}: {value.name!r} is {value.dtype}, expected a float type")

    b = builder_for(node, model.opset_imports[""])
    given = required_inputs(node, len(variables))
    if list(given) != variables or not _are_independent(model, variables):
        copies = _copy_forward(b, model, dict(zip(variables, given, strict=True)), y)
        xs, y = [copies[x] for x in xs], copies.get(y, y)
    seed = b.Expand(b.constant_like(1, y), b.shape(y))
    model.graph.extend(b.nodes)

    wrt = {index: xs[index] for index, output in enumerate(node.outputs) if is_used(output)}
    gradients = differentiate(model, {y: seed}, list(wrt.values()))
    b = builder_for(node, b.opset)
    results: list[ir.Value | None] = [None] * len(node.outputs)
    for (index, x), gradient in zip(wrt.items(), gradients, strict=True):
        results[index] = b.zeros(b.shape(x), x) if gradient is None else gradient
    replace(node, b, results)


def _are_independent(model: ir.Model, variables: Sequence[ir.Value]) -> bool:
    dependents = find_dependents(model.graph, variables)
    producers = [producer for value in variables if (producer := value.producer()) is not None]
    return not any(source in dependents for producer in producers for source in producer.inputs)


def _copy_forward(
    b: Builder, model: ir.Model, given: Mapping[ir.Value, ir.Value], y: ir.Value
) -> dict[ir.Value, ir.Value]:
    """Computes y again from other values of its variables. Maps the old values to the new."""
    copies = {variable: b.multi("Identity", value, outputs=1)[0] for variable, value in given.items()}
    between = _between(list(given), y)
    for node in model.graph:
        if node not in between:
            continue
        if subgraphs(node):
            raise UnsupportedError(f"a Gradient node cannot give {describe(node)} other inputs than its own")
        if any(value in copies for value in node.inputs):
            inputs = [value and copies.get(value, value) for value in node.inputs]
            outputs = b.copy(node, *inputs)
            copies |= {old: new for old, new in zip(node.outputs, outputs, strict=True) if old not in given}
    return copies
