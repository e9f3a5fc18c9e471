"""The values that a graph's integer inputs may hold. A device checks no index, so its feeder has to."""

from __future__ import annotations

import math

import onnx_ir as ir

from onnx_poolgrad.engines import Engine
from onnx_poolgrad.graph import traits
from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.facts import Fact, fact_of
from onnx_poolgrad.graph.nodes import attributes
from onnx_poolgrad.graph.shape_inference import declare
from onnx_poolgrad.graph.walking import uses_past
from onnx_poolgrad.rewrites.lower.devices import ranges
from onnx_poolgrad.rewrites.lower.devices.placement import takes
from onnx_poolgrad.rewrites.lower.devices.ranges import Range
from onnx_poolgrad.rewrites.lower.devices.retyping import INT32, INT64, is_lookup

LIMIT_KEY = "onnx_poolgrad.limit"

_OTHER_INTEGERS = Range(-(2**20), 2**20)
"""Leaves room for sums in 32 bits."""
_KEEP_EVERY_ITEM = traits.REARRANGING | traits.REPEATING


def bound_inputs(graph: ir.Graph, opset: int, engine: Engine, are_checked: bool) -> None:
    """Notes each input's limit. Those that `are_checked` become int32, if the device needs that."""
    for value in [x for x in graph.inputs if x.dtype in (INT32, INT64) and not x.is_initializer()]:
        count = _count(value)
        limit = Range(-count, count - 1)
        if not are_checked:
            # With room to spare, so that the loss can tell a label that is a little too large.
            ranges.promise(value, Range() if _is_guarded(value) else Range(-2 * count, 2 * count))
            continue
        if value.dtype == INT64 and not takes(engine, "Cast", INT64) and not value.is_graph_output():
            if not limit.within(ranges.INT32):
                is_hashed = all(reader.op_type == "Mod" for reader in value.consumers())
                limit = ranges.INT32 if is_hashed else _OTHER_INTEGERS
            _take_as_int32(graph, opset, value)
        value.meta[LIMIT_KEY] = limit
        ranges.promise(value, limit)


def _take_as_int32(graph: ir.Graph, opset: int, value: ir.Value) -> None:
    uses, b = list(value.uses()), Builder(opset, value.name or "")
    value.type = ir.TensorType(INT32)  # Copies of a graph share their type objects.
    declare(value, Fact(INT32, fact_of(value).dims))
    wide = b.cast(value, INT64)
    for node, index in uses:
        node.replace_input_with(index, wide)
    graph.insert_before(graph[0], b.nodes)


def _count(value: ir.Value) -> float:
    """N, if only the items from -N to N - 1 are valid. Of a part of the value, no reader may see others."""
    whole, parts = [math.inf], [math.inf] if value.is_graph_output() else []
    for node, index in value.uses():
        if node.op_type in traits.SHAPE_ONLY:
            continue
        if _hands_on(node, index):
            count = _count(node.outputs[0])
        elif index == 0 and node.op_type in traits.MOVING:
            parts.append(max(map(_count, node.outputs)))
            continue
        else:
            count = _count_of_indices(node) if index == 1 and not node.domain else math.inf
        whole += [count] if node.graph is value.graph else []
        parts.append(count)
    return min(*whole, max(parts, default=math.inf))


def _is_guarded(value: ir.Value) -> bool:
    """Whether the graph itself looks for items out of range, and so must see them as they are."""
    return any(node.op_type == "ReduceMin" for node, _ in uses_past(value.uses(), _hands_on))


def _hands_on(node: ir.Node, index: int) -> bool:
    if node.op_type == "Cast":
        return node.outputs[0].dtype in (INT32, INT64)
    return node.op_type == "Concat" or (index == 0 and node.op_type in _KEEP_EVERY_ITEM)


def _count_of_indices(node: ir.Node) -> float:
    """For the node's second input."""
    dims, given = fact_of(node.inputs[0]).dims, attributes(node)
    if not dims or node.op_type not in (*traits.CLASS_LOSSES, "Gather", "GatherElements", "ScatterElements"):
        return math.inf
    size = dims[given.get("axis", int(node.op_type in traits.CLASS_LOSSES))]
    if not isinstance(size, int):
        return math.inf
    count: int = max(size, abs(given.get("ignore_index", 0)) + 1)
    return min(count, _count(node.outputs[0])) if is_lookup(node) else count
