"""Turns another tool's training graph, or a file of ours, into a gradient graph that can be compiled."""

from __future__ import annotations

import onnx_ir as ir

from onnx_poolgrad.autodiff.gradient_nodes import expand_gradient_nodes, find_gradient_nodes
from onnx_poolgrad.graph.domains import DOMAIN
from onnx_poolgrad.graph.editing import Refusals
from onnx_poolgrad.graph.shape_inference import infer_model
from onnx_poolgrad.graph.size_names import split_repeated_names
from onnx_poolgrad.graph.tidying import Unused, find_unused
from onnx_poolgrad.inference.forward_record import record_generated_forward
from onnx_poolgrad.io.checkpoints.storing import store_weights
from onnx_poolgrad.io.preparation import prepare
from onnx_poolgrad.rewrites.options import RewriteOptions
from onnx_poolgrad.rewrites.read.blockers import is_convertible
from onnx_poolgrad.rewrites.read.dialects import is_foreign, open_yields, read_deeploy, read_dialects
from onnx_poolgrad.rewrites.read.repairs import repair_label_shapes, repair_split_gradients
from onnx_poolgrad.rewrites.read.state import expose_updates


def read_pools(model: ir.Model, options: RewriteOptions, refusals: Refusals) -> Unused:
    """`read_model` for the pools and their gradients alone."""
    prepare(model, options.opset, inline=_is_pooling)
    spared = find_unused(model.graph)
    _read_dialects(model, options, refusals)
    return spared


def read_model(
    model: ir.Model, options: RewriteOptions, refusals: Refusals, inline_all: bool = False
) -> Unused:
    """Leaves the model inferred. Returns what was unused in the file, which is not ours to remove."""

    def must_change(node: ir.Node) -> bool:
        return inline_all or _is_pooling(node) or (bool(node.domain) and is_convertible(node))

    prepare(model, options.opset, inline=must_change)
    spared = find_unused(model.graph)
    read_deeploy(model, refusals)
    repair_label_shapes(model)
    repair_split_gradients(model, refusals)
    open_yields(model, refusals)
    _read_dialects(model, options, refusals)
    gradient_nodes = find_gradient_nodes(model)
    expose_updates(model, refusals, will_differentiate=bool(gradient_nodes))
    if options.checkpoint is not None:
        store_weights(model, options.checkpoint)
    record_generated_forward(model)
    expand_gradient_nodes(model, gradient_nodes)
    return spared


def _read_dialects(model: ir.Model, options: RewriteOptions, refusals: Refusals) -> None:
    read_dialects(model, options.x_shapes, refusals)
    model.graph.sort()
    split_repeated_names(model.graph)
    infer_model(model)


def _is_pooling(node: ir.Node) -> bool:
    return node.domain == DOMAIN or is_foreign(node) or "Pool" in node.op_type
