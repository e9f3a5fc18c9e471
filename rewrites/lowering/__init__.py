"""Standard ONNX for the gradient and fused nodes, pooling aside, that stock runtimes lack."""

from __future__ import annotations

import onnx_ir as ir

from onnx_poolgrad.graph.editing import Refusals, Rule, expand
from onnx_poolgrad.graph.inference import refresh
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


def lower(model: ir.Model, refusals: Refusals) -> None:
    by_product = relu.safe_for_a_product(model.graph)

    def rule_for(node: ir.Node) -> Rule | None:
        # What a node such as FusedMatMul gives is known only once it is lowered.
        if any(output.name and (output.type is None or output.shape is None) for output in node.outputs):
            refresh(node, model)
        return relu.relu_grad_by_product if node in by_product else LOWERINGS.get(op_key(node))

    expand(model.graph, model.opset_imports[""], rule_for, refusals)
