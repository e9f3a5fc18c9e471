"""Standard ONNX for the gradient and fused nodes, pooling aside, that stock runtimes lack."""

from __future__ import annotations

from collections.abc import Callable

import onnx_ir as ir

from onnx_poolgrad.graph.editing import Rule
from onnx_poolgrad.graph.nodes import OpKey, op_key
from onnx_poolgrad.rewrites.lowering import (
    activations,
    arithmetic,
    convolution,
    indexing,
    losses,
    normalization,
    optimizers,
    relu,
    resize,
)

_FAMILIES = (activations, arithmetic, convolution, indexing, losses, normalization, optimizers, relu, resize)
LOWERINGS: dict[OpKey, Rule] = {key: rule for family in _FAMILIES for key, rule in family.RULES.items()}


def lowerings(graph: ir.Graph) -> Callable[[ir.Node], Rule | None]:
    by_product = relu.safe_for_a_product(graph)
    return lambda node: relu.relu_grad_by_product if node in by_product else LOWERINGS.get(op_key(node))
