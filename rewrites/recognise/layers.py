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
from onnx_poolgrad.graph.builder import Builder, WeightKeepingBuilder
from onnx_poolgrad.graph.domains import DOMAIN
from onnx_poolgrad.graph.editing import stand_in_for
from onnx_poolgrad.graph.facts import fact_of, listed_dims
from onnx_poolgrad.graph.known_values import constant, constant_list
from onnx_poolgrad.graph.nodes import attributes, is_absent, label, optional_input, rank_of, required_inputs
from onnx_poolgrad.graph.tidying import remove_unused
from onnx_poolgrad.operators.normalization import channels_first, normalized
from onnx_poolgrad.rewrites.recognise import formulas
from onnx_poolgrad.rewrites.recognise.attention import recognise_attention
from onnx_poolgrad.rewrites.recognise.formulas import Formula, Unsupported, X, clip, mean, odd, sigmoid
from onnx_poolgrad.rewrites.recognise.simplifying import filled_with, simplify_layers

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
]
_ABSORBED = {
    *_STEPS,
    "Attention",
    "Concat",
    "Dropout",
    "Gather",
    "Identity",
    "MatMul",
    "Slice",
    "Softmax",
    "Where",
}
"""A user's own rule for one of these must get its nodes as they are."""


def recognise_layers(
    model: ir.Model, kept: Collection[ir.Value], wrt: Collection[ir.Value], has_kernels: bool
) -> None:
    """Takes an inferred forward model. The values in `kept`, and the graph's outputs, stay as they are."""
    graph = model.graph
    if any(
        RULES["", op].is_users for op in _ABSORBED & {node.op_type for node in graph} if ("", op) in RULES
    ):
        return
    simplify_layers(model, kept)
    if has_kernels:
        recognise_attention(model, kept, wrt)
    recogniser = _Recogniser(graph, {*kept, *graph.outputs})
    # From the end, the whole of a layer comes before its parts.
    for find, ends, order in (
        (recogniser.spelt_out, ("Div", "Mul"), reversed),
        (recogniser.group_norm, ("Reshape",), iter),
        (recogniser.weights_or_gate, ("Add", "Mul"), iter),
        (recogniser.longer_concat, ("Concat",), iter),
    ):
        has_found = False
        if find == recogniser.weights_or_gate:
            mark_shared_sizes(graph, ())
        for node in [node for node in order(graph) if not node.domain and node.op_type in ends]:
            if not node.outputs[0].uses() or node.outputs[0] in recogniser.kept:
                continue
            b = WeightKeepingBuilder(model.opset_imports[""], label(node), graph=graph)
            if (result := find(b, node)) is not None:
                stand_in_for(node, b, result)
                has_found = True
        if has_found:
            remove_unused(graph, spared={maker for value in kept if (maker := value.producer())})


