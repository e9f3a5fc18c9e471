"""Finds the logits of a net that ends in a softmax or a sigmoid, so that no loss applies that again.

Where nodes only move the probabilities, the logits are moved in the same way. Where they mix them, as a mean
or a resize does, the logits are worked out from the probabilities.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnx_poolgrad.errors import UnsupportedError
from onnx_poolgrad.export.losses import spelt_out
from onnx_poolgrad.export.losses.class_axes import axis_after
from onnx_poolgrad.export.losses.spelt_out import COMPLEMENT, GUARDED, axes_of, bare, match, number_in, strip
from onnx_poolgrad.graph import traits
from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.facts import dims_of, reduced_axes
from onnx_poolgrad.graph.matching import ANY, SCALED, factor_of, op
from onnx_poolgrad.graph.nodes import attributes, describe, dtype_of, subgraphs

_MOVING = traits.MOVING - {"GatherElements", "GatherND"}
"""The axis of classes cannot be followed through those two."""
_AVERAGING = (
    *("AveragePool", "Clip", "GlobalAveragePool", "GlobalMaxPool", "GridSample", "MaxPool", "Pad"),
    *("ReduceMax", "ReduceMean", "ReduceMin", "Relu", "Resize"),
)
_FUSED = ("FusedConv", "FusedGemm")
_ONE_NORMS = (("Normalizer", "L1"), ("LpNormalization", 1))
_POSITIVE = op(("Exp", "Sigmoid", "Softmax", "Softplus"))
_RESHAPED = op(traits.RESHAPING, "x")
_DEEPEST = 32
_ONE = 1.01
"""With room for weights such as 0.334."""

_Build = Callable[[Builder, bool], ir.Value]


@dataclass(frozen=True)
class Squashing:
    """How a tensor of probabilities came about."""

    sources: tuple[ir.Value, ...]
    """What `build` reads of the net."""
    build: _Build
    """Makes logits in the tensor's shape: for a softmax over the classes, or, if told so, for a sigmoid."""
    is_softmax: bool = False
    axis: int | None = None
    """The softmax's, unless it has been split or merged."""
    is_log: bool = False
    ceiling: float = 1.0
    """Of the tensor's items."""


def find_squashing(value: ir.Value) -> Squashing | None:
    """None for a tensor that is not shown to hold probabilities or their logarithms."""
    found = _find(value, _DEEPEST)
    return found if found and _counts(found) else None


def _find(value: ir.Value, depth: int) -> Squashing | None:
    value = bare(value)
    if (node := value.producer()) is None or not depth:
        return None
    if subgraphs(node):
        return _from_bodies(value, node, depth - 1)
    if not node.inputs or node.inputs[0] is None:
        return None
    if found := _squashed_here(value, node, node.inputs[0], depth - 1):
        return found
    if (inner := strip(GUARDED, value)) is not value and (found := _find(inner, depth - 1)):
        return found
    if node.op_type == "Concat":
        return _joined(value, node, depth - 1)
    if node.op_type in (*_MOVING, "Exp", "Log"):
        found = _find(node.inputs[0], depth - 1)
        return found and _moved(value, node, found)
    return _mixed(value, node, depth - 1)


