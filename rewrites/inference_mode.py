"""Turns a net in training mode into what it is in inference."""

from __future__ import annotations

import onnx_ir as ir

from onnx_poolgrad.builder import Builder
from onnx_poolgrad.graph.editing import Refusals, Replacement, Rule, expand
from onnx_poolgrad.graph.nodes import attributes, op_key, output_is_used
from onnx_poolgrad.schemas import MICROSOFT


def set_inference_mode(model: ir.Model) -> None:
    expand(model.graph, model.opset_imports[""], _inference_rule, Refusals())


def _inference_rule(node: ir.Node) -> Rule | None:
    return _INFERENCE_RULES.get(op_key(node))


def _batch_norm(b: Builder, node: ir.Node) -> Replacement | None:
    given = attributes(node)
    uses_batch = given.get("training_mode", node.domain == MICROSOFT)
    is_stored = all(value is not None and value.is_initializer() for value in node.inputs[3:])
    if not uses_batch or not is_stored:
        return None
    y = b.BatchNormalization(*node.inputs, epsilon=given.get("epsilon"), momentum=given.get("momentum"))
    statistics = [value if output_is_used(node, i) else None for i, value in enumerate(node.inputs[3:], 1)]
    return [y, *statistics]


def _dropout(b: Builder, node: ir.Node) -> Replacement | None:
    if not output_is_used(node, 1):
        return [node.inputs[0]]
    return b.multi("Dropout", node.inputs[0], outputs=2) if len(node.inputs) > 1 else None


def _max_pool(b: Builder, node: ir.Node) -> Replacement | None:
    """Indices, even unused, put onnxruntime on a slower path."""
    if len(node.outputs) == 1 or output_is_used(node, 1):
        return None
    return b.MaxPool(node.inputs[0], **attributes(node))


_INFERENCE_RULES: dict[tuple[str, str], Rule] = {
    ("", "BatchNormalization"): _batch_norm,
    ("", "Dropout"): _dropout,
    ("", "MaxPool"): _max_pool,
    (MICROSOFT, "BatchNormInternal"): _batch_norm,
}
