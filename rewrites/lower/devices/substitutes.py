"""Standard operators in others that every device has."""

from __future__ import annotations

import functools
import math
from typing import Any

import onnx_ir as ir

from onnx_poolgrad.graph import known_values
from onnx_poolgrad.graph.builder import Builder, Operand
from onnx_poolgrad.graph.drawing import is_random
from onnx_poolgrad.graph.editing import Replacement, forms_of
from onnx_poolgrad.graph.nodes import attributes, dtype_of, rank_of, required_inputs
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
    return None if (rule := _rule_for(node)) is None else rule(b, node)


def _picked(b: Builder, logs: ir.Value, labels: ir.Value, table: Operand = None, **given: Any) -> ir.Value:
    """The negative log likelihood. A device checks no index, so a label that is no class makes it NaN."""
    classes = b.size(logs, 1)
    is_class = b.And(b.GreaterOrEqual(labels, -classes), b.Less(labels, classes))
    safe = b.Where(is_class, labels, 0)
    picked = b.Squeeze(b.GatherElements(logs, b.Unsqueeze(safe, [1]), axis=1), [1])
    weights = b.cast_like(is_class, picked) if table is None else b.Gather(table, safe)
    losses = b.Where(is_class, b.Neg(b.Mul(picked, weights)), math.nan)
    if "ignore_index" in given:
        is_ignored = b.Equal(labels, given["ignore_index"])
        losses, weights = b.Where(is_ignored, 0, losses), b.Where(is_ignored, 0, weights)
    if (reduction := given.get("reduction", "mean")) == "none":
        return losses
    total = b.ReduceSum(losses, keepdims=0)
    return total if reduction == "sum" else b.Div(total, b.ReduceSum(weights, keepdims=0))


def _cross_entropy(b: Builder, node: ir.Node) -> Replacement:
    logs = b.LogSoftmax(node.inputs[0], axis=1)
    return b.NegativeLogLikelihoodLoss(logs, *node.inputs[1:], **attributes(node)), logs


def _mod(b: Builder, x: ir.Value, divisor: ir.Value, *, fmod: int = 0) -> Replacement | None:
    if not dtype_of(x).is_integer():
        return None  # A rounded quotient would give another remainder.
    rest = b.Sub(x, b.Mul(b.Div(x, divisor), divisor))
    if fmod:
        return rest
    is_opposed = b.Where(b.Less(divisor, 0), b.Sub(0, rest), rest)
    return b.Where(b.Less(is_opposed, 0), b.Add(rest, divisor), rest)


def _round(b: Builder, x: ir.Value) -> Replacement:
    """Halves go to the even neighbour."""
    floor = b.Floor(magnitude := b.Abs(x))
    rest, half = b.Sub(magnitude, floor), b.Mul(floor, 0.5)
    is_odd, is_past_half = b.Less(b.Floor(half), half), b.Greater(rest, 0.5)
    goes_up = b.Where(b.Equal(rest, 0.5), b.cast_like(is_odd, x), b.cast_like(is_past_half, x))
    return b.Mul(b.Add(floor, goes_up), b.Sign(x))


def _is_inf(b: Builder, x: ir.Value, *, detect_positive: int = 1, detect_negative: int = 1) -> Replacement:
    high, low = (dtype_of(x).max if flag else math.inf for flag in (detect_positive, detect_negative))
    return b.Or(b.Greater(x, float(high)), b.Less(x, -float(low)))


def _one_hot(
    b: Builder, at: ir.Value, depth: ir.Value, values: ir.Value, *, axis: int = -1
) -> ir.Value | None:
    if (listed := known_values.constant_list(depth)) is None:
        return None
    count, rank = int(listed[0]), rank_of(at) + 1
    axis %= rank
    places = b.Unsqueeze(b.cast(at, ir.DataType.INT64), [axis])
    classes = b.reshape(b.Range(0, count, 1), [count, *[1] * (rank - axis - 1)])
    is_hot = b.Or(b.Equal(places, classes), b.Equal(places, b.Sub(classes, count)))
    return b.Where(is_hot, b.Gather(values, b.constant(1)), b.Gather(values, b.constant(0)))


def _idle_dropout(b: Builder, node: ir.Node) -> Replacement | None:
    (x,) = required_inputs(node, 1)
    return None if is_random(node) else (x, b.Expand(b.constant(True), b.shape(x)))


_rule_for = forms_of(
    **images.RULES,
    Abs=lambda b, x: b.Max(x, b.Sub(0, x)),
    CastLike=Builder.cast_like,
    Dropout=_idle_dropout,
    IsInf=_is_inf,
    IsNaN=lambda b, x: b.Not(b.Equal(x, x)),
    Mean=lambda b, *terms: b.Div(functools.reduce(b.Add, terms), len(terms)),
    Mod=_mod,
    Neg=lambda b, x: b.Sub(0, x),
    NegativeLogLikelihoodLoss=_picked,
    OneHot=_one_hot,
    Or=lambda b, x, y: b.Not(b.And(b.Not(x), b.Not(y))),
    Round=_round,
    Scan=unrolled_scan,
    Sign=lambda b, x: b.Sub(b.cast_like(b.Greater(x, 0), x), b.cast_like(b.Less(x, 0), x)),
    SoftmaxCrossEntropyLoss=_cross_entropy,
    Sum=lambda b, *terms: functools.reduce(b.Add, terms),
    Xor=lambda b, x, y: b.Not(b.Equal(x, y)),
)
