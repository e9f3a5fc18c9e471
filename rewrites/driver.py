"""The order of the passes."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import onnx
import onnx_ir as ir

from onnx_poolgrad.autodiff import expand_gradient_nodes
from onnx_poolgrad.choices import ENGINES, TARGETS
from onnx_poolgrad.errors import UsageError
from onnx_poolgrad.graph.editing import Refusals
from onnx_poolgrad.graph.inference import infer_model
from onnx_poolgrad.graph.preparation import prepare
from onnx_poolgrad.graph.tidying import (
    Unused,
    find_unused,
    forget_unproven_sizes,
    import_used_domains,
    remove_unused,
    tidy,
)
from onnx_poolgrad.model_io import ModelSource, load_model, to_proto
from onnx_poolgrad.rewrites.checkpoint import store_weights
from onnx_poolgrad.rewrites.dialects import is_foreign, open_yields, read_dialects
from onnx_poolgrad.rewrites.forward_record import record_generated_forward
from onnx_poolgrad.rewrites.lowering import lower
from onnx_poolgrad.rewrites.repairs import repair_label_shapes, repair_split_gradients
from onnx_poolgrad.rewrites.state import expose_updates
from onnx_poolgrad.rewrites.support import is_convertible, refuse_unknown_nodes
from onnx_poolgrad.rewrites.targets import read_own_targets, write_target
from onnx_poolgrad.rewrites.targets.half_types import widen_half_types
from onnx_poolgrad.schemas import DOMAIN, FORMAT_KEY, FORMAT_VERSION, GRAD_SUFFIX


@dataclass(frozen=True)
class RewriteOptions:
    target: str = "custom"
    engine: str = "onnxruntime"
    opset: int | None = None
    checkpoint: str | os.PathLike[str] | None = None
    only_pooling: bool = False
    x_shapes: Mapping[str, Sequence[int | None]] = field(default_factory=dict)
    is_users_net: bool = False
    """Keeps the operators of other domains, and the types, that the net came with."""

    def __post_init__(self) -> None:
        for name, value, known in (("target", self.target, TARGETS), ("engine", self.engine, ENGINES)):
            if value not in known:
                raise UsageError(f"unknown {name} {value!r}; choose one of {', '.join(known)}")
        if self.only_pooling and self.checkpoint is not None:
            raise UsageError("only-pooling takes no checkpoint: onnxruntime-training loads that itself")


def rewrite(
    model: ModelSource,
    target: str = "custom",
    *,
    engine: str = "onnxruntime",
    opset: int | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    only_pooling: bool = False,
    x_shapes: Mapping[str, Sequence[int | None]] | None = None,
) -> onnx.ModelProto:
    """Returns a copy of the model, a ModelProto or a path, that stock runtimes can run.

    Args:
        target: "custom" (native kernels), "standard" (ONNX's own operators) or "extensions" (Python kernels).
        engine: for the standard target, use only forms that "onnxruntime", "webgpu" or "openvino" has.
        opset: the opset to write; by default the model's, where that is 16 or later.
        checkpoint: onnxruntime-training's checkpoint, whose weights become the inputs' defaults.
        only_pooling: leave every other node to onnxruntime-training.
        x_shapes: X's shape for gradient nodes that do not tell it, by node or output name. None is dY's size.
    """
    options = RewriteOptions(target, engine, opset, checkpoint, only_pooling, x_shapes or {})
    editable = load_model(model)
    rewrite_in_place(editable, options)
    return to_proto(editable)


def rewrite_in_place(model: ir.Model, options: RewriteOptions) -> None:
    refusals = Refusals()
    spared = _read(model, options, refusals)
    if not options.only_pooling:
        if not options.is_users_net:
            refuse_unknown_nodes(model, options.target, refusals)
        lower(model, refusals)
    remove_unused(model.graph, spared)
    # A file of ours has been through this, and a fresh inference confirms less than its rules knew.
    if FORMAT_KEY not in model.metadata_props:
        _forget_unproven_sizes(model.graph)
    write_target(model, options.target, options.engine, refusals)
    if options.engine == "onnxruntime" and not options.only_pooling and not options.is_users_net:
        widen_half_types(model, refusals)
    _finish(model, options, refusals, spared)


def read_in_place(model: ir.Model, options: RewriteOptions) -> None:
    """Gives a model the rewritten one's inputs and outputs, but keeps its gradient nodes: for a judge."""
    refusals = Refusals()
    _finish(model, options, refusals, _read(model, options, refusals))


def _read(model: ir.Model, options: RewriteOptions, refusals: Refusals) -> Unused:
    """Returns what was unused in the file, which is not ours to remove."""

    def needs_inlining(node: ir.Node) -> bool:
        if node.domain == DOMAIN or is_foreign(node) or "Pool" in node.op_type:
            return True
        needs_lowering = bool(node.domain) and is_convertible(node)
        return not options.only_pooling and (needs_lowering or options.target == "standard")

    read_own_targets(model)
    prepare(model, options.opset, needs_inlining)
    spared = find_unused(model.graph)
    if not options.only_pooling:
        repair_label_shapes(model)
        repair_split_gradients(model, refusals)
        open_yields(model, refusals)
    read_dialects(model, options.x_shapes, refusals)
    model.graph.sort()
    infer_model(model)
    if not options.only_pooling:
        expand_gradient_nodes(model)
        expose_updates(model, refusals)
    if options.checkpoint is not None:
        store_weights(model, options.checkpoint)
    if not options.only_pooling:
        record_generated_forward(model)
    return spared


def _forget_unproven_sizes(graph: ir.Graph) -> None:
    """An output that no node reads keeps its declared shape, which can mislead no gradient."""
    seeds = {value for value in graph.inputs if (value.name or "").endswith(GRAD_SUFFIX)}
    forget_unproven_sizes(graph, seeds, spared={value for value in graph.outputs if not value.uses()})


def _finish(model: ir.Model, options: RewriteOptions, refusals: Refusals, spared: Unused) -> None:
    refusals.raise_any("cannot convert the model")
    tidy(model, spared)
    import_used_domains(model, keep_unused=options.only_pooling)
    model.metadata_props[FORMAT_KEY] = str(FORMAT_VERSION)
