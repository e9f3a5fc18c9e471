"""A rewrite reads a model, and then compiles it."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence

import onnx
import onnx_ir as ir

from onnx_poolgrad.format.keys import FORMAT_KEY
from onnx_poolgrad.graph.editing import without_collection
from onnx_poolgrad.graph.nodes import model_nodes
from onnx_poolgrad.io.models import ModelSource, load_model, to_proto
from onnx_poolgrad.rewrites.backends import passes
from onnx_poolgrad.rewrites.backends.backend import Backend, Compilation
from onnx_poolgrad.rewrites.backends.catalogue import CUSTOM, choose_backend
from onnx_poolgrad.rewrites.options import RewriteOptions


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
    backend = choose_backend(target, engine, only_pooling)
    editable = load_model(model)
    rewrite_in_place(
        editable, backend, RewriteOptions(opset=opset, checkpoint=checkpoint, x_shapes=x_shapes or {})
    )
    return to_proto(editable)


@without_collection()
def rewrite_in_place(
    model: ir.Model, backend: Backend = CUSTOM, options: RewriteOptions | None = None
) -> None:
    job = Compilation(model, backend, options or RewriteOptions())
    fuses = _has_layers_to_train(model)
    job.run(backend.reading)
    job.run((backend if fuses else backend.without(passes.fuse_layers)).passes)


def read_in_place(model: ir.Model, options: RewriteOptions | None = None) -> None:
    """Gives a model the rewritten one's inputs and outputs, but keeps its gradient nodes: for a judge."""
    Compilation(model, CUSTOM, options or RewriteOptions()).run([passes.read, passes.finish])


def _has_layers_to_train(model: ir.Model) -> bool:
    """A file of ours is compiled already, and one with only pools or no gradients keeps its other nodes."""
    if FORMAT_KEY in model.metadata_props:
        return False
    return any("Grad" in node.op_type and "Pool" not in node.op_type for node in model_nodes(model))