class _Recogniser:
    def __init__(self, graph: ir.Graph, kept: set[ir.Value]) -> None:
        self.kept = kept
        self._places = {node: place for place, node in enumerate(graph)}
        self._concats: dict[tuple[Any, ...], ir.Value] = {}
        self._absorbed: set[ir.Node] = set()

    def spelt_out(self, b: Builder, end: ir.Node) -> ir.Value | None:
        if end in self._absorbed or end.outputs[0].dtype != ir.DataType.FLOAT:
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
        norm = self._only_source(end, 0, "InstanceNormalization")
        if norm is None or (start := self._only_source(norm, 0, "Reshape")) is None:
            return None
        x, shape = required_inputs(start, 2)
        dims, grouped = fact_of(x).dims or (), listed_dims(shape) or ()
        if (
            len(dims) < 2
            or len(grouped) != 3
            or grouped[0] not in (0, dims[0])
            or x.dtype != ir.DataType.FLOAT
        ):
            return None
        is_whole = (
            isinstance(dims[1], int)
            and isinstance(grouped[1], int)
            and grouped[1] > 0
            and dims[1] % grouped[1] == 0
        )
        weights = [filled_with(value) for value in norm.inputs[1:]]
        if not is_whole or weights != [{1}, {0}] or fact_of(end.outputs[0]) != fact_of(x):
            return None
        epsilon = attributes(norm).get("epsilon")
        return normalized(
            b, x, None, None, over="group", groups=grouped[1], epsilon=epsilon, **channels_first(x)
        )[0]

    def weights_or_gate(self, b: Builder, node: ir.Node) -> ir.Value | None:
        """The scale and the bias after a norm, or the gate that an activation is multiplied by."""
        for index in (0, 1):
            other, dims = required_inputs(node, 2)[1 - index], fact_of(node.outputs[0]).dims or ()
            activation = self._only_source(node, index, "Activation") if node.op_type == "Mul" else None
            if (
                activation
                and fact_of(activation.inputs[1]).dims == [0]
                and have_one_shape(other, activation.outputs[0])
            ):
                return b.op(
                    "Activation", activation.inputs[0], other, domain=DOMAIN, **attributes(activation)
                )
            turn = self._only_source(node, index, "Transpose") or self._only_source(node, index, "Cast")
            norm = self._only_source(turn or node, 0 if turn else index, "Normalization")
            if norm is None or not _is_plain(norm) or (turn and turn.outputs[0].dtype != ir.DataType.FLOAT):
                continue
            (x, scale, bias), given = required_inputs(norm, 3), attributes(norm)
            axis = rank_of(x) - 1 if given.get("channels_last", 1) else 1
            if turn and turn.op_type == "Transpose":
                axis = list(attributes(turn).get("perm", range(rank_of(x))[::-1])).index(axis)
            wanted, shape = (
                [size if place == axis else 1 for place, size in enumerate(dims)],
                fact_of(other).dims,
            )
            is_free = fact_of(bias).dims == [0] and (node.op_type == "Add" or fact_of(scale).dims == [0])
            if (
                is_free
                and shape is not None
                and len(dims) == rank_of(x)
                and [1] * (len(dims) - len(shape)) + list(shape) == wanted
                and isinstance(wanted[axis], int)
            ):
                vector = b.reshape(other, [-1]) if len(shape) != 1 else other
                y = normalized(
                    b, x, *((vector, None) if node.op_type == "Mul" else (scale, vector)), **given
                )[0]
                return (
                    b.op(turn.op_type, y, **attributes(turn)) if turn and turn.op_type == "Transpose" else y
                )
        return None

    def longer_concat(self, b: Builder, node: ir.Node) -> ir.Value | None:
        """A dense block joins all earlier features again and again, which would multiply their gradients."""
        if node.outputs[0].dtype != ir.DataType.FLOAT:
            return None
        axis, result = attributes(node)["axis"], None
        if len(node.inputs) > 2 and (earlier := self._concats.get((axis, *node.inputs[:-1]))) is not None:
            result = b.Concat(earlier, node.inputs[-1], axis=axis)
        self._concats[axis, *node.inputs] = result or node.outputs[0]
        return result

    def _only_source(self, node: ir.Node, index: int, op_type: str) -> ir.Node | None:
        """The node that gives an input which nothing else needs."""
        value = optional_input(node, index)
        maker = None if value is None or value in self.kept else value.producer()
        if value is None or maker is None or maker.op_type != op_type or maker.domain not in ("", DOMAIN):
            return None
        return maker if value is maker.outputs[0] and len(value.uses()) == 1 else None

    def _functions_of_one_tensor(self, end: ir.Node) -> Iterator[tuple[ir.Value, list[ir.Node]]]:
        """Ever larger sets of nodes that end here, read one tensor and scalars, and serve nothing else."""
        nodes: list[ir.Node] = []
        frontier, node = set(end.outputs), end
        while len(nodes) < _MOST_NODES and not node.domain and node.op_type in _STEPS:
            (value,) = node.outputs
            if value.dtype != ir.DataType.FLOAT or (
                nodes and (value in self.kept or not set(value.consumers()) <= set(nodes))
            ):
                return
            nodes.insert(0, node)
            frontier = (frontier | {x for x in node.inputs if x is not None and not _is_setting(x, node)}) - {
                value
            }
            if (
                len(frontier) == 1
                and len(nodes) > 1
                and fact_of(x := next(iter(frontier))) == fact_of(end.outputs[0])
                and x.shape
            ):
                yield x, nodes
            makers = [maker for x in frontier if (maker := x.producer()) in self._places and maker]
            if not makers:
                return
            node = max(makers, key=self._places.__getitem__)


def _is_setting(value: ir.Value, reader: ir.Node) -> bool:
    known = constant(value)
    return known is not None and (known.size == 1 or reader.op_type == "ReduceMean")


def _mean_axis(node: ir.Node) -> int | None:
    axes: list[int] = attributes(node).get("axes") or constant_list(optional_input(node, 1)) or []
    return (
        axes[0] % rank_of(node.outputs[0]) if len(axes) == 1 and attributes(node).get("keepdims", 1) else None
    )


def _is_plain(norm: ir.Node) -> bool:
    """Whether a Normalization has nothing but a scale and a bias, and gives float32."""
    has_extras = "activation" in norm.attributes or not all(map(is_absent, required_inputs(norm, 6)[3:]))
    return not has_extras and norm.outputs[0].dtype == ir.DataType.FLOAT


def _formula_of(x: ir.Value, nodes: Sequence[ir.Node]) -> Formula:
    found: dict[ir.Value | None, Formula | None] = {x: X, None: None}
    for node in nodes:
        operands = node.inputs[:1] if node.op_type == "ReduceMean" else node.inputs
        if len(operands) != 2 and node.op_type in ("Max", "Min"):
            raise Unsupported
        for value in operands:
            if value not in found:
                if len(known := constant_list(value) or []) != 1:
                    raise Unsupported
                found[value] = formulas.constant(float(known[0]))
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
