"""Turns a net in training mode into what it is in inference."""

from __future__ import annotations

import onnx_ir as ir

from onnx_poolgrad.autodiff.exporter_faults import mend_exporter_faults
from onnx_poolgrad.autodiff.running_statistics import tracks_nothing, uses_batch_statistics
from onnx_poolgrad.graph.builder import Builder, Size
from onnx_poolgrad.graph.domains import MICROSOFT
from onnx_poolgrad.graph.editing import Refusals, Replacement, Rule, expand, mend
from onnx_poolgrad.graph.facts import dims_of
from onnx_poolgrad.graph.nodes import (
    OpKey,
    attributes,
    op_key,
    optional_input,
    output_is_used,
    rank_of,
    required_inputs,
)
from onnx_poolgrad.graph.shape_inference import infer_model
from onnx_poolgrad.graph.tidying import tidy
from onnx_poolgrad.inference.eval_patch import apply_eval_patch
from onnx_poolgrad.inference.noise import settle_noise


def set_inference_mode(model: ir.Model, noise: str | None = "keep") -> None:
    """`noise` settles the draws of which the file does not show whether inference has them; None refuses."""
    from_eval = apply_eval_patch(model)

    def rule_for(node: ir.Node) -> Rule | None:
        return None if node in from_eval else _MODES.get(op_key(node))

    expand(model.graph, model.opset_imports[""], rule_for, Refusals())
    settle_noise(model, noise, spared=from_eval)
    mend(model, _MASKS)


def mend_early_record(model: ir.Model) -> None:
    """The first release left spelt-out dropouts in its record, and nodes that onnxruntime rejects."""
    infer_model(model)
    mend_exporter_faults(model)
    settle_noise(model, "keep", spared=())
    mend(model, _MASKS)
    tidy(model)


def _batch_norm(b: Builder, node: ir.Node) -> Replacement | None:
    if not uses_batch_statistics(node):
        return None
    given, (x, scale, bias, *statistics) = attributes(node), required_inputs(node, 5)
    if tracks_nothing(node):
        axes = [0, *range(2, rank_of(x))]
        centred = b.Sub(x, b.reduce("ReduceMean", x, axes, keepdims=True))
        statistics = [b.reduce("ReduceMean", v, axes) for v in (x, b.Mul(centred, centred))]
    settings = {name: given.get(name) for name in ("epsilon", "momentum")}
    y = b.BatchNormalization(x, scale, bias, *statistics, **settings)
    return [y, *(value if output_is_used(node, i) else None for i, value in enumerate(statistics, 1))]


def _dropout(b: Builder, node: ir.Node) -> Replacement | None:
    if not output_is_used(node, 1):
        return [node.inputs[0]]
    return b.multi("Dropout", node.inputs[0], outputs=2) if len(node.inputs) > 1 else None


def _max_pool(b: Builder, node: ir.Node) -> Replacement | None:
    """Indices, even unused, put onnxruntime on a slower path."""
    if len(node.outputs) == 1 or output_is_used(node, 1):
        return None
    return b.MaxPool(node.inputs[0], **attributes(node))


def _widen_mask(b: Builder, node: ir.Node) -> None:
    """onnxruntime broadcasts Attention's mask over samples and heads, but not over queries or keys."""
    (query, key), mask, past = required_inputs(node, 2), optional_input(node, 3), optional_input(node, 4)
    if mask is None or query.shape is None or key.shape is None:
        return
    dims = [1, 1, *dims_of(mask)]
    keys: Size = 1
    if dims[-1] == 1 and mask.shape is not None:
        keys = b.size(key, -2) + (0 if past is None else b.size(past, 2))
    if dims[-2] is None or dims[-2] != dims_of(query)[-2] or dims[-1] == 1 or len(dims) < 4:
        node.replace_input_with(3, b.Expand(mask, [b.size(query, -2), keys]))


_MASKS = {("", "Attention"): _widen_mask}
_MODES: dict[OpKey, Rule] = {
    ("", "BatchNormalization"): _batch_norm,
    ("", "Dropout"): _dropout,
    ("", "MaxPool"): _max_pool,
    (MICROSOFT, "BatchNormInternal"): _batch_norm,
}
