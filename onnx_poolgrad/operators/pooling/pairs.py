"""Finds the forward max pool that belongs to a gradient node, and joins or parts the two."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from onnx_poolgrad.errors import GeometryError
from onnx_poolgrad.graph.domains import DOMAIN
from onnx_poolgrad.graph.editing import builder_for, replace
from onnx_poolgrad.graph.facts import fact_of, listed_dims
from onnx_poolgrad.graph.matching import made_by
from onnx_poolgrad.graph.nodes import (
    all_graphs,
    attributes,
    op_key,
    output_is_used,
    required_inputs,
    scopes,
    transposition,
)
from onnx_poolgrad.graph.window import NO_POSITION, Window
from onnx_poolgrad.operators.pooling import maxima
from onnx_poolgrad.operators.pooling.sweeps import window_sweeps

Winners = dict[ir.Node, Sequence[ir.Value]]
"""By gradient node."""


def nodes_of(root: ir.Graph, op_type: str, domain: str = DOMAIN) -> list[ir.Node]:
    return [node for graph in all_graphs(root) for node in graph if op_key(node) == (domain, op_type)]


def window_of(node: ir.Node) -> Window | None:
    """The node's window in a form fit to compare, or None if it has none that we can read."""
    try:
        return Window.from_attributes(Window.from_attributes(attributes(node)).attributes())
    except GeometryError:
        return None


def has_flag(node: ir.Node, name: str) -> bool:
    return bool(attributes(node).get(name))


def is_shape_of(x_shape: ir.Value, x: ir.Value) -> bool:
    if (source := made_by(x_shape, "Shape")) and source.inputs[0] is x:
        return not source.attributes
    listed = listed_dims(x_shape)
    return listed is not None and None not in listed and listed == fact_of(x).dims


def join_max_pools(root: ir.Graph, opset: int) -> None:
    """A stock MaxPool and its gradient become the pair that hands over one byte for each window."""
    if not any(node.domain == DOMAIN and "MaxPoolGrad" in node.op_type for node in root.all_nodes()):
        return
    for pool in nodes_of(root, "MaxPool", ""):
        if len(pool.outputs) > 1 and not pool.outputs[1].is_graph_output():
            readers = pool.outputs[1].consumers()
            if all(reads_winners_of(reader, pool) for reader in readers):
                part_from_gradients(pool, opset)

    gradients = [node for node in nodes_of(root, "MaxPoolGrad") if not has_flag(node, "channels_last")]
    for pool, group in _by_pool(root, gradients).items():
        window = window_of(pool)
        if window is not None and window.taps <= NO_POSITION and not output_is_used(pool, 1):
            _fuse(pool, group, window, opset)


def _fuse(pool: ir.Node, gradients: list[ir.Node], window: Window, opset: int) -> None:
    b = builder_for(pool, opset)
    (x,) = required_inputs(pool, 1)
    y, positions = b.multi("MaxPoolWithPositions", x, outputs=2, domain=DOMAIN, **window.attributes())
    # Taken here, so that X need not live until the backward pass.
    x_shape = b.shape(x)
    replace(pool, b, y)
    for gradient in gradients:
        b = builder_for(gradient, opset)
        inputs = gradient.inputs[0], positions, x_shape
        replace(gradient, b, b.op("MaxPoolGradFromPositions", *inputs, domain=DOMAIN, **window.attributes()))


def reads_winners_of(gradient: ir.Node, pool: ir.Node) -> bool:
    """Whether the node is the gradient of the pool, by way of the pool's Indices or Positions."""
    is_positions = pool.op_type == "MaxPoolWithPositions"
    if op_key(gradient) != (DOMAIN, "MaxPoolGradFromPositions" if is_positions else "MaxPoolGradFromIndices"):
        return False
    (x,), (_, winners, x_shape) = required_inputs(pool, 1), required_inputs(gradient, 3)
    return (
        winners.producer() is pool
        and winners.index() == 1
        and is_shape_of(x_shape, x)
        and all(
            has_flag(gradient, name) == has_flag(pool, name) for name in ("channels_last", "storage_order")
        )
        and (not is_positions or window_of(gradient) == window_of(pool))
        and (pool.op_type == "AdaptiveMaxPool" or window_of(pool) is not None)
    )


