"""Finds the layers that exporters spell out in small nodes, so that each is differentiated as one operator.

An activation or a norm is known by the formula that its nodes multiply out to, however they are arranged.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import onnx_ir as ir

from onnx_poolgrad.autodiff.registry import RULES
from onnx_poolgrad.autodiff.shared_sizes import have_one_shape, mark_shared_sizes
from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.domains import DOMAIN
from onnx_poolgrad.graph.facts import Dim, dims_of, fact_of, listed_dims, reduced_axes
from onnx_poolgrad.graph.fills import fill_of
from onnx_poolgrad.graph.known_values import constant
from onnx_poolgrad.graph.matching import ABSENT, Match, Matcher, op, single_number
from onnx_poolgrad.graph.nodes import attributes, is_absent, rank_of
from onnx_poolgrad.operators.normalization import channels_first, normalized
from onnx_poolgrad.rewrites.recognise import formulas
from onnx_poolgrad.rewrites.recognise.attention import recognise_attention
from onnx_poolgrad.rewrites.recognise.formulas import (
    Formula,
    Unsupported,
    X,
    clip,
    mean,
    odd,
    sigmoid,
    softplus,
)
from onnx_poolgrad.rewrites.recognise.heads import recognise_heads
from onnx_poolgrad.rewrites.recognise.positions import recognise_positions
from onnx_poolgrad.rewrites.recognise.products import dequantizing_product
from onnx_poolgrad.rewrites.recognise.rewriting import Rewriter
from onnx_poolgrad.rewrites.recognise.simplifying import simplify_layers

_MOST_NODES = 14


def _number(formula: Formula | None, default: float = 0) -> float:
    if (number := default if formula is None else formula.number) is None:
        raise Unsupported
    return number


def _bounded(first: Formula, second: Formula, bound: str) -> Formula:
    x, number = (second, first) if second.number is None else (first, second)
    return clip(x, **{bound: _number(number)})


_STEPS: dict[str, Callable[..., Formula]] = {
    "Add": lambda x, y: x + y,
    "Cast": lambda x, **_: x,
    "Clip": lambda x, low=None, high=None: clip(x, _number(low, -math.inf), _number(high, math.inf)),
    "Div": lambda x, y: x * y**-1,
    "Erf": lambda x: odd("erf", x),
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: clip(x * alpha + beta, 0, 1),
    "Max": lambda x, y: _bounded(x, y, "low"),
    "Min": lambda x, y: _bounded(x, y, "high"),
    "Mul": lambda x, y: x * y,
    "Neg": lambda x: x * -1,
    "Pow": lambda x, y: x ** _number(y),
    "Reciprocal": lambda x: x**-1,
    "ReduceMean": lambda x, **_: mean(x),
    "Sigmoid": sigmoid,
    "Softplus": softplus,
    "Sqrt": lambda x: x**0.5,
    "Sub": lambda x, y: x - y,
    "Tanh": lambda x: odd("tanh", x),
}
_ACTIVATIONS: list[tuple[dict[str, Any], Formula]] = [
    ({"activation": "silu"}, X * sigmoid(X)),
    ({"activation": "silu", "alpha": 1.702}, X * sigmoid(X * 1.702)),
    ({"activation": "hard_swish"}, X * clip(X + 3, 0, 6) * (1 / 6)),
    ({"activation": "gelu"}, X * 0.5 * (odd("erf", X * math.sqrt(0.5)) + 1)),
    ({"activation": "gelu_tanh"}, X * sigmoid((X + X**3 * 0.044715) * math.sqrt(8 / math.pi))),
    ({"activation": "mish"}, X * odd("tanh", softplus(X))),
]
_ABSORBED = {
    *_STEPS,
    "Attention",
    "Concat",
    "DequantizeLinear",
    "Dropout",
    "Gather",
    "GatherElements",
    "Gemm",
    "Identity",
    "MatMul",
    "Slice",
    "Softmax",
    "SoftmaxCrossEntropyLoss",
    "Split",
    "Where",
}
"""A user's own rule for one of these must get its nodes as they are."""

