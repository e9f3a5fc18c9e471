"""Relu's gradient, as a selection or as a product with a mask.

On onnxruntime the product is several times as fast. But it gives NaN where dY is infinite at a dead unit,
as after sqrt(relu(x)), and the true gradient there is 0.
"""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.domains import DOMAIN, MICROSOFT
from onnx_poolgrad.graph.editing import Rule
from onnx_poolgrad.graph.known_values import constant
from onnx_poolgrad.graph.nodes import OpKey, attributes, optional_input, required_inputs
from onnx_poolgrad.operators.activations import BY_PRODUCT, activation_gradient

_RELU_GRAD = (MICROSOFT, "ReluGrad")
# An infinity that leaves one of these is not confined to dead units, so no selection could save the step.
_SOURCES = {
    "BatchNormalizationGrad",
    "ConvGrad",
    "ConvTransposeGrad",
    "Gemm",
    "MatMul",
    "NormalizationGrad",
    "ReluGrad",
}
_SUMS = {"Add", "Concat", "Sub", "Sum"}
_MOVES = {
    *("Expand", "Identity", "Neg", "Pad", "ReduceSum", "Reshape", "Slice", "Split", "Squeeze", "Transpose"),
    *("Unsqueeze", "DropoutGrad", "ResizeGrad", "Scale", "SliceGrad", "SplitTraining"),
}


def mark_finite_gradients(graph: ir.Graph) -> None:
    """Marks the nodes whose dY cannot be infinite at the dead units alone."""
    safe: set[ir.Value | None] = set()
    for node in graph.all_nodes():
        if node.op_type in _SOURCES or safe.issuperset(_carried(node)):
            safe.update(node.outputs)
        is_masking = node.op_type == "ReluGrad" or attributes(node).get("activation") == "relu6"
        if is_masking and node.op_type.endswith("Grad") and safe.issuperset(node.inputs[:1]):
            node.attributes.add(ir.AttrInt64(BY_PRODUCT, 1))


def _carried(node: ir.Node) -> Sequence[ir.Value | None]:
    """The inputs that the node only moves, sums or scales evenly; [None] if it may do more."""
    if node.op_type in _SUMS:
        return node.inputs
    is_even = node.op_type in ("Div", "Mul") and _is_fixed(optional_input(node, 1))
    if is_even or node.op_type in _MOVES or (node.domain == DOMAIN and "Grad" in node.op_type):
        return node.inputs[:1]
    return [None]


def _is_fixed(factor: ir.Value | None) -> bool:
    return constant(factor) is not None or (factor is not None and factor.is_initializer())


def relu_grad(b: Builder, node: ir.Node) -> ir.Value:
    return activation_gradient(
        b, *required_inputs(node, 2), activation="relu", by_product=attributes(node).get(BY_PRODUCT)
    )


RULES: dict[OpKey, Rule] = {_RELU_GRAD: relu_grad}