def match_layouts(root: ir.Graph, opset: int) -> None:
    """A gradient that reads its pool's Positions in the other layout moves to the pool's."""
    for gradient in nodes_of(root, "MaxPoolGradFromPositions"):
        dy, moved, x_shape = required_inputs(gradient, 3)
        positions, order = transposition(moved) or (None, [])
        is_last, rank = has_flag(gradient, "channels_last"), len(order)
        to_last, to_first = [0, *range(2, rank), 1], [0, rank - 1, *range(1, rank - 1)]
        forth, back = (to_last, to_first) if is_last else (to_first, to_last)
        if order == forth and made_by(positions, "MaxPoolWithPositions", domain=DOMAIN):
            b, move = builder_for(gradient, opset), moved.producer()
            inputs = b.transpose(dy, back), positions, b.Gather(x_shape, back)
            (dx,) = b.copy(gradient, *inputs, channels_last=int(not is_last))
            replace(gradient, b, b.transpose(dx, forth))
            if move and move.graph is not None and not output_is_used(move, 0):
                move.graph.remove(move, safe=True)


def part_from_gradients(pool: ir.Node, opset: int) -> None:
    """Replaces each gradient that reads the pool's winners by one that finds them again in X."""
    readers = pool.outputs[1].consumers() if len(pool.outputs) > 1 else ()
    gradients = [reader for reader in readers if reads_winners_of(reader, pool)]
    for gradient in gradients:
        b, given = builder_for(gradient, opset), Window.from_attributes(attributes(pool)).attributes()
        given["channels_last"] = attributes(pool).get("channels_last") or None
        replace(gradient, b, b.op("MaxPoolGrad", gradient.inputs[0], pool.inputs[0], domain=DOMAIN, **given))
    if gradients and pool.op_type == "MaxPool" and not output_is_used(pool, 1):
        pool.resize_outputs(1)


def share_indices(root: ir.Graph, opset: int, gradients: list[ir.Node]) -> Winners:
    """For each of these MaxPoolGrad nodes whose forward pool is at hand, that pool's row-major Indices."""
    shared: Winners = {}
    for pool, group in _by_pool(root, gradients).items():
        if not output_is_used(pool, 1):
            b, given = builder_for(pool, opset), attributes(pool)
            given.pop("storage_order", None)
            y, indices = b.multi("MaxPool", pool.inputs[0], outputs=2, **given)
            replace(pool, b, y)
            shared |= dict.fromkeys(group, (indices,))
        elif not has_flag(pool, "storage_order"):
            shared |= dict.fromkeys(group, pool.outputs[1:])
    return shared


def share_stages(root: ir.Graph, opset: int, gradients: list[ir.Node]) -> Winners:
    """The same for an engine without Indices. The forward pool goes axis by axis, and keeps those winners."""
    shared: Winners = {}
    for pool, group in _by_pool(root, gradients).items():
        b, (x,), window = builder_for(pool, opset), required_inputs(pool, 1), window_of(pool)
        if window is None or x.shape is None or x.dtype is None or output_is_used(pool, 1):
            continue
        sweeps = window_sweeps(b, window, b.sizes(x)[2:])
        y, stages = maxima.staged_maxima(b, b.widened(x), sweeps)
        replace(pool, b, b.cast_like(maxima.where_not_empty(b, y, sweeps, -math.inf), x))
        shared |= dict.fromkeys(group, stages)
    return shared


def _by_pool(root: ir.Graph, gradients: list[ir.Node]) -> dict[ir.Node, list[ir.Node]]:
    """The MaxPoolGrad nodes, by a stock pool of their X and their window whose outputs they can read."""
    pools: dict[tuple[Any, ...], ir.Node] = {}
    for pool in nodes_of(root, "MaxPool", ""):
        if (x := pool.inputs[0]) is not None and (window := window_of(pool)) is not None:
            pools.setdefault((pool.graph, x, window, False), pool)
            if (found := transposition(x)) and found[1] == [0, window.rank + 1, *range(1, window.rank + 1)]:
                pools.setdefault((pool.graph, found[0], window, True), pool)
    groups, visible = dict[ir.Node, list[ir.Node]](), scopes(root)
    for gradient in gradients:
        key = gradient.inputs[1], window_of(gradient), has_flag(gradient, "channels_last")
        if nearest := [pools[graph, *key] for graph in visible[gradient.graph] if (graph, *key) in pools]:
            groups.setdefault(nearest[0], []).append(gradient)
    return groups
