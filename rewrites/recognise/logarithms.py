"""Gives exact forms to the logarithms that exporters spell out naively, as they do `logsigmoid`.

onnxruntime's Sigmoid is 0 from -18 down, and its Exp overflows at 89. A Log makes infinities of both.
"""

from __future__ import annotations

import math
from collections.abc import Collection

import onnx_ir as ir

from onnx_poolgrad.autodiff.registry import RULES
from onnx_poolgrad.graph.builder import Builder, WeightKeepingBuilder
from onnx_poolgrad.graph.editing import discard
from onnx_poolgrad.graph.facts import fact_of
from onnx_poolgrad.graph.matching import single_number
from onnx_poolgrad.graph.nodes import all_graphs, attributes, is_used, label, op_key, required_inputs

_PASSING = {"Add", "Cast", "CastLike", "Clip", "Div", "Identity", "Max", "Min", "Mul", "Neg", "Sub", "Where"}
_MOVING = {"Concat", "Flatten", "Gather", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze"}
_MOST_STEPS = 6
_REWRITTEN = ("Exp", "Log", "Sigmoid", "Softmax")


def stabilise_logarithms(model: ir.Model, wrt: Collection[ir.Value]) -> None:
    """Takes an inferred forward model. Every value stays, and gradients still pass through those in `wrt`."""
    if any(RULES["", op].is_users for op in _REWRITTEN):
        return
    finder = _Finder(set(wrt))
    for op_type, form in (("Log", finder.logarithm), ("Sigmoid", _exact_sigmoid)):
        for graph in all_graphs(model.graph):
            for node in [node for node in graph if op_key(node) == ("", op_type)]:
                b = WeightKeepingBuilder(model.opset_imports[""], label(node))
                if node.outputs[0].dtype is not None and form(b, node) is not None:
                    _become_last(graph, node, b)
                discard(b)


def may_be_inexact(node: ir.Node) -> bool:
    """Whether a node of a file as it was read may give other numbers than its exact form does."""

    def is_exponential(value: ir.Value | None, steps: int) -> bool:
        if value is None or (maker := value.producer()) is None:
            return False
        goes_on = steps and maker.op_type in ("Add", "Cast", "CastLike")
        is_power = maker.op_type in ("Exp", "Pow", "Softmax")
        return is_power or bool(goes_on and any(is_exponential(x, steps - 1) for x in maker.inputs))

    if op_key(node) == ("", "Sigmoid"):
        return _is_magnified(node.outputs[0], _MOST_STEPS)
    return op_key(node) == ("", "Log") and any(is_exponential(x, 2) for x in node.inputs)


def _become_last(graph: ir.Graph, node: ir.Node, b: Builder) -> None:
    """The node of one input turns into the builder's last one, so that whoever holds its value still does."""
    *earlier, last = b.nodes
    graph.insert_before(node, earlier)
    node.op_type = last.op_type
    node.attributes.update(last.attributes)
    node.resize_inputs(len(last.inputs))
    for index, value in enumerate(last.inputs):
        node.replace_input_with(index, value)


class _Finder:
    def __init__(self, wrt: set[ir.Value]) -> None:
        self._wrt = wrt

    def logarithm(self, b: Builder, node: ir.Node) -> ir.Value | None:
        (argument,) = required_inputs(node, 1)
        if softmax := self._maker(argument, "Softmax"):
            return b.LogSoftmax(*softmax.inputs, **attributes(softmax))
        if sigmoid := self._maker(argument, "Sigmoid"):
            return b.Neg(b.Softplus(b.Neg(*sigmoid.inputs)))
        sign, term = self._beside_one(argument)
        if sign < 0 and (sigmoid := self._maker(term, "Sigmoid")):
            return b.Neg(b.Softplus(*sigmoid.inputs))
        if sign > 0 and (exponent := self._exponent(b, term)):
            return b.Softplus(exponent)
        if add := self._maker(argument, "Add"):
            first, second = (self._exponent(b, x) for x in add.inputs)
            if first and second:
                # Two equal infinities have no difference.
                gap = b.Where(b.Equal(first, second), 0, b.Neg(b.Abs(b.Sub(first, second))))
                return b.Add(b.Max(first, second), b.Softplus(gap))
        return None

    def _beside_one(self, value: ir.Value) -> tuple[int, ir.Value | None]:
        """The sign and the term of a value that is 1 + term or 1 - term."""
        node = self._maker(value, "Add") or self._maker(value, "Sub")
        if node is None:
            return 0, None
        sign, (one, term) = 1 if node.op_type == "Add" else -1, required_inputs(node, 2)
        if sign > 0 and single_number(term) == 1:
            one, term = term, one
        if single_number(one) != 1 or fact_of(term) != fact_of(value):
            return 0, None
        negation = self._maker(term, "Neg")
        return (-sign, negation.inputs[0]) if negation else (sign, term)

    def _exponent(self, b: Builder, value: ir.Value | None) -> ir.Value | None:
        """The logarithm of an Exp, or of a constant's power."""
        if exp := self._maker(value, "Exp"):
            return exp.inputs[0]
        if power := self._maker(value, "Pow"):
            base, exponent = required_inputs(power, 2)
            if 0 < (number := single_number(base) or 0) < math.inf and fact_of(exponent) == fact_of(value):
                return b.Mul(exponent, math.log(number))
        return None

    def _maker(self, value: ir.Value | None, op_type: str) -> ir.Node | None:
        if value is None or value in self._wrt or (node := value.producer()) is None:
            return None
        if op_key(node) in (("", "Cast"), ("", "CastLike")) and fact_of(node.inputs[0]).dtype == value.dtype:
            return self._maker(node.inputs[0], op_type)
        return node if op_key(node) == ("", op_type) else None


def _exact_sigmoid(b: Builder, node: ir.Node) -> ir.Value | None:
    """Slower, but with a small relative error, as log(sigmoid(x) + 1e-12) needs."""
    if node.outputs[0].dtype != ir.DataType.FLOAT or not _is_magnified(node.outputs[0], _MOST_STEPS):
        return None
    return b.Exp(b.Neg(b.Softplus(b.Neg(*node.inputs))))


def _is_magnified(value: ir.Value, steps: int) -> bool:
    """Whether the value soon reaches a function that is infinitely steep at 0."""
    for reader, place in value.uses():
        op, results = reader.op_type, list(filter(is_used, reader.outputs))
        if reader.domain or not results:
            continue
        is_root = op == "Pow" and not place and (single_number(reader.inputs[1]) or 0) < 1
        if op in ("Log", "Reciprocal", "Sqrt") or is_root or (op, place) == ("Div", 1):
            return True
        # A gate, as in SiLU, is left for the native kernels.
        is_gate = op == "Mul" and (maker := value.producer()) and maker.inputs[0] in reader.inputs
        goes_on = steps and not is_gate and (op in _PASSING or op in _MOVING)
        if goes_on and any(_is_magnified(y, steps - 1) for y in results):
            return True
    return False
