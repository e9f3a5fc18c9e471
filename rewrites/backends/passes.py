"""The passes that back ends list. Each takes an inferred, sorted model, and leaves it so until `finish`."""

from __future__ import annotations

import onnx_ir as ir

from onnx_poolgrad.errors import UsageError, warn
from onnx_poolgrad.format.keys import FORMAT_KEY, FORMAT_VERSION, GRAD_SUFFIX
from onnx_poolgrad.format.precision import precision_in
from onnx_poolgrad.graph import tidying
from onnx_poolgrad.graph.domains import DOMAIN
from onnx_poolgrad.graph.editing import Rule, expand, first_of
from onnx_poolgrad.graph.reuse import reusing
from onnx_poolgrad.graph.shape_inference import refresh
from onnx_poolgrad.operators.pooling import disputed, pairs, winners
from onnx_poolgrad.operators.pooling.stock_pools import explicit_pool
from onnx_poolgrad.operators.registry import SCHEMAS
from onnx_poolgrad.rewrites.backends.backend import Compilation
from onnx_poolgrad.rewrites.fuse import elementwise, fuse, moves
from onnx_poolgrad.rewrites.fuse.epilogues import part_residual_masks
from onnx_poolgrad.rewrites.lower import devices, engine_forms, reduced_axes
from onnx_poolgrad.rewrites.memory import precision, recomputing
from onnx_poolgrad.rewrites.read import blockers, reading, training_nodes
from onnx_poolgrad.rewrites.recognise import layers


def read(job: Compilation) -> None:
    job.spared = reading.read_model(job.model, job.options, job.refusals, inline_all=job.backend.is_standard)


def read_pools(job: Compilation) -> None:
    if job.options.checkpoint is not None:
        raise UsageError("only-pooling takes no checkpoint: onnxruntime-training loads that itself")
    job.spared = reading.read_pools(job.model, job.options, job.refusals)


def convert_nodes(job: Compilation) -> None:
    must_be_standard = job.backend.is_standard and refuse_unknown_nodes in job.backend.passes
    training_nodes.convert_nodes(job.model, job.refusals, job.spared, must_be_standard)


def recognise_layers(job: Compilation) -> None:
    """For a net that only runs forward. Export does this before it differentiates."""
    layers.recognise_layers(job.model, kept=(), wrt=(), has_kernels=job.backend.has_kernels)


def remove_unused(job: Compilation) -> None:
    tidying.remove_unused(job.graph, job.spared)


def refuse_unknown_nodes(job: Compilation) -> None:
    blockers.refuse_unknown_nodes(job.model, job.backend.is_standard, job.refusals)


def warn_of_changed_pools(job: Compilation) -> None:
    disputed.warn_of_changed_pools(job.graph)


def join_max_pools(job: Compilation) -> None:
    pairs.join_max_pools(job.graph, job.opset)


def fuse_layers(job: Compilation) -> None:
    fuse(job.model, job.refusals, job.spared)
    job.is_fused = True


def recompute(job: Compilation) -> None:
    if job.is_fused and job.options.recompute:
        part_residual_masks(job.graph, job.opset)
    if job.is_fused or job.options.recompute:
        recomputing.recompute(job.graph, job.opset, in_segments=job.options.recompute)


def speed_up_moves(job: Compilation) -> None:
    if job.is_fused:
        moves.speed_up_moves(job.graph, job.opset)


def set_precision(job: Compilation) -> None:
    """Only our kernels have mixed precision."""
    present = precision_in(job.model.metadata_props)
    wanted = job.options.precision or present
    if not job.backend.has_kernels:
        if job.options.precision == "mixed":
            warn(f"the {job.backend.target} target has no mixed precision, so the graph keeps its own types")
        wanted = "float32"
    if wanted != present:
        (precision.to_mixed if wanted == "mixed" else precision.to_float32)(job.model, job.spared)


def fuse_elementwise(job: Compilation) -> None:
    if job.is_fused:
        elementwise.fuse_elementwise(job.graph, job.opset, job.spared)


def share_winners(job: Compilation) -> None:
    winners.share_winners(job.graph, job.opset, job.backend.engine, job.refusals)


def lower(job: Compilation, reuses_forms: bool = True) -> None:
    """One sweep. A node takes the first form on offer, and the nodes of that form get their turn next."""

    def standard_form(node: ir.Node) -> Rule | None:
        if node.domain != DOMAIN or job.backend.runs(node):
            return None
        rule = SCHEMAS[node.op_type].standard_form
        return reusing(rule) if reuses_forms and "Pool" not in node.op_type else rule

    def rule_for(node: ir.Node) -> Rule | None:
        # What some nodes give is known only once they are lowered.
        if any(output.name and (output.type is None or output.shape is None) for output in node.outputs):
            refresh(node, job.model)
        return first_of(*(form(node) for form in (standard_form, explicit_pool, *job.backend.forms)))

    expand(job.graph, job.opset, rule_for, job.refusals, job.backend.engine)


def count_axes_from_front(job: Compilation) -> None:
    reduced_axes.count_from_front(job.model)


def measure_early(job: Compilation) -> None:
    if job.is_fused or job.options.recompute:
        recomputing.measure_early(job.graph)


def fit_to_device(job: Compilation) -> None:
    devices.fit_to_device(job.model, job.backend.engine, job.options, job.refusals)


def refuse_lacking_types(job: Compilation) -> None:
    engine_forms.refuse_lacking_types(job.graph, job.backend.engine, job.refusals)


def forget_unproven_sizes(job: Compilation) -> None:
    """An output that no node reads keeps its declared shape, which can mislead no gradient."""
    # A file of ours has been through this, and a fresh inference confirms less than its rules knew.
    if FORMAT_KEY not in job.model.metadata_props:
        seeds = {value for value in job.graph.inputs if (value.name or "").endswith(GRAD_SUFFIX)}
        tidying.forget_unproven_sizes(job.graph, seeds, spared={y for y in job.graph.outputs if not y.uses()})


def finish(job: Compilation) -> None:
    """Leaves the model fit to write."""
    job.refusals.raise_any("cannot convert the model")
    tidying.tidy(job.model, job.spared)
    tidying.import_used_domains(job.model, keep_unused=job.backend.whole is not None)
    job.model.metadata_props[FORMAT_KEY] = str(FORMAT_VERSION)
