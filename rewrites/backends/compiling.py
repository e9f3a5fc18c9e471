"""Gives each node of a gradient graph the form that one target and one engine can run."""

from __future__ import annotations

from collections.abc import Callable

import onnx_ir as ir

from onnx_poolgrad.engines import ENGINES
from onnx_poolgrad.format.keys import FORMAT_KEY, FORMAT_VERSION, GRAD_SUFFIX
from onnx_poolgrad.graph.domains import DOMAIN, MICROSOFT
from onnx_poolgrad.graph.editing import Refusals, Rule, expand, first_of
from onnx_poolgrad.graph.nodes import op_key
from onnx_poolgrad.graph.reuse import reusing
from onnx_poolgrad.graph.shape_inference import refresh
from onnx_poolgrad.graph.tidying import (
    Unused,
    forget_unproven_sizes,
    import_used_domains,
    remove_unused,
    tidy,
)
from onnx_poolgrad.operators.pooling.disputed import warn_of_changed_pools
from onnx_poolgrad.operators.pooling.pairs import join_max_pools
from onnx_poolgrad.operators.pooling.stock_pools import explicit_pool
from onnx_poolgrad.operators.pooling.winners import share_winners
from onnx_poolgrad.operators.registry import SCHEMAS, in_any_type
from onnx_poolgrad.rewrites.backends.extensions import write_python_calls
from onnx_poolgrad.rewrites.backends.functions import add_fallbacks
from onnx_poolgrad.rewrites.fuse import fuse
from onnx_poolgrad.rewrites.fuse.epilogues import part_residual_masks
from onnx_poolgrad.rewrites.lower.devices import fit_to_device
from onnx_poolgrad.rewrites.lower.engine_forms import engine_form, refuse_lacking_types
from onnx_poolgrad.rewrites.lower.half_types import widened_form
from onnx_poolgrad.rewrites.memory.recomputing import measure_early, recompute
from onnx_poolgrad.rewrites.options import RewriteOptions
from onnx_poolgrad.rewrites.read.blockers import refuse_unknown_nodes
from onnx_poolgrad.rewrites.read.lowering import LOWERINGS
from onnx_poolgrad.rewrites.read.lowering.relu import mark_finite_gradients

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
    if not options.only_pooling:
        mark_finite_gradients(graph)
    if fuses := options.target == "custom" and (options.always_fuses or _has_layers_to_train(model, options)):
        fuse(model, refusals, spared)
    if fuses and options.recompute:
        part_residual_masks(graph, model.opset_imports[""])
    if fuses or options.recompute:
        recompute(graph, model.opset_imports[""], in_segments=options.recompute)
    _apply_forms(model, options, refusals)
    if fuses or options.recompute:
        measure_early(graph)
    if engine.kernels and not options.only_pooling:
        fit_to_device(model, engine, options, refusals)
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


def _apply_forms(
    model: ir.Model, options: RewriteOptions, refusals: Refusals, is_fallback: bool = False
) -> None:
    """One sweep. A node takes the first form on offer, and the nodes of that form get their turn next."""
    graph, opset, engine = model.graph, model.opset_imports[""], ENGINES[options.engine]
    if options.target == "standard":
        share_winners(graph, opset, engine, refusals)

    def decomposition(node: ir.Node) -> Rule | None:
        if node.domain != DOMAIN:
            return None
        operator = SCHEMAS[node.op_type]
        is_kept = (
            operator.has_kernel(node) if options.target == "custom" else operator.has_kernel is in_any_type
        )
        if is_kept and options.target != "standard":
            return None
        return (
            operator.standard_form
            if is_fallback or "Pool" in node.op_type
            else reusing(operator.standard_form)
        )

    forms: list[Forms] = [decomposition, explicit_pool]
    if not options.only_pooling:
        forms += [lambda node: LOWERINGS.get(op_key(node)), engine_form(engine)]
        forms += [widened_form] if engine.name == "onnxruntime" and not options.is_users_net else []

    def rule_for(node: ir.Node) -> Rule | None:
        # What some nodes give is known only once they are lowered.
        if any(output.name and (output.type is None or output.shape is None) for output in node.outputs):
            refresh(node, model)
        return first_of(*(form(node) for form in forms))

    expand(graph, opset, rule_for, refusals, engine)


def _has_layers_to_train(model: ir.Model, options: RewriteOptions) -> bool:
    """A file of ours is compiled already, and one with only pools or no gradients keeps its other nodes."""
    if options.only_pooling or FORMAT_KEY in model.metadata_props:
        return False
    return any(node.domain == MICROSOFT and "Grad" in node.op_type for node in model.graph)


def _compile_fallback(body: ir.Model, refusals: Refusals) -> None:
    _apply_forms(body, RewriteOptions("standard"), refusals, is_fallback=True)


def _forget_unproven_sizes(graph: ir.Graph) -> None:
    """An output that no node reads keeps its declared shape, which can mislead no gradient."""
    seeds = {value for value in graph.inputs if (value.name or "").endswith(GRAD_SUFFIX)}
    forget_unproven_sizes(graph, seeds, spared={value for value in graph.outputs if not value.uses()})
