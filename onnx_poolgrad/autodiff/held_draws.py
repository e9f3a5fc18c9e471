"""Makes the random nodes inside control flow draw the same numbers when a gradient runs their body again.

One key is drawn outside. Each body's own is a hash of that, of its place and, in a loop, of the turn.
"""

from __future__ import annotations

import functools

import onnx_ir as ir

from onnx_poolgrad.graph.bodies import body_input
from onnx_poolgrad.graph.builder import Builder, WeightKeepingBuilder
from onnx_poolgrad.graph.drawing import is_random
from onnx_poolgrad.graph.editing import replace
from onnx_poolgrad.graph.facts import Fact
from onnx_poolgrad.graph.loops import Loop, is_loop
from onnx_poolgrad.graph.nodes import inner_nodes, label, subgraphs
from onnx_poolgrad.operators.draws import DRAWS
from onnx_poolgrad.operators.dropout import KEY_LENGTH, hashed, hashed_uniform, random_key

_SALTS = (
    [1_190_494_759, 733_216_837, 2_038_074_743, 472_882_027],
    [982_451_653, 15_485_863, 1_400_305_337, 817_504_243],
)


def hold_draws(graph: ir.Graph, opset: int) -> None:
    for node in filter(_draws_inside, list(graph)):
        b = Builder(opset, label(node))
        _hold(b, node, random_key(b))


def _draws_inside(node: ir.Node) -> bool:
    return any(map(is_random, inner_nodes(node)))


def _derived(b: Builder, key: ir.Value, number: ir.Value) -> ir.Value:
    turned = b.Gather(key, [*range(1, KEY_LENGTH), 0])
    return hashed(b, number, [key, turned, *map(b.constant, _SALTS)])


def _hold(outer: Builder, node: ir.Node, key: ir.Value) -> None:
    """`outer` has built the key, and its nodes go before the node."""
    assert node.graph is not None
    turn = _turn_of(outer, Loop(node)) if is_loop(node) else None
    node.graph.insert_before(node, outer.nodes)
    for body in subgraphs(node):
        for place, inner in enumerate(list(body)):
            is_drawn = is_random(inner) and inner.op_type in DRAWS
            if not is_drawn and not _draws_inside(inner):
                continue
            b = WeightKeepingBuilder(outer.opset, label(inner))
            own = _derived(b, key if turn is None else _derived(b, key, turn), b.constant(place))
            if is_drawn:
                replace(inner, b, DRAWS[inner.op_type](b, inner, functools.partial(hashed_uniform, b, own)))
            else:
                _hold(b, inner, own)


def _turn_of(b: Builder, loop: Loop) -> ir.Value:
    """A Scan gets another input, which counts."""
    if not loop.is_scan:
        return loop.body.inputs[0]
    node, count = loop.node, b.size(loop.scanned[0], loop.layout("input")[0][0])
    node.resize_inputs(len(node.inputs) + 1)
    node.replace_input_with(len(node.inputs) - 1, b.arange(count))
    node.attributes.add(ir.AttrInt64("num_scan_inputs", len(loop.scanned) + 1))
    loop.lengthen("scan_input_axes", "scan_input_directions")
    loop.body.inputs.append(turn := body_input(b, Fact(ir.DataType.INT64, [])))
    return turn