_GROUP_NORM = op.Reshape(op.InstanceNormalization(op.Reshape("x", "shape"), 1, 0).named("norm"))
_GATED = op.Mul(op.Activation("x", ABSENT, domain=DOMAIN).named("activation"), "gate").where(
    lambda m: have_one_shape(m["gate"], m["activation"])
)
_NORM_WITHOUT_BIAS = op.Normalization(
    *("x", "scale", ABSENT, ABSENT, ABSENT, ABSENT),
    domain=DOMAIN,
    when=lambda node: "activation" not in node.attributes and node.outputs[0].dtype == ir.DataType.FLOAT,
).named("norm")
_NORMED = _NORM_WITHOUT_BIAS | op.Cast(_NORM_WITHOUT_BIAS) | op.Transpose(_NORM_WITHOUT_BIAS).named("turn")
_WEIGHTED = op.Add(_NORMED, "weight") | op.Mul(_NORMED, "weight").where(lambda m: is_absent(m["scale"]))


def recognise_layers(
    model: ir.Model, kept: Collection[ir.Value], wrt: Collection[ir.Value], has_kernels: bool
) -> None:
    """Takes an inferred forward model. The values in `kept`, and the graph's outputs, stay as they are."""
    present = _ABSORBED & {node.op_type for node in model.graph}
    if any(RULES["", op_type].is_users for op_type in present if ("", op_type) in RULES):
        return
    rewriter = Rewriter(model, kept)
    simplify_layers(rewriter)
    if has_kernels:
        recognise_positions(rewriter, wrt)
        recognise_attention(rewriter, wrt)
        rewriter.apply(dequantizing_product, "Gemm", "MatMul")
        recognise_heads(rewriter, wrt)
    recogniser = _Recogniser(model.graph, rewriter.kept)
    # From the end, the whole of a layer comes before its parts.
    rewriter.apply(recogniser.spelt_out, "Div", "Mul", order=reversed)
    rewriter.apply(recogniser.group_norm, "Reshape")
    mark_shared_sizes(model.graph, ())
    rewriter.apply(recogniser.weights_or_gate, "Add", "Mul")
    rewriter.apply(recogniser.longer_concat, "Concat")


class _Recogniser:
    def __init__(self, graph: ir.Graph, kept: set[ir.Value]) -> None:
        self._kept = kept
        self._matcher = Matcher(
            lambda x: x.producer() if x not in kept and len(x.uses()) == 1 else None, fill_of
        )
        self._places = {node: place for place, node in enumerate(graph)}
        self._concats: dict[tuple[Any, ...], ir.Value] = {}
        self._absorbed: set[ir.Node] = set()

    def spelt_out(self, b: Builder, end: ir.Node) -> ir.Value | None:
        if end in self._absorbed:
            return None
        for x, nodes in self._functions_of_one_tensor(end):
            means = {_mean_axis(node) for node in nodes if node.op_type == "ReduceMean"}
            if len(means) > 1:
                continue
            try:
                formula = _formula_of(x, nodes)
                result = _as_norm(b, x, formula, means.pop()) if means else _as_activation(b, x, formula)
            except ArithmeticError:
                continue
            if result is not None:
                self._absorbed.update(nodes)
                return result
        return None

    def group_norm(self, b: Builder, end: ir.Node) -> ir.Value | None:
        """PyTorch writes it as an InstanceNormalization over [batch, groups, the rest]."""
        if not (m := self._matcher.match(_GROUP_NORM, end)) or fact_of(m["x"]) != fact_of(end.outputs[0]):
            return None
        x, dims, grouped = m["x"], dims_of(m["x"]), listed_dims(m["shape"]) or ()
        if len(dims) < 2 or len(grouped) != 3 or grouped[0] not in (0, dims[0]):
            return None
        channels, groups = dims[1], grouped[1]
        if not isinstance(channels, int) or not isinstance(groups, int) or groups < 1 or channels % groups:
            return None
        epsilon = attributes(m.node("norm")).get("epsilon")
        return normalized(
            b, x, None, None, over="group", groups=groups, epsilon=epsilon, **channels_first(x)
        )[0]

    def weights_or_gate(self, b: Builder, node: ir.Node) -> ir.Value | None:
        """The scale and the bias after a norm, or the gate that an activation is multiplied by."""
        if m := self._matcher.match(_GATED, node):
            return b.op("Activation", m["x"], m["gate"], domain=DOMAIN, **attributes(m.node("activation")))
        for m in self._matcher.matches(_WEIGHTED, node):
            if _is_one_per_channel(m, dims_of(node.outputs[0])):
                vector = m["weight"] if rank_of(m["weight"]) == 1 else b.reshape(m["weight"], [-1])
                weights = (vector, None) if node.op_type == "Mul" else (m["scale"], vector)
                y = normalized(b, m["x"], *weights, **attributes(m.node("norm")))[0]
                return b.Transpose(y, **attributes(m.node("turn"))) if "turn" in m else y
        return None

    def longer_concat(self, b: Builder, node: ir.Node) -> ir.Value | None:
        """A dense block joins all earlier features again and again, which would multiply their gradients."""
        axis, result = attributes(node)["axis"], None
        if len(node.inputs) > 2 and (earlier := self._concats.get((axis, *node.inputs[:-1]))) is not None:
            result = b.Concat(earlier, node.inputs[-1], axis=axis)
        self._concats[axis, *node.inputs] = result or node.outputs[0]
        return result

    def _functions_of_one_tensor(self, end: ir.Node) -> Iterator[tuple[ir.Value, list[ir.Node]]]:
        """Ever larger sets of nodes that end here, read one tensor and scalars, and serve nothing else."""
        nodes: list[ir.Node] = []
        frontier, node = set(end.outputs), end
        while len(nodes) < _MOST_NODES and not node.domain and node.op_type in _STEPS:
            (value,) = node.outputs
            is_shared = value in self._kept or not set(value.consumers()) <= set(nodes)
            if value.dtype != ir.DataType.FLOAT or (nodes and is_shared):
                return
            nodes.insert(0, node)
            frontier.remove(value)
            frontier.update(x for x in node.inputs if x is not None and not _is_setting(x, node))
            if len(frontier) == 1 and len(nodes) > 1:
                (x,) = frontier
                if x.shape and fact_of(x) == fact_of(end.outputs[0]):
                    yield x, nodes
            makers = [maker for x in frontier if (maker := x.producer()) in self._places and maker]
            if not makers:
                return
            node = max(makers, key=self._places.__getitem__)


