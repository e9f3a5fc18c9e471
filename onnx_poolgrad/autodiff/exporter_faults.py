"""Mends the invalid nodes that PyTorch's exporters write."""

from __future__ import annotations

import onnx_ir as ir

from onnx_poolgrad.builder import WeightKeepingBuilder
from onnx_poolgrad.graph.facts import input_fact
from onnx_poolgrad.graph.fills import fill_of
from onnx_poolgrad.graph.nodes import label, op_key, required_inputs
from onnx_poolgrad.graph.pytorch_calls import call_of
from onnx_poolgrad.graph.shape_inference import infer_model


def mend_exporter_faults(model: ir.Model) -> None:
    """Takes an inferred model, and leaves it inferred."""
    has_changed = False
    for node in list(model.graph.all_nodes()):
        if op_key(node) == ("", "Conv") and len(input_fact(node, 2).dims or ()) > 1:
            if fill_of(node.inputs[2]) == 0:  # A conv3d without a bias gets zeros of shape [channels, 2].
                node.resize_inputs(2)
        elif node.op_type == "Add" and call_of(node).function == "scaled_dot_product_attention":
            has_changed |= _mend_boolean_mask(node, model.opset_imports[""])
    if has_changed:
        infer_model(model)


def _mend_boolean_mask(node: ir.Node, opset: int) -> bool:
    """From opset 23, attention with dropout adds a boolean mask to its scores."""
    scores, mask = required_inputs(node, 2)
    if mask.dtype != ir.DataType.BOOL or scores.dtype is None or node.graph is None:
        return False
    b = WeightKeepingBuilder(opset, label(node))
    zero, least = (b.constant_like(number, scores) for number in (0, scores.dtype.min))
    node.replace_input_with(1, b.Where(mask, zero, least))
    node.graph.insert_before(node, b.nodes)
    return True
