"""For the standard target: lets a max pool's gradient use the winners that the forward pool has found."""

from __future__ import annotations

import functools

import onnx_ir as ir

from onnx_poolgrad.engines import Engine
from onnx_poolgrad.graph.domains import DOMAIN
from onnx_poolgrad.graph.editing import Refusals, builder_for, discard, expand, forms_of
from onnx_poolgrad.operators.pooling import forms
from onnx_poolgrad.operators.pooling.pairs import (
    match_layouts,
    nodes_of,
    part_from_gradients,
    share_indices,
    share_stages,
)


def share_winners(root: ir.Graph, opset: int, engine: Engine, refusals: Refusals) -> None:
    """Decomposes the max pools' gradients while their forward nodes are still there to be found."""

    def takes_indices(node: ir.Node) -> bool:
        b, answer = builder_for(node, opset, engine), False
        with Refusals().about(node):  # A refusal is noted later, when the node's own rule meets it.
            answer = forms.takes_indices(b, node)
        discard(b)
        return answer

    if not any(node.domain == DOMAIN and "MaxPool" in node.op_type for node in root.all_nodes()):
        return
    match_layouts(root, opset)
    for pool in nodes_of(root, "MaxPool", "") + nodes_of(root, "MaxPoolWithPositions"):
        part_from_gradients(pool, opset)
    parted = forms_of(
        DOMAIN,
        MaxPoolGradFromIndices=forms.max_pool_grad_from_indices,
        MaxPoolWithPositions=forms.max_pool_with_positions,
    )
    expand(root, opset, parted, refusals, engine)
    gradients = nodes_of(root, "MaxPoolGrad")
    if engine.index_orders:
        shared = share_indices(root, opset, list(filter(takes_indices, gradients)))
    else:
        shared = share_stages(root, opset, gradients)
    sharing = forms_of(DOMAIN, MaxPoolGrad=functools.partial(forms.max_pool_grad, shared=shared))
    expand(root, opset, sharing, refusals, engine)
