"""Deeploy's steps, which began as onnxruntime-training's and were cut down for small devices."""

from __future__ import annotations

import onnx_ir as ir

from onnx_poolgrad.errors import ModelError, warn
from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.domains import MICROSOFT
from onnx_poolgrad.graph.editing import Refusals, Replacement, Rule, expand
from onnx_poolgrad.graph.facts import dims_of
from onnx_poolgrad.graph.nodes import attributes, describe, op_key, optional_input, rank_of, required_inputs
from onnx_poolgrad.graph.shape_inference import infer_model, refresh
from onnx_poolgrad.rewrites.read.dialects.common import exact_inputs, known_attributes

_FIRST_OPSET_WITH_GELU = 20
_TAKING_AXES = ("ReduceSum", "Squeeze", "Unsqueeze")


def read_deeploy(model: ir.Model, refusals: Refusals) -> None:
    """Turns its nodes into standard ones and onnxruntime-training's. Leaves the model inferred."""
    opset = model.opset_imports[""]
    if not any(deeploy_rule(node, opset) for node in model.graph.all_nodes()):
        return

    def rule_for(node: ir.Node) -> Rule | None:
        if (rule := deeploy_rule(node, opset)) is None:
            refresh(node, model)
        return rule

    expand(model.graph, opset, rule_for, refusals)
    model.opset_imports.setdefault(MICROSOFT, 1)
    model.graph.sort()
    infer_model(model)


def deeploy_rule(node: ir.Node, opset: int) -> Rule | None:
    key = op_key(node)
    if key == ("", "SoftmaxCrossEntropyLoss") and _gives_log_probabilities(node):
        return _log_probabilities
    if key == ("", "Gelu") and opset < _FIRST_OPSET_WITH_GELU:
        return _gelu
    if not node.domain and node.op_type in _TAKING_AXES and "axes" in node.attributes and opset >= 13:
        return _with_axes_as_input
    if key == ("", "Gemm") and any(len(dims_of(x)) > 2 for x in node.inputs[:2]):
        return _batched_gemm
    return _RULES.get((*key, len(node.inputs)))


def _gives_log_probabilities(loss: ir.Node) -> bool:
    """The loss itself is dropped, and the second output takes its place."""
    readers = loss.outputs[0].consumers() if len(loss.outputs) == 1 else ()
    return any((*op_key(reader), len(reader.inputs)) == _SHORT_LOSS_GRAD for reader in readers)


def _log_probabilities(b: Builder, node: ir.Node) -> ir.Value:
    node.outputs[0].shape = None
    return b.multi("SoftmaxCrossEntropyLoss", *node.inputs, outputs=2, **attributes(node))[1]


def _loss_grad(b: Builder, node: ir.Node) -> ir.Value:
    log_prob, labels = exact_inputs(node, "log_prob", "labels")
    given = known_attributes(node, ["reduction", "ignore_index"])
    return b.op(node.op_type, b.constant_like(1, log_prob), log_prob, labels, domain=MICROSOFT, **given)


def _layer_norm_grad(b: Builder, node: ir.Node) -> Replacement:
    """It takes the bias in place of the statistics, which are computed again."""
    dy, x, scale, _ = exact_inputs(node, "dY", "X", "scale", "bias")
    given = known_attributes(node, ["axis", "epsilon", "stash_type"])
    axis = given.get("axis", -1) % rank_of(x)
    axes = range(axis, rank_of(x))
    mean = b.reduce("ReduceMean", x, axes, keepdims=True)
    centred = b.Sub(x, mean)
    variance = b.reduce("ReduceMean", b.Mul(centred, centred), axes, keepdims=True)
    inverse = b.Reciprocal(b.Sqrt(b.Add(variance, given.get("epsilon", 1e-5))))
    return b.multi(node.op_type, dy, x, scale, mean, inverse, outputs=3, domain=MICROSOFT, axis=axis)


def _with_axes_as_input(b: Builder, node: ir.Node) -> ir.Value:
    given = attributes(node)
    axes = list(given.pop("axes"))
    return b.op(node.op_type, *exact_inputs(node, "data"), axes, **given)


def _batched_gemm(b: Builder, node: ir.Node) -> ir.Value:
    given, bias = known_attributes(node, ["alpha", "beta", "transA", "transB"]), optional_input(node, 2)
    beta = given.pop("beta", 1.0)
    product = b.op("FusedMatMul", *required_inputs(node, 2), domain=MICROSOFT, **given)
    return product if bias is None else b.Add(product, b.Mul(bias, beta))


def _is_approximate(node: ir.Node) -> bool:
    return bool(known_attributes(node, ["approximate"]).get("approximate") == "tanh")


def _gelu(b: Builder, node: ir.Node) -> ir.Value:
    return b.op("FastGelu" if _is_approximate(node) else "Gelu", *exact_inputs(node, "X"), domain=MICROSOFT)


def _gelus(x: ir.Value) -> list[ir.Node]:
    return [reader for reader in x.consumers() if reader.op_type in ("Gelu", "FastGelu")]


def _gelu_grad(b: Builder, node: ir.Node) -> ir.Value:
    dy, x = exact_inputs(node, "dY", "X")
    sums = [reader.outputs[0] for reader in x.consumers() if op_key(reader) == ("", "Add")]
    if not _gelus(x) and len(biased := [value for value in sums if _gelus(value)]) == 1:
        # It splits BiasGelu into Add and Gelu, and forgets the bias in the gradient.
        warn(f"repaired {describe(node)}: it read its Gelu's input without the bias")
        (x,) = biased
    forward = _gelus(x)
    is_fast = any(each.op_type == "FastGelu" or _is_approximate(each) for each in (node, *forward))
    return b.op("FastGeluGrad" if is_fast else "GeluGrad", dy, x, domain=MICROSOFT)


def _sgd(b: Builder, node: ir.Node) -> ir.Value:
    weight, gradient = exact_inputs(node, "weight", "gradient")
    if (rate := known_attributes(node, ["lr"]).get("lr")) is None:
        raise ModelError("it has no learning rate, lr")
    return b.Sub(weight, b.Mul(b.reshape(gradient, b.shape(weight)), rate))


_SHORT_LOSS_GRAD = (MICROSOFT, "SoftmaxCrossEntropyLossGrad", 2)
# By domain, operator and number of inputs.
_RULES: dict[tuple[str, str, int], Rule] = {
    ("", "GeluGrad", 2): _gelu_grad,
    ("", "SGD", 2): _sgd,
    (MICROSOFT, "LayerNormalizationGrad", 4): _layer_norm_grad,
    _SHORT_LOSS_GRAD: _loss_grad,
}