def _squashed_here(value: ir.Value, node: ir.Node, x: ir.Value, depth: int) -> Squashing | None:
    op_type, given = node.op_type, attributes(node)
    if op_type in traits.SOFTMAXES:
        return _softmax(value, x, [given.get("axis", -1)], is_log=op_type == "LogSoftmax")
    if op_type == "Sigmoid":
        return _sigmoid(x, 1)
    if op_type in _FUSED and given.get("activation") == "Sigmoid" and len(node.inputs) <= 3:
        plain = {name: setting for name, setting in given.items() if not name.startswith("activation")}
        return Squashing(
            tuple(filter(None, node.inputs)),
            lambda b, _: b.widened(b.op(op_type.removeprefix("Fused"), *node.inputs, **plain)),
        )
    if "HardSigmoid" in (op_type, given.get("activation")) or given.get("activation") == "Sigmoid":
        return _from_probabilities(value)
    for pattern, factor in spelt_out.SIGMOIDS:
        if m := match(pattern, value):
            return _sigmoid(m["x"], factor)
    if m := match(spelt_out.LOG_SIGMOID, value):
        return dataclasses.replace(_sigmoid(m["x"], 1), is_log=True)
    if m := match(spelt_out.LOG_NORMALISED, value):
        return _softmax(value, spelt_out.without_maximum(m["x"], axes_of(m)), axes_of(m), is_log=True)
    if (op_type, given.get("norm", given.get("p"))) in _ONE_NORMS and dims_of(x):
        return _normalised(value, x, [given.get("axis", -1) % len(dims_of(x))], depth)
    if m := match(spelt_out.NORMALISED, value):
        return _normalised(value, m["x"], axes_of(m), depth)
    if m := match(spelt_out.EVEN_IF_ZERO, value):
        return _normalised(value, m["x"], axes_of(m), depth) or _from_probabilities(
            value, True, axes_of(m)[0]
        )
    if (m := match(COMPLEMENT, value)) and (found := _find(m["x"], depth)) and _is_probability(found):
        return Squashing(found.sources, lambda b, _: b.Neg(found.build(b, True)))
    return None


def _sigmoid(x: ir.Value, factor: float) -> Squashing:
    return Squashing((x,), lambda b, _: b.widened(x) if factor == 1 else b.Mul(b.widened(x), factor))


def _softmax(value: ir.Value, x: ir.Value, axes: Sequence[int], is_log: bool = False) -> Squashing:
    def build(b: Builder, as_odds: bool) -> ir.Value:
        if as_odds and axis is not None and dims[axis] == 1:
            raise UnsupportedError(
                f"{value.name!r} is a softmax over one class, which is 1 whatever the net learns; "
                f"to train its input, give --prediction {x.name!r}"
            )
        return _log_odds(b, b.widened(x), axes) if as_odds else b.widened(x)

    dims = dims_of(x)
    long_axes = [axis % len(dims) for axis in axes if dims and (dims[axis] != 1 or len(axes) == 1)]
    axis = long_axes[0] if len(long_axes) == 1 else None
    return Squashing((x,), build, is_softmax=True, axis=axis, is_log=is_log)


def _normalised(value: ir.Value, x: ir.Value, axes: list[int], depth: int) -> Squashing | None:
    """x / sum(x), which is a softmax if x is positive."""
    if m := match(op.Exp("x"), x):
        return _softmax(value, spelt_out.without_maximum(m["x"], axes), axes)
    axis = axes[0] if len(axes) == 1 else None
    found = _find(x, depth)
    if found and found.is_softmax and not found.is_log and found.axis == axis:
        sources = found.sources
        if len(sources) == 1 and dims_of(sources[0]) == dims_of(value):  # It summed to 1 already.
            return found
    if found and any(match(pattern, x) for pattern, _ in spelt_out.SIGMOIDS):  # Their Exp may overflow.

        def build(b: Builder, as_odds: bool) -> ir.Value:
            logs = b.Neg(b.Softplus(b.Neg(found.build(b, True))))
            return _log_odds(b, logs, axes) if as_odds else logs

        return Squashing(found.sources, build, True, axis)
    is_positive = match(_POSITIVE | op.Mul(_POSITIVE, ANY), x)
    return _from_probabilities(value, True, axis) if is_positive or (found and not found.is_log) else None


def _moved(value: ir.Value, node: ir.Node, found: Squashing) -> Squashing | None:
    def build(b: Builder, as_odds: bool) -> ir.Value:
        logits, given = found.build(b, as_odds), attributes(node)
        if node.op_type == "Transpose" and "perm" in given:
            return b.transpose(logits, given["perm"])
        return b.copy(node, logits, *node.inputs[1:])[value.index() or 0]

    if node.op_type in ("Exp", "Log"):
        is_log = node.op_type == "Log"
        return None if found.is_log == is_log else dataclasses.replace(found, is_log=is_log)
    return dataclasses.replace(found, build=build, axis=_axis_of(value, node, [found]))


