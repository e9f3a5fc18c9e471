"""The backward sweep."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import onnx_ir as ir

from onnx_poolgrad.autodiff.batch_norms import spell_out_batch_norms
from onnx_poolgrad.autodiff.broadcasting import unbroadcast
from onnx_poolgrad.autodiff.detaching import refuse_doubts
from onnx_poolgrad.autodiff.finite_gradients import mark_finite_gradients
from onnx_poolgrad.autodiff.forward import simplify_forward
from onnx_poolgrad.autodiff.fused_nodes import expand_defined_nodes, open_recurrent_layers
from onnx_poolgrad.autodiff.held_draws import hold_draws
from onnx_poolgrad.autodiff.quantized import gradient_type
from onnx_poolgrad.autodiff.reach import Source, find_dependents, sources
from onnx_poolgrad.autodiff.registry import Backward, entry_for
from onnx_poolgrad.autodiff.shared_sizes import mark_shared_sizes
from onnx_poolgrad.autodiff.sums import added, is_sequence
from onnx_poolgrad.errors import ModelError, UnsupportedError
from onnx_poolgrad.graph.builder import Builder, WeightKeepingBuilder
from onnx_poolgrad.graph.domains import DOMAIN, DOMAIN_VERSION
from onnx_poolgrad.graph.editing import Refusals, discard, each_its_own, needed_for
from onnx_poolgrad.graph.facts import fact_of, may_equal
from onnx_poolgrad.graph.names import stem
from onnx_poolgrad.graph.nodes import captured, label
from onnx_poolgrad.graph.shape_inference import declare, declared
from onnx_poolgrad.graph.tidying import forget_unproven_sizes


def differentiate(
    model: ir.Model, seeds: Mapping[ir.Value, ir.Value], wrt: Sequence[ir.Value]
) -> list[ir.Value | None]:
    """Appends to a prepared model the nodes that give the gradient of each `wrt`; None where none flows.

    `seeds` maps a value to its incoming gradient, of the same type and shape. Each result is a new value of
    its own, free to be named. Forward nodes may change their form or gain outputs, but these values stay.
    """
    simplify_forward(model)
    expand_defined_nodes(model, {*seeds, *wrt})
    spell_out_batch_norms(model, {*seeds, *wrt})
    forget_unproven_sizes(model.graph, seeds.values())
    for seed in seeds.values():
        declare(seed, declared(seed))
    open_recurrent_layers(model, seeds, wrt)
    hold_draws(model.graph, model.opset_imports[""])
    mark_shared_sizes(model.graph, seeds.values())
    b = WeightKeepingBuilder(model.opset_imports[""])
    try:
        gradients = sweep(b, list(model.graph), seeds, wrt, "cannot differentiate the model")
        own = iter(each_its_own(b, list(filter(None, gradients))))
        results = [gradient and next(own) for gradient in gradients]
        model.graph.extend(needed_for(b.nodes, results))
    finally:
        discard(b)
    mark_finite_gradients(model.graph)
    for domain in {node.domain for node in model.graph.all_nodes()} - {""}:
        model.opset_imports.setdefault(domain, DOMAIN_VERSION if domain == DOMAIN else 1)
    return results


def sweep(
    b: Builder,
    nodes: Sequence[ir.Node],
    seeds: Mapping[ir.Value, ir.Value],
    wrt: Sequence[ir.Value],
    failure: str,
) -> list[ir.Value | None]:
    """Walks sorted nodes backwards. `failure` heads the list of those that are refused."""
    dependents = find_dependents(nodes, wrt)
    totals = {value: _fitted(b, seed, value) for value, seed in seeds.items() if value in dependents}
    passed, refusals = [], Refusals()
    for node in reversed(nodes):
        if not any(output in totals for output in node.outputs):
            continue
        targets = [(index, value) for index, value in sources(node) if value in dependents]
        if not targets:
            continue
        passed.append(node)
        b.scope = f"{stem(node) or label(node)}_grad"
        gradients = None
        with refusals.about(node):
            gradients = _apply_rule(b, node, totals, targets)
        if gradients is None:
            # Stand-ins carry the sweep on, so that one error can name all that is in the way.
            gradients = [gradient_stand_in(value) for _, value in targets]
        for (_, value), gradient in zip(targets, gradients, strict=True):
            if value in totals and not isinstance(value.type, ir.OptionalType):
                gradient = b.shaped_like(added(b, totals[value], gradient), value)
            totals[value] = gradient
    refuse_doubts(passed)
    refusals.raise_any(failure)
    return [totals.get(value) for value in wrt]


def gradient_stand_in(value: ir.Value) -> ir.Value:
    """A value of the type and shape of this one's gradient, of whose contents nothing is known."""
    twin = ir.Value(name=value.name, type=value.type, shape=value.shape)
    if (dtype := gradient_type(value)) is not None and dtype != value.dtype:
        twin.type = ir.TensorType(dtype)
    return twin


def _apply_rule(
    b: Builder, node: ir.Node, totals: Mapping[ir.Value, ir.Value], targets: Sequence[Source]
) -> list[ir.Value]:
    if (entry := entry_for(node)) is None:
        raise UnsupportedError("it has no gradient rule")
    for value in (*node.outputs, *(value for _, value in targets)):
        if isinstance(value.type, ir.OptionalType) or (is_sequence(value) and not entry.sequences):
            raise UnsupportedError(
                f"its rule takes only tensors, and {value.name!r} is a sequence or optional"
            )
    for output in () if entry.all_outputs else node.outputs[1:]:
        if output in totals:
            raise UnsupportedError(f"gradients do not pass through its output {output.name!r}")
    indices = {index for index, _ in targets}
    wanted = [index in indices for index in range(len(node.inputs) + len(captured(node)))]
    built = entry.rule(b, Backward(node, [totals.get(output) for output in node.outputs], wanted))
    results = dict(enumerate(built if isinstance(built, list | tuple) else [built]))
    gradients = []
    for index, value in targets:
        gradient = results.get(index)
        if not isinstance(gradient, ir.Value):
            raise UnsupportedError(f"its rule gives no gradient for the input {value.name!r}")
        gradients.append(_fitted(b, unbroadcast(b, gradient, value) if entry.broadcasts else gradient, value))
    return gradients


def _fitted(b: Builder, gradient: ir.Value, value: ir.Value) -> ir.Value:
    """Checks a gradient against its value, whose type and shape it then takes."""
    got, expected = fact_of(gradient), fact_of(value)._replace(dtype=gradient_type(value))
    if got.dtype is not None and expected.dtype is not None and got.dtype != expected.dtype:
        raise ModelError(f"the gradient of {value.name!r} is {got.dtype}, expected {expected.dtype}")
    if not may_equal(got.dims, expected.dims):
        raise ModelError(f"the gradient of {value.name!r} has shape {got.dims}, expected {expected.dims}")
    return b.shaped_like(gradient, value)
