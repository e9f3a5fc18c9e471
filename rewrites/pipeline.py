"""A rewrite reads a model, and then compiles it."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence

import onnx
import onnx_ir as ir

from onnx_poolgrad.graph.editing import Refusals, expand, without_collection
from onnx_poolgrad.graph.nodes import op_key, output_is_used
from onnx_poolgrad.graph.shape_inference import infer_model
from onnx_poolgrad.io.models import ModelSource, load_model, to_proto
from onnx_poolgrad.rewrites.backends.compiling import compile_model, finish
from onnx_poolgrad.rewrites.backends.engine_record import record_engine
from onnx_poolgrad.rewrites.options import RewriteOptions
from onnx_poolgrad.rewrites.read.lowering.normalization import rms_norm
from onnx_poolgrad.rewrites.read.lowering.recurrent import lower_recurrent_pairs
from onnx_poolgrad.rewrites.read.reading import read_model


def rewrite(
    model: ModelSource,
    target: str | None = None,
    *,
    engine: str = "onnxruntime",
    opset: int | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    only_pooling: bool = False,
    x_shapes: Mapping[str, Sequence[int | None]] | None = None,
) -> onnx.ModelProto:
    """Returns a copy of the model, a ModelProto or a path, that stock runtimes can run.

    Args:
        target: "custom" (native kernels, the default), "standard" (ONNX's own) or "extensions" (Python).
        engine: use only forms that "onnxruntime" has, or "webgpu", "cuda" or "openvino": all "standard".
        opset: the opset to write; by default the model's, where that is 16 or later.
        checkpoint: onnxruntime-training's checkpoint, whose weights become the inputs' defaults.
        only_pooling: leave every other node to onnxruntime-training.
        x_shapes: X's shape for gradient nodes that do not tell it, by node or output name. None is dY's size.
    """
    options = RewriteOptions(target, engine, opset, checkpoint, only_pooling, x_shapes or {})
    editable = load_model(model)
    rewrite_in_place(editable, options)
    return to_proto(editable)


@without_collection()
def rewrite_in_place(model: ir.Model, options: RewriteOptions) -> None:
    refusals = Refusals()
    spared = read_model(model, options, refusals)
    if not options.only_pooling:
        _lower_layers(model, options, refusals)
    compile_model(model, options, refusals, spared)
    if not options.is_users_net:
        record_engine(model, options.engine)


def read_in_place(model: ir.Model, options: RewriteOptions) -> None:
    """Gives a model the rewritten one's inputs and outputs, but keeps its gradient nodes: for a judge."""
    refusals = Refusals()
    finish(model, options, refusals, read_model(model, options, refusals))


def _lower_layers(model: ir.Model, options: RewriteOptions, refusals: Refusals) -> None:
    """The layers that a table of single nodes cannot serve. Leaves the model sorted and inferred."""
    must_be_standard = options.target == "standard" and not options.is_users_net
    norms = {
        node
        for node in model.graph.all_nodes()
        if op_key(node) == ("", "SimplifiedLayerNormalization")
        and (must_be_standard or output_is_used(node, 1))
    }
    if norms:
        expand(
            model.graph, model.opset_imports[""], lambda node: rms_norm if node in norms else None, refusals
        )
    if lower_recurrent_pairs(model, refusals) or norms:
        model.graph.sort()
        infer_model(model)
