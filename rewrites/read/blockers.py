"""Which nodes stock runtimes lack, and which of those we can convert."""

from __future__ import annotations

import collections
import functools

import onnx
import onnx_ir as ir

from onnx_poolgrad.autodiff.gradient_nodes import GRADIENT
from onnx_poolgrad.graph.domains import DOMAIN, MICROSOFT
from onnx_poolgrad.graph.editing import Refusals
from onnx_poolgrad.graph.nodes import model_nodes, op_key, op_name
from onnx_poolgrad.graph.shape_inference import find_schema
from onnx_poolgrad.rewrites.read.dialects import YIELD, deeploy_rule, is_foreign
from onnx_poolgrad.rewrites.read.state import ACCUMULATOR
from onnx_poolgrad.rewrites.read.training_nodes import conversion
from onnx_poolgrad.rewrites.read.training_nodes.aten import ATEN
from onnx_poolgrad.runtime_probe import load_error

_EXPANDED = (GRADIENT, (MICROSOFT, ACCUMULATOR), YIELD)
NEVER_CONVERTED = {
    "it calls Python or Triton code that the file does not hold": ("PythonOp", "PythonOpGrad", "TritonOp"),
    "it talks to other processes; convert one process's graph, and let Trainer run it under MPI": (
        *("AdasumAllReduce", "MegatronF", "MegatronG", "NcclAllGather", "NcclAllReduce", "NcclReduceScatter"),
        *("RecordEvent", "Recv", "Send", "WaitEvent"),
    ),
    "a GPU session fused it; convert the graph as it was before that": (
        *("BiasSoftmaxDropout", "BitmaskDropoutGrad", "SoftmaxDropoutGrad"),
    ),
    "it is part of ORTTrainer's update; convert the graph without its optimizer": (
        *("AdamOptimizer", "Group", "InPlaceAccumulator", "LambOptimizer", "MixedPrecisionScale"),
        *("SGDOptimizer", "View", "ZeroGradient"),
    ),
}
"""onnxruntime-training's other operators, by the reason."""


def blockers(model: ir.Model) -> list[tuple[ir.Node, bool]]:
    """Each node that keeps stock onnxruntime from loading the model, and whether `rewrite` converts it."""
    return [
        (node, node.domain == DOMAIN or is_convertible(node))
        for node in model_nodes(model)
        if _is_half_in_training(node, model)
        or not (_is_standard(node, model) or _runs_on_onnxruntime(node, model))
    ]


def count_operators(model: ir.Model) -> collections.Counter[str]:
    """Nodes by operator. The standard ones are counted together."""
    bodies = [function.graph for function in model.functions.values() if function.domain != DOMAIN]
    opset = model.opset_imports.get("", 1)
    return collections.Counter(
        "standard ONNX" if node.domain == "" and find_schema(node.op_type, opset) else op_name(node)
        for graph in (model.graph, *bodies)
        for node in graph.all_nodes()
    )


def is_convertible(node: ir.Node) -> bool:
    """Whether one of the passes knows the node's operator."""
    return bool(conversion(node) or deeploy_rule(node, 1)) or is_foreign(node) or op_key(node) in _EXPANDED


def needs_reading(model: ir.Model) -> bool:
    """Whether a forward model holds nodes that only the reader of other tools' graphs knows."""
    return any(is_foreign(node) or op_key(node) in _EXPANDED for node in model_nodes(model))


def refuse_unknown_nodes(model: ir.Model, is_standard: bool, refusals: Refusals) -> None:
    for node in model_nodes(model):
        if node.domain == DOMAIN or _is_standard(node, model) or is_convertible(node):
            continue
        if not _runs_on_onnxruntime(node, model):
            refusals.add(node, _reason(node))
        elif is_standard:
            refusals.add(node, "it is not in ONNX's default domain")


def _reason(node: ir.Node) -> str:
    if op_key(node) == ATEN:
        return "this PyTorch function has no conversion; export the module's forward pass instead"
    known = NEVER_CONVERTED if node.domain in ("", MICROSOFT) else {}
    return next((reason for reason, names in known.items() if node.op_type in names), "")


def _is_half_in_training(node: ir.Node, model: ir.Model) -> bool:
    is_batch_norm = op_key(node) == ("", "BatchNormalization") and model.opset_imports.get("", 1) >= 14
    return is_batch_norm and len(node.outputs) > 1 and not node.attributes.get_int("training_mode")


def _is_standard(node: ir.Node, model: ir.Model) -> bool:
    if node.op_identifier() in model.functions:
        return True
    return node.domain == "" and find_schema(node.op_type, model.opset_imports.get("", 1)) is not None


def _runs_on_onnxruntime(node: ir.Node, model: ir.Model) -> bool:
    return _is_registered(node.domain, node.op_type, model.opset_imports.get(node.domain, 1))


@functools.cache
def _is_registered(domain: str, op_type: str, version: int) -> bool:
    """onnxruntime lists its operators nowhere, but its complaint about a bare node tells."""
    node = onnx.helper.make_node(op_type, [], ["y"], domain=domain)
    error = load_error(node, {"": 17, domain: version}) or ""
    return "is not a registered" not in error and "No Op registered" not in error
