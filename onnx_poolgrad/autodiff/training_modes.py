"""Puts back the training behaviour that PyTorch's exporters show but do not write."""

from __future__ import annotations

import onnx_ir as ir

from onnx_poolgrad.errors import UnsupportedError
from onnx_poolgrad.graph.builder import Builder, WeightKeepingBuilder
from onnx_poolgrad.graph.editing import Replacement, replace
from onnx_poolgrad.graph.matching import ANY, match, op, past
from onnx_poolgrad.graph.nodes import (
    attributes,
    describe,
    label,
    optional_input,
    output_is_used,
    rank_of,
    required_inputs,
)
from onnx_poolgrad.graph.opsets import training_batch_norm
from onnx_poolgrad.graph.pytorch_calls import CALL_KEY, Call, call_of
from onnx_poolgrad.graph.walking import leads_to

_IN_TRAINING = ("_native_batch_norm_legit_functional", "_native_batch_norm_legit")


def restore_training_modes(model: ir.Model) -> None:
    """Takes an inferred model, and leaves it inferred."""
    graph = model.graph
    with_dropout = {call_of(node) for node in graph if node.op_type == "Dropout"}
    for node in list(graph):
        call, b = call_of(node), WeightKeepingBuilder(model.opset_imports[""], label(node))
        outputs: Replacement | None = None
        if node.op_type == "BatchNormalization":
            outputs = _batch_statistics(b, node, call)
        elif node.op_type == "SoftmaxCrossEntropyLoss" and call.function == "cross_entropy_loss":
            outputs = _smoothed(b, node, call)
        elif call.function == "scaled_dot_product_attention" and call.argument(4, "dropout_p"):
            outputs = _attention_dropout(b, node, call, is_written=call in with_dropout)
        elif node.op_type == "Dropout" and _is_traced_attention_dropout(model, node):
            outputs = b.Dropout(*node.inputs, b.constant(True))
        if outputs is not None:
            if node.op_type != "BatchNormalization":  # Its note also names its statistics.
                node.metadata_props.pop(CALL_KEY, None)  # so that it is restored once
            replace(node, b, outputs)


def smoothed_cross_entropy(
    b: Builder,
    scores: ir.Value,
    labels: ir.Value,
    weights: ir.Value | None,
    smoothing: float,
    **settings: object,
) -> ir.Value:
    """SoftmaxCrossEntropyLoss with PyTorch's label smoothing."""
    log_probabilities, classes = b.LogSoftmax(scores, axis=1), b.size(scores, 1)
    by_class = weights and b.reshape(weights, [-1, *[1] * (rank_of(scores) - 2)])
    weighted = log_probabilities if by_class is None else b.Mul(log_probabilities, by_class)
    total = b.reduce("ReduceSum", weighted, [1], keepdims=True)
    spread = b.Mul(total, b.Div(smoothing, b.scalar(classes, scores)))
    # The loss multiplies by the label's weight, which the share of all classes must not get twice.
    if weights is not None:
        spread, weights = b.Div(spread, b.Max(by_class, 1e-20)), b.Max(weights, 1e-20)
    blended = b.Add(b.Mul(log_probabilities, 1 - smoothing), spread)
    return b.NegativeLogLikelihoodLoss(blended, labels, weights, **settings)


def _batch_statistics(b: Builder, node: ir.Node, call: Call) -> Replacement | None:
    is_training = call.function in _IN_TRAINING and call.argument(5, "training") is True
    if not is_training or len(node.outputs) > 1:
        return None
    settings = {"epsilon": attributes(node).get("epsilon"), "momentum": 1.0 - call.argument(6, "momentum")}
    return training_batch_norm(b, node.inputs, **settings)[0]


def _smoothed(b: Builder, node: ir.Node, call: Call) -> Replacement | None:
    if not (smoothing := call.argument(5, "label_smoothing")):
        return None
    scores, labels = required_inputs(node, 2)
    return smoothed_cross_entropy(b, scores, labels, optional_input(node, 2), smoothing, **attributes(node))


def _attention_dropout(b: Builder, node: ir.Node, call: Call, is_written: bool) -> Replacement | None:
    ratio = b.constant(float(call.argument(4, "dropout_p")))
    if node.op_type == "Dropout" and optional_input(node, 2) is None:
        return b.Dropout(node.inputs[0], ratio, b.constant(True))
    # In a model that has been restored already, the Dropout has no note.
    if is_written or leads_to(node.outputs[0], "Dropout", ("Cast", "Where")):
        return None
    if node.op_type == "Softmax":
        return b.Dropout(b.Softmax(*node.inputs, **attributes(node)), ratio, b.constant(True))
    if node.op_type == "Attention":
        raise UnsupportedError(
            f"{describe(node)} had dropout in PyTorch, which Attention lacks; export at opset 22 or earlier"
        )
    return None


def _is_traced_attention_dropout(model: ir.Model, node: ir.Node) -> bool:
    """The TorchScript exporter leaves out an idle Dropout, and the training mode of attention's."""
    is_recent = model.producer_name == "pytorch" and model.producer_version not in (None, "")
    if not is_recent or str(model.producer_version).startswith(("0.", "1.")) or call_of(node).function:
        return False
    is_idle = len(node.inputs) == 2 and not output_is_used(node, 1)
    # A Where zeroes the rows that are wholly masked.
    return is_idle and bool(match(past(op.Where(ANY, ANY, "x"), op.Softmax()), node.inputs[0]))
