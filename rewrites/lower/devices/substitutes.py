"""Standard operators in others that every device has."""

from __future__ import annotations

import functools
import math

import onnx_ir as ir

from onnx_poolgrad.graph import known_values
from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.drawing import is_random
from onnx_poolgrad.graph.editing import Replacement, Rule
from onnx_poolgrad.graph.nodes import attributes, dtype_of, optional_input, rank_of, required_inputs
from onnx_poolgrad.graph.opsets import spell_out
from onnx_poolgrad.rewrites.lower.devices import images
from onnx_poolgrad.rewrites.lower.devices.placement import data_type, takes
from onnx_poolgrad.rewrites.lower.devices.unrolling import unrolled_scan

_DEFINED_BY_ONNX = (
    *("AffineGrid", "Attention", "CenterCropPad", "RotaryEmbedding"),
    *("Celu", "Gelu", "HardSwish", "LogSoftmax", "Mish", "Selu", "Shrink", "Softsign", "Swish"),
    *("GroupNormalization", "MeanVarianceNormalization", "RMSNormalization"),
)
_ON_FLOATS_AND_INT32 = ("Abs", "Mod", "Neg", "Sign")


def substitute(b: Builder, node: ir.Node) -> Replacement | None:
    if any(x is not None and (x.dtype is None or x.shape is None) for x in node.inputs):
        return None
    if node.op_type in _ON_FLOATS_AND_INT32 and not takes(b.engine, "Sub", data_type(node)):
        return None
    if node.op_type in _DEFINED_BY_ONNX:
        return spell_out(b, node, b.opset)
    rule = _RULES.get(node.op_type) or images.RULES.get(node.op_type)
    return None if rule is None else rule(b, node)


def _first(node: ir.Node) -> ir.Value:
    return required_inputs(node, 1)[0]


def _sum(b: Builder, node: ir.Node) -> Replacement:
    total = functools.reduce(b.Add, required_inputs(node, len(node.inputs)))
    return b.Div(total, len(node.inputs)) if node.op_type == "Mean" else total


def _picked(b: Builder, node: ir.Node, log_probabilities: ir.Value) -> ir.Value:
    """The negative log likelihood. A device checks no index, so a label that is no class makes it NaN."""
    labels, class_weights, given = required_inputs(node, 2)[1], optional_input(node, 2), attributes(node)
    classes = b.size(log_probabilities, 1)
    is_class = b.And(b.GreaterOrEqual(labels, -classes), b.Less(labels, classes))
    safe = b.Where(is_class, labels, 0)
    picked = b.Squeeze(b.GatherElements(log_probabilities, b.Unsqueeze(safe, [1]), axis=1), [1])
    weights = b.cast_like(is_class, picked) if class_weights is None else b.Gather(class_weights, safe)
    losses = b.Where(is_class, b.Neg(b.Mul(picked, weights)), math.nan)
    if "ignore_index" in given:
        is_ignored = b.Equal(labels, given["ignore_index"])
        losses, weights = b.Where(is_ignored, 0, losses), b.Where(is_ignored, 0, weights)
    if (reduction := given.get("reduction", "mean")) == "none":
        return losses
    total = b.ReduceSum(losses, keepdims=0)
    return total if reduction == "sum" else b.Div(total, b.ReduceSum(weights, keepdims=0))


def _cross_entropy(b: Builder, node: ir.Node) -> Replacement:
    log_probabilities = b.LogSoftmax(_first(node), axis=1)
    return _picked(b, node, log_probabilities), log_probabilities


def _mod(b: Builder, node: ir.Node) -> Replacement | None:
    x, divisor = required_inputs(node, 2)
    if not dtype_of(x).is_integer():
        return None  # A rounded quotient would give another remainder.
    rest = b.Sub(x, b.Mul(b.Div(x, divisor), divisor))
    if attributes(node).get("fmod"):
        return rest
    is_opposed = b.Where(b.Less(divisor, 0), b.Sub(0, rest), rest)
    return b.Where(b.Less(is_opposed, 0), b.Add(rest, divisor), rest)


def _sign(b: Builder, node: ir.Node) -> Replacement:
    x = _first(node)
    return b.Sub(b.cast_like(b.Greater(x, 0), x), b.cast_like(b.Less(x, 0), x))


def _round(b: Builder, node: ir.Node) -> Replacement:
    """Halves go to the even neighbour."""
    floor = b.Floor(x := b.Abs(_first(node)))
    rest, half = b.Sub(x, floor), b.Mul(floor, 0.5)
    goes_up = b.Where(
        b.Equal(rest, 0.5), b.cast_like(b.Less(b.Floor(half), half), x), b.cast_like(b.Greater(rest, 0.5), x)
    )
    return b.Mul(b.Add(floor, goes_up), b.Sign(_first(node)))


def _is_inf(b: Builder, node: ir.Node) -> Replacement:
    x, given = _first(node), attributes(node)
    largest = float(dtype_of(x).max)
    return b.Or(
        b.Greater(x, largest if given.get("detect_positive", 1) else math.inf),
        b.Less(x, -largest if given.get("detect_negative", 1) else -math.inf),
    )


def _one_hot(b: Builder, node: ir.Node) -> Replacement | None:
    indices, depth, values = required_inputs(node, 3)
    if (listed := known_values.constant_list(depth)) is None:
        return None
    count, rank = int(listed[0]), rank_of(indices) + 1
    axis = attributes(node).get("axis", -1) % rank
    places = b.Unsqueeze(b.cast(indices, ir.DataType.INT64), [axis])
    classes = b.reshape(b.Range(0, count, 1), [count, *[1] * (rank - axis - 1)])
    is_hot = b.Or(b.Equal(places, classes), b.Equal(places, b.Sub(classes, count)))
    return b.Where(is_hot, b.Gather(values, b.constant(1)), b.Gather(values, b.constant(0)))


def _idle_dropout(b: Builder, node: ir.Node) -> Replacement | None:
    return None if is_random(node) else (_first(node), b.Expand(b.constant(True), b.shape(_first(node))))


_RULES: dict[str, Rule] = {
    "Abs": lambda b, node: b.Max(_first(node), b.Sub(0, _first(node))),
    "CastLike": lambda b, node: b.cast_like(*required_inputs(node, 2)),
    "Dropout": _idle_dropout,
    "IsInf": _is_inf,
    "IsNaN": lambda b, node: b.Not(b.Equal(_first(node), _first(node))),
    "Mean": _sum,
    "Mod": _mod,
    "Neg": lambda b, node: b.Sub(0, _first(node)),
    "NegativeLogLikelihoodLoss": lambda b, node: _picked(b, node, _first(node)),
    "OneHot": _one_hot,
    "Or": lambda b, node: b.Not(b.And(*map(b.Not, node.inputs))),
    "Round": _round,
    "Scan": unrolled_scan,
    "Sign": _sign,
    "SoftmaxCrossEntropyLoss": _cross_entropy,
    "Sum": _sum,
    "Xor": lambda b, node: b.Not(b.Equal(*node.inputs)),
}
