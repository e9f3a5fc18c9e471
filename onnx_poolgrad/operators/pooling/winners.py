"""For the standard target: lets a max pool's gradient use the winners that the forward pool has found."""

from __future__ import annotations

import functools
from collections.abc import Mapping

import onnx_ir as ir

from onnx_poolgrad.engines import Engine
from onnx_poolgrad.graph.domains import DOMAIN
from onnx_poolgrad.graph.editing import Refusals, Rule, builder_for, discard, expand
from onnx_poolgrad.operators.pooling import forms
from onnx_poolgrad.operators.pooling.pairs import nodes_of, part_from_gradients, share_indices, share_stages


def share_winners(root: ir.Graph, opset: int, engine: Engine, refusals: Refusals) -> None:
    """Decomposes the max pools' gradients while their forward nodes are still there to be found."""

    def apply(rules: Mapping[str, Rule]) -> None:
        expand(
            root,
            opset,
            lambda node: rules.get(node.op_type) if node.domain == DOMAIN else None,
            refusals,
            engine,
        )

    def takes_indices(node: ir.Node) -> bool:
        b, answer = builder_for(node, opset, engine), False
        with Refusals().about(node):  # A refusal is noted later, when the node's own rule meets it.
            answer = forms.takes_indices(b, node)
        discard(b)
        return answer

    if not any(node.domain == DOMAIN and "MaxPool" in node.op_type for node in root.all_nodes()):
        return
    for pool in nodes_of(root, "MaxPool", "") + nodes_of(root, "MaxPoolWithPositions"):
        part_from_gradients(pool, opset)
    apply(
        {
            "MaxPoolGradFromIndices": forms.max_pool_grad_from_indices,
            "MaxPoolWithPositions": forms.max_pool_with_positions,
        }
    )
    gradients = nodes_of(root, "MaxPoolGrad")
    if engine.index_orders:
        shared = share_indices(root, opset, list(filter(takes_indices, gradients)))
    else:
        shared = share_stages(root, opset, gradients)
    apply({"MaxPoolGrad": functools.partial(forms.max_pool_grad, shared=shared)})
