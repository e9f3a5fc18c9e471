"""The dialect of onnxruntime-training, pooling aside: its gradient nodes, fused nodes and optimizers.

Each becomes our operators or standard ones, by the formula that the gradient rules use too.
"""

from __future__ import annotations

import onnx_ir as ir

from onnx_poolgrad.autodiff.finite_gradients import mark_finite_gradients
from onnx_poolgrad.autodiff.shared_sizes import mark_shared_sizes
from onnx_poolgrad.discovery import import_all
from onnx_poolgrad.format.keys import GRAD_SUFFIX
from onnx_poolgrad.graph.domains import MICROSOFT
from onnx_poolgrad.graph.editing import Refusals, Rule, as_rule, expand, forms_of
from onnx_poolgrad.graph.nodes import OpKey, op_key, output_is_used
from onnx_poolgrad.graph.shape_inference import infer_model, refresh
from onnx_poolgrad.graph.shape_rules import SHAPE_RULES
from onnx_poolgrad.graph.tidying import Unused, remove_unused
from onnx_poolgrad.rewrites.lower.quantized_tables import looked_up_rows
from onnx_poolgrad.rewrites.read.training_nodes import arithmetic, indexing, normalization, recurrent
from onnx_poolgrad.rewrites.read.training_nodes.aten import ATEN, aten_rule
from onnx_poolgrad.rewrites.read.training_nodes.shapes import SHAPES

_IN_ONNX_DOMAIN = (
    "BatchNormalization",
    "LayerNormalization",
    "SparseSoftmaxCrossEntropy",
    "SparseSoftmaxCrossEntropyGrad",
)
CONVERSIONS: dict[OpKey, Rule] = {
    ("" if op_type in _IN_ONNX_DOMAIN else MICROSOFT, op_type): as_rule(form)
    for family in import_all(__name__)
    for op_type, form in getattr(family, "RULES", {}).items()
}
SHAPE_RULES.update({(MICROSOFT, op_type): rule for op_type, rule in SHAPES.items()})


def conversion(node: ir.Node) -> Rule | None:
    return aten_rule(node) if op_key(node) == ATEN else CONVERSIONS.get(op_key(node))


def convert_nodes(
    model: ir.Model, refusals: Refusals, spared: Unused = (), only_standard: bool = False
) -> None:
    """Takes a sorted, inferred model, and leaves it so."""
    graph, opset = model.graph, model.opset_imports[""]
    present = {node.op_type for node in graph.all_nodes() if node.domain == MICROSOFT}

    if "ConcatTraining" in present:  # It may join sizes, and only Concat lets inference follow them.
        expand(graph, opset, forms_of(MICROSOFT, ConcatTraining=indexing.concat_training), refusals)
    if recurrent.convert_pairs(model, refusals) or "ConcatTraining" in present:
        graph.sort()
        infer_model(model)
    remove_unused(graph, spared)
    if "BroadcastGradientArgs" in present:
        # This goes first, as a value that replaces another has no marks.
        mark_shared_sizes(graph, [x for x in graph.inputs if (x.name or "").endswith(GRAD_SUFFIX)])
        expand(graph, opset, forms_of(MICROSOFT, BroadcastGradientArgs=arithmetic.known_broadcast), refusals)

    def rule_for(node: ir.Node) -> Rule | None:
        # What some nodes give is known only once they are converted.
        if any(output.name and (output.type is None or output.shape is None) for output in node.outputs):
            refresh(node, model)
        # onnxruntime has this one, but without its second output.
        if op_key(node) == ("", "SimplifiedLayerNormalization") and (
            only_standard or output_is_used(node, 1)
        ):
            return normalization.rms_norm
        if only_standard and op_key(node) == (MICROSOFT, "GatherBlockQuantized"):
            return looked_up_rows
        return conversion(node)

    expand(graph, opset, rule_for, refusals)
    if "ReluGrad" in present:
        mark_finite_gradients(graph)
