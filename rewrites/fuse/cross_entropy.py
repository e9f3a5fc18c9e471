"""Joins a cross-entropy and its gradient into one node, which writes the gradient over the logits."""

from __future__ import annotations

import onnx_ir as ir

from onnx_poolgrad.graph.domains import DOMAIN
from onnx_poolgrad.graph.editing import builder_for, replace
from onnx_poolgrad.graph.facts import dims_of
from onnx_poolgrad.graph.known_values import constant_list
from onnx_poolgrad.graph.matching import made_by
from onnx_poolgrad.graph.nodes import (
    attributes,
    detach,
    is_absent,
    op_key,
    optional_input,
    rank_of,
    required_inputs,
)
from onnx_poolgrad.operators.cross_entropy import labels_and_shares
from onnx_poolgrad.operators.guards import checked, shape_faults

_MANY_CLASSES = 256


def join_cross_entropies(graph: ir.Graph, opset: int) -> None:
    for backward in [node for node in graph if op_key(node) == (DOMAIN, "CrossEntropyGrad")]:
        forward = made_by(backward.inputs[1], "SoftmaxCrossEntropyLoss")
        if forward is not None and _is_worth_joining(forward, backward):
            _join(forward, backward, opset)


def _is_worth_joining(forward: ir.Node, backward: ir.Node) -> bool:
    (scores, labels), logs = required_inputs(forward, 2), forward.outputs[-1]
    dims, table = dims_of(scores), required_inputs(backward, 4)[3]
    settings = [{"reduction": "mean", **attributes(node)} for node in (forward, backward)]
    return (
        scores.dtype == ir.DataType.FLOAT
        and labels.shape is not None
        and (len(dims) > 2 or (len(dims) == 2 and (not isinstance(dims[1], int) or dims[1] >= _MANY_CLASSES)))
        and settings[0] == settings[1]
        and settings[0]["reduction"] in ("mean", "sum")
        and (logs, labels, optional_input(forward, 2))
        == (*backward.inputs[1:3], None if is_absent(table) else table)
        and len(logs.uses()) == 1
        and not logs.is_graph_output()
    )


def _join(forward: ir.Node, backward: ir.Node, opset: int) -> None:
    (scores, labels), (d_loss,) = required_inputs(forward, 2), required_inputs(backward, 1)
    b = builder_for(forward, opset)
    last = b.channels_last(scores)
    *cells, classes = b.sizes(last)
    faults = shape_faults(b, "labels", labels, cells)
    labels = b.Reshape(checked(b, b.cast(labels, ir.DataType.INT64), faults, "labels_do_not_fit"), [-1])
    labels, weights = labels_and_shares(b, forward, labels, classes)
    rows = b.reshape(last, [-1, classes]) if rank_of(scores) > 2 else scores
    # A row whose share is 0 gets no loss either, so only a seed that is known may go into the shares.
    seed = (constant_list(d_loss) or [0])[0] or None
    shares = weights if seed in (None, 1) else b.Mul(weights, seed)
    losses, gradient = b.multi("CrossEntropy", rows, labels, shares, outputs=2, domain=DOMAIN)
    loss = b.ReduceSum(b.Mul(losses, weights), keepdims=0)
    if rank_of(scores) > 2:
        gradient = b.channels_first(b.reshape(gradient, b.shape(last)))
    detach(backward)
    replace(forward, b, [loss])
    b = builder_for(backward, opset)
    replace(backward, b, gradient if seed else b.Mul(gradient, d_loss))
