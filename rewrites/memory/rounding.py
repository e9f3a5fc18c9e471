"""Tells where the backward pass may read a forward tensor rounded.

A rounded factor of a gradient costs a small share of that gradient. But a tensor stays exact if it decides
something, such as a maximum, or if the forward pass's sums must fit it, such as attention's queries and keys.
So does one whose reader is not listed here.
"""

from __future__ import annotations

from collections.abc import Collection

import onnx_ir as ir

from onnx_poolgrad.graph import traits
from onnx_poolgrad.graph.domains import DOMAIN
from onnx_poolgrad.graph.facts import is_float
from onnx_poolgrad.graph.nodes import attributes, is_absent, required_inputs
from onnx_poolgrad.graph.waiting import starts_a_token
from onnx_poolgrad.graph.walking import downstream, item_inputs, reads_items
from onnx_poolgrad.operators.elementwise import INPUTS, steps_of
from onnx_poolgrad.operators.registry import SCHEMAS

Use = tuple[ir.Node, int]

_WEIGHT_GRADIENTS = ("ConvolutionWeightGrad", "MatrixProductWeightGrad")
_PRODUCTS = traits.PRODUCTS | {"Convolution", "ConvolutionInputGrad", "MatrixProduct", "QuantizedProduct"}
_SCALING = ("Div", "Mul")
_CURVES = ("Erf", "Sigmoid", "Softplus", "Tanh")
_SMOOTH = {*_SCALING, *_CURVES, "Activation", "Identity", "Neg", "NormalizationFromKept", "SeededDropout"}
"""They magnify no error, as a difference might."""
_MOVING = traits.VIEWS | {"Rearrange", "Transpose"}


class Rounding:
    def __init__(self, backward: Collection[ir.Node]) -> None:
        """Takes the nodes in order."""
        self._backward = set(backward)
        first = [x for node in filter(_takes_a_gradient, backward) for x in required_inputs(node, 1)]
        self.gradients = downstream(backward, first, _reals)

    def suits(self, use: Use, keeps_sign: bool = True) -> bool:
        """Rounding `keeps_sign`, but what is computed again from a rounded tensor may not."""
        node, index = use
        if not reads_items(node, index) or starts_a_token(node):
            return True
        if node not in self._backward or node.domain not in ("", DOMAIN):
            return False
        op, port = node.op_type, SCHEMAS[node.op_type].inputs[index] if node.domain else ""
        if op == "Elementwise":
            return self._suits_program(node, index, keeps_sign)
        if op.endswith("AttentionGrad"):
            return port in ("V", "Y")
        if (op, port) in (("ActivationGrad", "X"), ("NormalizationGrad", "Y")):
            return _may_judge(attributes(node).get("activation"), keeps_sign)
        if op in _WEIGHT_GRADIENTS or (op, port) == ("ActivationGrad", "Gate"):
            return True
        if not self.gradients.isdisjoint(_reals(node)):
            return index < 2 and (op in _PRODUCTS or op in _SCALING)
        is_moved = op in _MOVING
        return (is_moved or op in _SMOOTH) and self._suits_all(node.outputs[0], keeps_sign and is_moved)

    def _suits_all(self, x: ir.Value, keeps_sign: bool) -> bool:
        return not x.is_graph_output() and all(self.suits(use, keeps_sign) for use in x.uses())

    def _suits_program(self, node: ir.Node, index: int, keeps_sign: bool) -> bool:
        """The same rules for each step of an Elementwise node."""
        gradients, rounded = {i for i, x in enumerate(node.inputs) if x in self.gradients}, {index}
        # A sum of curves and constants is a slope that is worked out in full, only at a nearby place.
        summable = set[int]()
        for value, (word, operands, _) in enumerate(steps_of(node), INPUTS):
            name, _, function = word.partition(":")
            if not gradients.isdisjoint(operands):
                gradients.add(value)
            is_sum = name in ("Add", "Sub") and summable.issuperset(operands)
            if (
                is_sum
                or name in (*_CURVES, "Constant")
                or (name == "Mul" and summable & rounded & {*operands})
            ):
                summable.add(value)
            if rounded.isdisjoint(operands):
                continue
            if name == "ActivationGrad" and value in gradients:
                if not _may_judge(function, keeps_sign and operands[1] == index):
                    return False
            elif not is_sum and name not in (_SCALING if value in gradients else _SMOOTH):
                return False
            elif value not in gradients:
                rounded.add(value)
        results = zip(attributes(node)["results"], node.outputs, strict=False)
        return all(self._suits_all(y, keeps_sign=False) for value, y in results if value in rounded)


def _takes_a_gradient(node: ir.Node) -> bool:
    """As its first input. A transposed convolution has the operands of its gradients the other way round."""
    is_named = node.domain == DOMAIN and "Grad" in node.op_type and not node.op_type.startswith("Convolution")
    return is_named and SCHEMAS[node.op_type].has_kernel(node)


def _may_judge(activation: object, keeps_sign: bool) -> bool:
    """Just below 6, a number may be rounded to where ReLU6 is flat."""
    return keeps_sign if activation in ("relu", "leaky_relu") else activation != "relu6"


def _reals(node: ir.Node) -> list[ir.Value]:
    """Without the tokens by which a node waits for a gradient."""
    return [x for x in item_inputs(node) if is_float(x) and not is_absent(x)]
