"""If, Scan and Loop. The gradient is a node of the same kind, whose body runs the forward body again.

A loop keeps only its states for that, so its memory grows with them and not with what a turn computes.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import onnx_ir as ir

from onnx_poolgrad.autodiff.driver import sweep
from onnx_poolgrad.autodiff.reach import find_dependents, find_roles
from onnx_poolgrad.autodiff.registry import Backward, Gradients, rule
from onnx_poolgrad.autodiff.sums import added, is_sequence, zeros_like
from onnx_poolgrad.autodiff.tapes import stacked, states_in_turn
from onnx_poolgrad.errors import UnsupportedError
from onnx_poolgrad.graph.bodies import as_body, body_input, control_flow, inner_builder, loop_inputs, replay
from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.drawing import is_random
from onnx_poolgrad.graph.editing import needed_for
from onnx_poolgrad.graph.facts import fact_of
from onnx_poolgrad.graph.loops import Loop
from onnx_poolgrad.graph.nodes import captured, describe


def _through(
    b: Builder,
    body: ir.Graph,
    inputs: Sequence[ir.Value],
    gradients: Sequence[ir.Value | None],
    wrt: Sequence[ir.Value],
) -> list[ir.Value | None]:
    """Runs a body on `inputs`, and carries the gradients of its outputs back to `wrt`."""
    if (drawing := next(filter(is_random, body.all_nodes()), None)) is not None:
        raise UnsupportedError(
            f"its body runs again for the gradient, and {describe(drawing)} would draw other numbers then"
        )
    first, seeds = len(b.nodes), {}
    for y, dy in zip(replay(b, body, inputs), gradients, strict=True):
        if dy is not None:
            # What is known of one branch's shapes must not be noted of a gradient that both read.
            fits = is_sequence(y) or (y.shape is not None and fact_of(y) == fact_of(dy))
            seeds[b.multi("Identity", y, outputs=1)[0]] = (
                dy if fits else b.Reshape(dy, b.shape(y), allowzero=b.opset >= 14 or None)
            )
    return sweep(b, b.nodes[first:], seeds, wrt, "its body cannot be differentiated")


def _wanted_outer_values(n: Backward) -> dict[int, ir.Value]:
    return {index: x for index, x in enumerate(captured(n.node), len(n.inputs)) if n.wants(index)}


@rule("If", all_outputs=True, sequences=True)
def _if(b: Builder, n: Backward) -> Gradients:
    outer, branches = _wanted_outer_values(n), {}
    wrt = list(outer.values())
    for name in ("then_branch", "else_branch"):
        inner = inner_builder(b)
        found = _through(inner, n.attributes[name], [], n.output_gradients, wrt)
        branches[name] = as_body(
            inner, [], [dx or zeros_like(inner, x) for dx, x in zip(found, wrt, strict=True)]
        )
    return _listed(b, n, dict(zip(outer, control_flow(b, "If", [n.x], wrt, **branches), strict=True)))


class _Turn:
    """One turn of a loop's gradient, from stand-ins for all that it is given.

    It carries the states' gradients and then the sums for the outer values. Gradients are listed by the place
    of their value among the node's inputs, after which the outer values are counted.
    """

    def __init__(self, b: Builder, n: Backward, loop: Loop) -> None:
        inner = self.builder = inner_builder(b)
        outer, last = _wanted_outer_values(n), n.output_gradients[: loop.states]
        items = [
            index for index in range(loop.states, len(loop.body.inputs)) if loop.is_scan and n.wants(index)
        ]
        live = _live_states(n, loop, [*outer.values(), *(loop.body.inputs[index] for index in items)])
        self.inputs = [body_input(inner, x) for x in loop.body.inputs]
        """The forward body's."""
        d_after = {index: body_input(inner, loop.after[index]) for index in live}
        stacks = enumerate(n.output_gradients[loop.states :])
        self.d_pieces = {index: (body_input(inner, loop.pieces[index]), dy) for index, dy in stacks if dy}
        """By the stacked output: the gradient of this turn's piece, and that of the whole."""
        arriving: list[ir.Value | None] = [None] * (loop.first // 2)
        arriving += map(d_after.get, range(loop.states))
        arriving += [self.d_pieces[i][0] if i in self.d_pieces else None for i in range(len(loop.pieces))]
        states = [loop.first + index for index in live]
        wrt = {index: self.inputs[index] for index in (*states, *items)} | outer
        found = dict(
            zip(wrt, _through(inner, loop.body, self.inputs, arriving, [*wrt.values()]), strict=True)
        )

        self.places, self.before = states, list(d_after.values())
        self.initial = [last[index] or zeros_like(b, n.outputs[index]) for index in live]
        self.after = [found[index] or zeros_like(inner, wrt[index]) for index in states]
        for index, value in outer.items():
            if (gradient := found[index]) is not None:
                self.places.append(index)
                self.initial.append(zeros_like(b, value))
                self.before.append(body_input(inner, value))
                self.after.append(inner.shaped_like(added(inner, self.before[-1], gradient), value))
        self.d_items = {index: gradient for index in items if (gradient := found[index]) is not None}

        results = [*self.after, *self.d_items.values()]
        read = {x for node in needed_for(inner.nodes, results) for x in (*node.inputs, *captured(node))}
        self.states_read = [index for index in range(loop.states) if self.inputs[loop.first + index] in read]


def _live_states(n: Backward, loop: Loop, others: Iterable[ir.Value]) -> list[int]:
    """Those that, after enough turns, both depend on something wanted and bear on an output's gradient."""
    indices, roots = range(loop.states), set(others)
    roots.update(loop.before[index] for index in indices if n.wants(loop.first + index))
    ends = {
        y for y, dy in zip((*loop.after, *loop.pieces), n.output_gradients, strict=True) if dy is not None
    }
    while True:
        count, dependents = len(roots) + len(ends), find_dependents(loop.body, roots)
        reached = find_roles(loop.body, ends)
        roots.update(loop.before[index] for index in indices if loop.after[index] in dependents)
        ends.update(loop.after[index] for index in indices if loop.before[index] in reached)
        if len(roots) + len(ends) == count:
            return [
                index
                for index in indices
                if loop.before[index] in roots
                and (n.output_gradients[index] or loop.before[index] in reached)
            ]


def _sources(n: Backward) -> list[ir.Value | None]:
    return [*n.inputs, *captured(n.node)]


def _listed(b: Builder, n: Backward, gradients: dict[int, ir.Value]) -> Gradients:
    return [
        gradients.get(index) or zeros_like(b, x) if x is not None and n.wants(index) else None
        for index, x in enumerate(_sources(n))
    ]


@rule("Scan", all_outputs=True)
def _scan(b: Builder, n: Backward) -> Gradients:
    loop, sources = Loop(n.node), _sources(n)
    (axes, directions), (y_axes, y_directions) = loop.layout("input"), loop.layout("output")
    turn = _Turn(b, n, loop)
    places = [*turn.places, *turn.d_items]
    if not places:
        return _listed(b, n, {})
    # Each holds the body's input, the node's, the axis, and the direction in the forward pass.
    scanned = list(zip(turn.inputs[loop.states :], loop.scanned, axes, directions, strict=True))
    scanned += [
        (piece, dy, y_axes[index], y_directions[index]) for index, (piece, dy) in turn.d_pieces.items()
    ]
    scanned += [
        (turn.inputs[index], stacked(b, loop, loop.before[index]), 0, 0) for index in turn.states_read
    ]
    items, stacks, all_axes, all_directions = zip(*scanned, strict=True)
    stacking = {
        "scan_output_axes": [axes[index - loop.states] for index in turn.d_items],
        "scan_output_directions": [1 - directions[index - loop.states] for index in turn.d_items],
    }
    outputs = control_flow(
        b,
        "Scan",
        [*turn.initial, *stacks],
        [fact_of(sources[place]) for place in places],
        body=as_body(turn.builder, [*turn.before, *items], [*turn.after, *turn.d_items.values()]),
        num_scan_inputs=len(stacks),
        scan_input_axes=list(all_axes),
        scan_input_directions=[1 - direction for direction in all_directions],
        **(stacking if turn.d_items else {}),
    )
    return _listed(b, n, dict(zip(places, outputs, strict=True)))


@rule("Loop", all_outputs=True, sequences=True)
def _loop(b: Builder, n: Backward) -> Gradients:
    loop, sources = Loop(n.node), _sources(n)
    turn = _Turn(b, n, loop)
    if not turn.places:
        return _listed(b, n, {})
    count = b.Size(stacked(b, loop, loop.body.inputs[0]))
    reader = inner_builder(b)
    backwards, goes_on = loop_inputs(reader)
    time = reader.Sub(reader.Sub(count, 1), backwards)
    # The forward body may take its count and its condition as vectors.
    given = {
        x: reader.Reshape(value, reader.vector([1] * len(x.shape or ())))
        for x, value in zip(turn.inputs, (time, goes_on), strict=False)
    }
    given |= {piece: reader.Gather(dy, time) for piece, dy in turn.d_pieces.values()}
    states = states_in_turn(b, loop, turn.states_read, reader, time)
    given |= {turn.inputs[loop.first + index]: state for index, state in states.items()}
    for stand_in, value in given.items():
        stand_in.replace_all_uses_with(reader.shaped_like(value, stand_in))
    reader.nodes += turn.builder.nodes
    body = as_body(
        reader, [backwards, goes_on, *turn.before], [goes_on, *(given.get(y, y) for y in turn.after)]
    )
    likes = [x for place in turn.places if (x := sources[place]) is not None]
    outputs = control_flow(b, "Loop", [count, b.constant(True), *turn.initial], likes, body=body)
    return _listed(b, n, dict(zip(turn.places, outputs, strict=True)))