def _joined(value: ir.Value, node: ir.Node, depth: int) -> Squashing | None:
    inputs, axis = [x for x in node.inputs if x is not None], attributes(node)["axis"]
    found = [_find(x, depth) for x in inputs]
    squashed = [part for part in found if part and _counts(part)]
    if not squashed:
        dims = dims_of(value)
        is_pair = len(inputs) == 2 and dims and (m := match(COMPLEMENT, inputs[0])) and m["x"] is inputs[1]
        return _from_probabilities(value, True, axis % len(dims)) if is_pair and dims[axis] == 2 else None
    if len(squashed) == 2 == len(inputs) and (pair := _two_classes(value, inputs, squashed, axis)):
        return pair
    # Each part that is not squashed holds logits already.
    parts = [
        part if part and part in squashed else _sigmoid(x, 1) for part, x in zip(found, inputs, strict=True)
    ]
    is_softmax, classes = any(part.is_softmax for part in parts), _axis_of(value, node, parts)
    is_one_softmax = all(part.is_softmax for part in parts) and (
        len(parts) == 1 or classes != axis % max(len(dims_of(value)), 1)
    )

    def build(b: Builder, as_odds: bool) -> ir.Value:
        if is_softmax and not is_one_softmax and not as_odds:
            raise UnsupportedError(
                f"{describe(node)} joins a softmax to other scores, so they are not one choice among "
                "classes; give a --loss and a --prediction for each part"
            )
        return b.Concat(*(part.build(b, as_odds) for part in parts), axis=axis)

    sources = tuple(dict.fromkeys(source for part in parts for source in part.sources))
    is_whole = len(squashed) == len(parts) and len({part.is_log for part in parts}) == 1
    # Parts of different kinds have no ceiling in common, so nothing that mixes them counts as a probability.
    ceiling = max(part.ceiling for part in parts) if is_whole else math.nan
    return Squashing(sources, build, is_softmax, classes, parts[0].is_log, ceiling)


def _two_classes(
    value: ir.Value, inputs: Sequence[ir.Value], parts: Sequence[Squashing], axis: int
) -> Squashing | None:
    """[1 - sigmoid(x), sigmoid(x)], as skl2onnx writes it, is the softmax of [0, x]."""
    if not dims_of(value) or dims_of(inputs[0])[axis] != 1:
        return None
    for place in (1, 0):
        p, rest = inputs[place], inputs[1 - place]
        if (first := match(_RESHAPED, p)) and (second := match(_RESHAPED, rest)):
            p, rest = first["x"], second["x"]
        if (m := match(COMPLEMENT, rest)) and spelt_out.is_same(m["x"], p):
            break
    else:
        return None

    def build(b: Builder, as_odds: bool) -> ir.Value:
        logits = parts[place].build(b, True)
        other = b.Neg(logits) if as_odds else b.zeros(b.shape(logits), logits)
        return b.Concat(*((other, logits) if place else (logits, other)), axis=axis)

    return Squashing(parts[place].sources, build, is_softmax=True, axis=axis % len(dims_of(value)))


def _mixed(value: ir.Value, node: ir.Node, depth: int) -> Squashing | None:
    """Means, products and the like of probabilities."""
    op_type, factor = node.op_type, 1.0
    if (m := match(SCALED, value)) and len(dims_of(m.values.get("factor"))) <= len(dims_of(m["x"])):
        inputs, factor = [m["x"]], factor_of(m)
    elif op_type in (*_AVERAGING, "ReduceSum"):
        inputs = [x for x in node.inputs[:1] if x is not None]
        if op_type == "ReduceSum":
            sizes = [dims_of(inputs[0])[axis] for axis in reduced_axes(node) or ()]
            factor = math.prod(size if isinstance(size, int) else math.inf for size in sizes)
    elif op_type in ("Add", "Max", "Mean", "Min", "Mul", "Sum", "Where"):
        inputs = [x for x in node.inputs[op_type == "Where" :] if x is not None]
        if op_type not in ("Add", "Sum"):
            inputs = [x for x in inputs if not _is_mask(x)]
    else:
        return None
    parts: dict[ir.Value, Squashing] = {}
    for x in inputs:
        found = _find(x, depth)
        if found is None or found.is_log or math.isnan(found.ceiling):
            return None
        parts[x] = found
    if not parts or factor <= 0:
        return None
    combine: Callable[[list[float]], float] = {"Add": sum, "Sum": sum, "Mul": math.prod}.get(op_type, max)  # type: ignore[assignment]
    axes = {x: part.axis for x, part in parts.items()}
    return _from_probabilities(
        value,
        any(part.is_softmax for part in parts.values()),
        axis_after(node, value, axes),
        factor * combine([parts[x].ceiling for x in inputs]),
    )


