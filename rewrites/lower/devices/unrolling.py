"""Writes a Scan of static length out turn by turn, so that the CPU need not drive it."""

from __future__ import annotations

import onnx_ir as ir

from onnx_poolgrad.graph.bodies import replay
from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.editing import Replacement
from onnx_poolgrad.graph.loops import Loop
from onnx_poolgrad.graph.nodes import detach, subgraphs

_MOST_NODES = 20_000


def unrolled_scan(b: Builder, node: ir.Node) -> Replacement | None:
    loop = Loop(node)
    body, scanned, states, turns = loop.body, loop.scanned, loop.initial, []
    axes, reversals = loop.layout("input")
    length = b.size(scanned[0], axes[0])
    if not isinstance(length, int) or not 0 < length * len(body) <= _MOST_NODES or any(map(subgraphs, body)):
        return None
    for turn in range(length):
        places = [b.constant(length - 1 - turn if is_reversed else turn) for is_reversed in reversals]
        items = [b.Gather(x, place, axis=axis) for x, place, axis in zip(scanned, places, axes, strict=True)]
        results = replay(b, body, [*states, *items])
        states = results[: loop.states]
        turns.append(results[loop.states :])
    for inner in body:
        detach(inner)
    return states + [
        b.Concat(*(b.Unsqueeze(piece, [axis]) for piece in stack[:: -1 if is_reversed else 1]), axis=axis)
        for stack, axis, is_reversed in zip(zip(*turns, strict=True), *loop.layout("output"), strict=True)
    ]