def _is_setting(value: ir.Value, reader: ir.Node) -> bool:
    known = constant(value)
    return known is not None and (known.size == 1 or reader.op_type == "ReduceMean")


def _mean_axis(node: ir.Node) -> int | None:
    axes = reduced_axes(node) or []
    return axes[0] if len(axes) == 1 and attributes(node).get("keepdims", 1) else None


def _is_one_per_channel(found: Match, dims: Sequence[Dim]) -> bool:
    """Whether the weight lies along the norm's channels in a result of these sizes."""
    rank, shape = rank_of(found["x"]), fact_of(found["weight"]).dims
    axis = rank - 1 if attributes(found.node("norm")).get("channels_last", 1) else 1
    if "turn" in found:
        axis = list(attributes(found.node("turn")).get("perm", range(rank)[::-1])).index(axis)
    if shape is None or len(dims) != rank or not isinstance(dims[axis], int):
        return False
    return [*[1] * (rank - len(shape)), *shape] == [size if i == axis else 1 for i, size in enumerate(dims)]


def _formula_of(x: ir.Value, nodes: Sequence[ir.Node]) -> Formula:
    found: dict[ir.Value | None, Formula | None] = {x: X, None: None}
    for node in nodes:
        operands = node.inputs[:1] if node.op_type == "ReduceMean" else node.inputs
        if len(operands) != 2 and node.op_type in ("Max", "Min"):
            raise Unsupported
        for value in operands:
            if value not in found:
                if (number := single_number(value)) is None:
                    raise Unsupported
                found[value] = formulas.constant(number)
        found[node.outputs[0]] = result = _STEPS[node.op_type](*map(found.get, operands), **attributes(node))
    return result


def _as_activation(b: Builder, x: ir.Value, formula: Formula) -> ir.Value | None:
    for settings, expected in _ACTIVATIONS:
        if formulas.matches(formula, expected):
            return b.op("Activation", x, b.absent(x), domain=DOMAIN, **settings)
    return None


def _as_norm(b: Builder, x: ir.Value, formula: Formula, axis: int | None) -> ir.Value | None:
    if axis is None:
        return None
    order = [*range(axis), *range(axis + 1, rank_of(x)), axis]
    for over, centred in (("last", X - mean(X)), ("rms", X)):
        if (epsilon := formulas.norm_epsilon(formula, centred)) is not None:
            y = normalized(b, b.transpose(x, order), None, None, over=over, epsilon=epsilon)[0]
            return b.transpose(y, [order.index(place) for place in range(len(order))])
    return None
