"""Writes a Scan of static length out turn by turn, so that the CPU need not drive it."""

from __future__ import annotations

import onnx_ir as ir

from onnx_poolgrad.graph.bodies import replay
from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.editing import Replacement
from onnx_poolgrad.graph.nodes import attributes, detach, required_inputs, subgraphs

_MOST_NODES = 20_000


def unrolled_scan(b: Builder, node: ir.Node) -> Replacement | None:
    given, inputs = attributes(node), required_inputs(node, len(node.inputs))
    body, count = given["body"], given["num_scan_inputs"]
    states, scanned = inputs[:-count], inputs[-count:]
    stacks: list[list[ir.Value]] = [[] for _ in body.outputs[len(states) :]]
    axes, reversals = (given.get(f"scan_input_{name}", [0] * count) for name in ("axes", "directions"))
    length = b.size(scanned[0], axes[0])
    if not isinstance(length, int) or not 0 < length * len(body) <= _MOST_NODES or any(map(subgraphs, body)):
        return None

    for turn in range(length):
        places = [b.constant(length - 1 - turn if is_reversed else turn) for is_reversed in reversals]
        items = [b.Gather(x, place, axis=axis) for x, place, axis in zip(scanned, places, axes, strict=True)]
        results = replay(b, body, [*states, *items])
        states = tuple(results[: len(states)])
        for stack, piece in zip(stacks, results[len(states) :], strict=True):
            stack.append(piece)
    for inner in body:
        detach(inner)

    axes, reversals = (given.get(f"scan_output_{name}", [0] * len(stacks)) for name in ("axes", "directions"))
    return [
        *states,
        *(
            b.Concat(*(b.Unsqueeze(piece, [axis]) for piece in stack[:: -1 if is_reversed else 1]), axis=axis)
            for stack, axis, is_reversed in zip(stacks, axes, reversals, strict=True)
        ),
    ]
