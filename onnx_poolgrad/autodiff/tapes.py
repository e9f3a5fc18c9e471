"""Has a Scan or a Loop keep the states with which each turn began."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from onnx_poolgrad.autodiff.forward import demand_output
from onnx_poolgrad.autodiff.sums import is_sequence
from onnx_poolgrad.errors import UnsupportedError
from onnx_poolgrad.graph.bodies import as_body, body_input, control_flow, inner_builder, replay
from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.facts import Fact, fact_of
from onnx_poolgrad.graph.loops import Loop, stack_of
from onnx_poolgrad.graph.names import stem
from onnx_poolgrad.graph.nodes import dtype_of, optional_input
from onnx_poolgrad.graph.shape_inference import declare


def stacked(b: Builder, loop: Loop, value: ir.Value) -> ir.Value:
    """Gives the node another output, which stacks an input of its body over the turns."""
    inner = inner_builder(b)
    loop.body.outputs.extend(inner.multi("Identity", value, outputs=1))
    loop.body.extend(inner.nodes)
    loop.lengthen("scan_output_axes", "scan_output_directions")
    return demand_output(loop.node, len(loop.node.outputs), stack_of(value, None))


def states_in_turn(
    b: Builder, loop: Loop, indices: Sequence[int], reader: Builder, turn: ir.Value
) -> dict[int, ir.Value]:
    """Some of a Loop's states as they were in one turn, for another body, which `reader` builds."""
    for index in indices:
        if not isinstance(loop.before[index].type, ir.TensorType):
            name = stem(loop.before[index])
            raise UnsupportedError(
                f"its body reads {name!r}, a sequence that it carries, and may only append"
            )
    shapes = {index: (fact_of(loop.before[index]).dims, fact_of(loop.after[index]).dims) for index in indices}
    changing = [index for index, (before, after) in shapes.items() if before is None or before != after]
    tapes = dict(zip(changing, _in_sequences(b, loop, changing), strict=True)) if changing else {}
    states = {}
    for index in indices:
        tape = tapes.get(index) or stacked(b, loop, loop.before[index])
        state = reader.op("SequenceAt" if is_sequence(tape) else "Gather", tape, turn)
        dtype, dims = fact_of(reader.shaped_like(state, loop.before[index]))
        declare(state, Fact(dtype, dims and [None] * len(dims)))  # Inference cannot find the rank again.
        states[index] = state
    return states


def _in_sequences(b: Builder, loop: Loop, indices: Sequence[int]) -> list[ir.Value]:
    """Runs the Loop a second time, as states that may change their shapes cannot be stacked."""
    inner = inner_builder(b)
    empties = [b.SequenceEmpty(dtype=int(dtype_of(loop.before[index]))) for index in indices]
    inputs, tapes = ([body_input(inner, x) for x in likes] for likes in (loop.body.inputs, empties))
    results = replay(inner, loop.body, inputs)[: 1 + loop.states]
    longer = [
        inner.SequenceInsert(tape, inputs[2 + index]) for tape, index in zip(tapes, indices, strict=True)
    ]
    return control_flow(
        b,
        "Loop",
        [optional_input(loop.node, 0), optional_input(loop.node, 1), *loop.initial, *empties],
        [*loop.node.outputs[: loop.states], *empties],
        body=as_body(inner, [*inputs, *tapes], [*results, *longer]),
    )[loop.states :]
