"""Gives each node of a gradient graph the form that one target and one engine can run."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import onnx_ir as ir

from onnx_poolgrad.builder import Builder
from onnx_poolgrad.engines import ENGINES
from onnx_poolgrad.graph.editing import Refusals, Replacement, Rule, expand
from onnx_poolgrad.graph.shape_inference import refresh
from onnx_poolgrad.graph.tidying import (
    Unused,
    forget_unproven_sizes,
    import_used_domains,
    remove_unused,
    tidy,
)
from onnx_poolgrad.operators.pooling.pairs import join_max_pools
from onnx_poolgrad.operators.pooling.stock_pools import explicit_pool, warn_of_changed_pools
from onnx_poolgrad.operators.pooling.winners import share_winners
from onnx_poolgrad.rewrites.blockers import refuse_unknown_nodes
from onnx_poolgrad.rewrites.lowering import lowerings
from onnx_poolgrad.rewrites.options import RewriteOptions
from onnx_poolgrad.rewrites.targets.engine_forms import engine_form, refuse_lacking_types
from onnx_poolgrad.rewrites.targets.extensions import write_python_calls
from onnx_poolgrad.rewrites.targets.functions import add_fallbacks
from onnx_poolgrad.rewrites.targets.half_types import widened_form
from onnx_poolgrad.schemas import DOMAIN, FORMAT_KEY, FORMAT_VERSION, GRAD_SUFFIX, SCHEMAS

Forms = Callable[[ir.Node], Rule | None]
"""Names the rule that may have another form for a node."""


def compile_model(model: ir.Model, options: RewriteOptions, refusals: Refusals, spared: Unused = ()) -> None:
    """Takes an inferred, sorted model, and leaves it fit to write."""
    graph, engine, is_standard = model.graph, ENGINES[options.engine], options.target == "standard"
    remove_unused(graph, spared)
    if not options.only_pooling and not options.is_users_net:
        refuse_unknown_nodes(model, is_standard, refusals)
    warn_of_changed_pools(graph)
    if not is_standard:
        join_max_pools(graph, model.opset_imports[""])
    _apply_forms(model, options, refusals)
    refuse_lacking_types(graph, engine, refusals)
    # A file of ours has been through this, and a fresh inference confirms less than its rules knew.
    if FORMAT_KEY not in model.metadata_props:
        _forget_unproven_sizes(graph)
    if options.target == "custom":
        add_fallbacks(model, _compile_fallback)
    elif options.target == "extensions":
        write_python_calls(model, refusals)
    finish(model, options, refusals, spared)


def finish(model: ir.Model, options: RewriteOptions, refusals: Refusals, spared: Unused) -> None:
    refusals.raise_any("cannot convert the model")
    tidy(model, spared)
    import_used_domains(model, keep_unused=options.only_pooling)
    model.metadata_props[FORMAT_KEY] = str(FORMAT_VERSION)


def _apply_forms(model: ir.Model, options: RewriteOptions, refusals: Refusals) -> None:
    """One sweep. A node takes the first form on offer, and the nodes of that form get their turn next."""
    graph, opset, engine = model.graph, model.opset_imports[""], ENGINES[options.engine]
    if options.target == "standard":
        share_winners(graph, opset, engine, refusals)

    def decomposition(node: ir.Node) -> Rule | None:
        if node.domain != DOMAIN:
            return None
        operator = SCHEMAS[node.op_type]
        return (
            operator.standard_form if options.target == "standard" or not operator.has_kernel(node) else None
        )

    forms: list[Forms] = [decomposition, explicit_pool]
    if not options.only_pooling:
        forms += [lowerings(graph), engine_form(engine)]
        forms += [widened_form] if engine.name == "onnxruntime" and not options.is_users_net else []

    def rule_for(node: ir.Node) -> Rule | None:
        # What some nodes give is known only once they are lowered.
        if any(output.name and (output.type is None or output.shape is None) for output in node.outputs):
            refresh(node, model)
        rules = [rule for form in forms if (rule := form(node)) is not None]
        return _first_of(rules) if rules else None

    expand(graph, opset, rule_for, refusals, engine)


def _first_of(rules: Sequence[Rule]) -> Rule:
    def apply(b: Builder, node: ir.Node) -> Replacement | None:
        return next((outputs for rule in rules if (outputs := rule(b, node)) is not None), None)

    return apply


def _compile_fallback(body: ir.Model, refusals: Refusals) -> None:
    _apply_forms(body, RewriteOptions("standard"), refusals)


def _forget_unproven_sizes(graph: ir.Graph) -> None:
    """An output that no node reads keeps its declared shape, which can mislead no gradient."""
    seeds = {value for value in graph.inputs if (value.name or "").endswith(GRAD_SUFFIX)}
    forget_unproven_sizes(graph, seeds, spared={value for value in graph.outputs if not value.uses()})
