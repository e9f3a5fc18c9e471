"""Our operators, and the stock pools that would disagree with them, in plain standard operators."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial

import onnx_ir as ir

from onnx_poolgrad.graph.editing import Refusals, Rule, builder_for, discard, expand
from onnx_poolgrad.rewrites.targets.engines import Engine
from onnx_poolgrad.rewrites.targets.pairs import nodes_of, part_from_gradients, share_indices
from onnx_poolgrad.rewrites.targets.standard import forward, rules
from onnx_poolgrad.schemas import DOMAIN


def decompose(root: ir.Graph, opset: int, engine: Engine, refusals: Refusals) -> None:
    """Leaves none of our nodes in an inferred graph. `make_pools_explicit` must follow."""
    for pool in nodes_of(root, "MaxPool", "") + nodes_of(root, "MaxPoolWithPositions"):
        part_from_gradients(pool, opset)
    # These two go first: the one looks at its forward node, the other becomes a forward node to look for.
    early: dict[str, Rule] = {
        "MaxPoolGradFromIndices": rules.max_pool_grad_from_indices,
        "MaxPoolWithPositions": partial(rules.max_pool_with_positions, engine=engine),
    }
    _apply(root, opset, DOMAIN, early, refusals)

    scatters = [node for node in nodes_of(root, "MaxPoolGrad") if _takes_indices(node, opset, engine)]
    shared = share_indices(root, opset, scatters)
    late: dict[str, Rule] = {
        "AdaptiveAveragePool": rules.adaptive_average_pool,
        "AdaptiveAveragePoolGrad": partial(rules.adaptive_average_pool_grad, engine=engine),
        "AdaptiveMaxPool": rules.adaptive_max_pool,
        "AveragePoolGrad": partial(rules.average_pool_grad, engine=engine),
        "MaxPoolGrad": partial(rules.max_pool_grad, engine=engine, shared=shared),
        "MaxPoolGradFromPositions": rules.max_pool_grad_from_positions,
    }
    _apply(root, opset, DOMAIN, late, refusals)


def make_pools_explicit(root: ir.Graph, opset: int, engine: Engine, refusals: Refusals) -> None:
    pools: dict[str, Rule] = dict.fromkeys(forward.GLOBAL_POOLS, forward.global_pool)
    pools |= dict.fromkeys(forward.WINDOWED_POOLS, partial(forward.windowed_pool, engine=engine))
    _apply(root, opset, "", pools, refusals)


def _apply(root: ir.Graph, opset: int, domain: str, table: Mapping[str, Rule], refusals: Refusals) -> None:
    expand(root, opset, lambda node: table.get(node.op_type) if node.domain == domain else None, refusals)


def _takes_indices(node: ir.Node, opset: int, engine: Engine) -> bool:
    b, answer = builder_for(node, opset), False
    # A refusal is noted later, when the node's own rule meets it.
    with Refusals().about(node):
        answer = rules.takes_indices(b, node, engine)
    discard(b)
    return answer
