"""Finds where Relu's gradient may be a product with a mask, and need not be a selection.

On onnxruntime the product is several times as fast. But it gives NaN where dY is infinite at a dead unit,
as after sqrt(relu(x)), and the true gradient there is 0.
"""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from onnx_poolgrad.graph import traits
from onnx_poolgrad.graph.domains import DOMAIN
from onnx_poolgrad.graph.known_values import constant
from onnx_poolgrad.graph.matching import made_by
from onnx_poolgrad.graph.nodes import attributes, op_key, optional_input
from onnx_poolgrad.operators.activations import BY_PRODUCT

# An infinity that leaves one of these is not confined to dead units, so no selection could save the step.
_SOURCES = traits.MATRIX_PRODUCTS | {"Convolution", "ConvolutionInputGrad", "NormalizationGrad"}
_SUMS = {"Add", "Concat", "Sub", "Sum"}
_MOVES = traits.MOVING | {"Cast", "Neg", "Pad", "ReduceSum"}


def mark_finite_gradients(graph: ir.Graph) -> None:
    """Marks the nodes whose dY cannot be infinite at the dead units alone."""
    safe: set[ir.Value | None] = set()
    for node in graph.all_nodes():
        kind = attributes(node).get("activation") if op_key(node) == (DOMAIN, "ActivationGrad") else None
        if kind == "relu" or node.op_type in _SOURCES or safe.issuperset(_carried(node)):
            safe.update(node.outputs)
        if kind in ("relu", "relu6") and node.inputs[0] in safe:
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
    """Whether it follows from constants, weights, masks, counts and fed numbers alone."""
    if node := made_by(factor, "Cast", "Div", "Reshape", "Sub", "Where"):
        return all(map(_is_fixed, node.inputs))
    if factor is None or factor.dtype is None:
        return False
    is_given = factor.is_initializer() or (factor.is_graph_input() and factor.shape == [])
    return is_given or not factor.dtype.is_floating_point() or constant(factor) is not None