def _from_bodies(value: ir.Value, node: ir.Node, depth: int) -> Squashing | None:
    """The result of an If, a Loop or a Scan, whose inner logits cannot be read from outside."""

    def refuse(b: Builder, as_odds: bool) -> ir.Value:
        raise UnsupportedError(
            f"{describe(node)} does not give {value.name!r} as probabilities of one kind, nor as logits; "
            "export the net without its last softmax or sigmoid"
        )

    def axis_outside(x: ir.Value, axis: int | None) -> int | None:
        stacked = len(dims_of(value)) - len(dims_of(x))
        is_followed = stacked == 0 or (stacked == 1 and not any(attributes(node).get("scan_output_axes", ())))
        return axis + stacked if axis is not None and is_followed else None

    # A Loop's body gives its condition first.
    results = [body.outputs[(value.index() or 0) + (node.op_type == "Loop")] for body in subgraphs(node)]
    parts = {x: part for x in results if (part := _find(x, depth)) and _counts(part)}
    if not parts:
        return None
    kinds = {(part.is_softmax, part.is_log, axis_outside(x, part.axis)) for x, part in parts.items()}
    is_softmax, is_log, axis = next(iter(kinds))
    if len(parts) < len(results) or len(kinds) > 1 or (is_log and axis is None):
        return Squashing((value,), refuse, ceiling=math.nan)
    if is_log and axis is not None:
        return _softmax(value, value, [axis], is_log=True)
    return _from_probabilities(value, is_softmax, axis, max(part.ceiling for part in parts.values()))


def _from_probabilities(
    value: ir.Value, is_softmax: bool = False, axis: int | None = None, ceiling: float = 1
) -> Squashing:
    def build(b: Builder, as_odds: bool) -> ir.Value:
        p = b.widened(value)
        least = float(np.finfo(dtype_of(p).numpy()).tiny) ** 0.5  # whose inverse is far from overflowing
        logs = b.Log(b.Max(p, least))
        if is_softmax and not as_odds:
            return logs
        if ceiling > _ONE:
            raise UnsupportedError(
                f"{value.name!r} comes from a softmax, but may exceed 1; name its logits with --prediction"
            )
        return b.Sub(logs, b.Log(b.Max(b.Sub(1, p), least)))

    return Squashing((value,), build, is_softmax, axis, ceiling=ceiling)


def _log_odds(b: Builder, logits: ir.Value, axes: Sequence[int]) -> ir.Value:
    """log(p / (1 - p)) of a softmax. Only for the likeliest class can 1 - p cancel, so that is summed."""
    logs = b.Sub(logits, b.reduce("ReduceLogSumExp", logits, axes, keepdims=True))
    is_top = b.Greater(logs, math.log(0.75))
    others = b.Where(is_top, b.constant_like(-1e30, logs), logs)
    rest = b.Where(
        is_top, b.reduce("ReduceLogSumExp", others, axes, keepdims=True), b.Log(b.Sub(1, b.Exp(others)))
    )
    return b.Sub(logs, rest)


def _axis_of(value: ir.Value, node: ir.Node, parts: Sequence[Squashing]) -> int | None:
    return axis_after(node, value, {x: part.axis for x, part in zip(node.inputs, parts, strict=False) if x})


def _counts(found: Squashing) -> bool:
    """A sigmoid that is scaled up bounds logits, or a regression's range."""
    return found.is_softmax or not found.ceiling > _ONE


def _is_probability(found: Squashing) -> bool:
    return not found.is_log and found.ceiling <= _ONE


def _is_mask(value: ir.Value) -> bool:
    """A constant from 0 to 1, or truth values as numbers."""
    value = strip(_RESHAPED | op.Expand("x"), value)
    if (m := match(op(traits.CASTS, "x"), value)) and m["x"].dtype == ir.DataType.BOOL:
        return True
    return (number := number_in(value)) is not None and 0 <= number <= 1
