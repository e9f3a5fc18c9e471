"""Recurrence and RecurrenceGrad: the part of a recurrent layer that must go step by step.

X is the layer's input after its product with W, with time first. V holds an LSTM's peepholes or, in a GRU
with `linear_before_reset`, the bias of the product with R. The weights' gradients are plain products and sums
of the outputs, and are left to other operators. Beyond an entry's length all outputs are zero.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import onnx_ir as ir

from onnx_poolgrad.errors import GeometryError
from onnx_poolgrad.graph.bodies import as_body, body_input, control_flow, inner_builder
from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.editing import Replacement
from onnx_poolgrad.graph.facts import Dim, Fact, fact_of, input_fact
from onnx_poolgrad.graph.loops import item_of, stack_of
from onnx_poolgrad.graph.nodes import attributes, describe, is_absent, required_inputs
from onnx_poolgrad.operators.guards import checked, range_faults, shape_faults
from onnx_poolgrad.operators.recurrent.cells import CELLS, Values
from onnx_poolgrad.operators.recurrent.curves import PARAMETERS, ROLES
from onnx_poolgrad.operators.registry import Operator, Valid, one_of

_ATTRIBUTES = (
    *("cell", "reverse", "clip", "input_forget"),
    *(f"{role}{suffix}" for role in ROLES for suffix in ("", "_alpha", "_beta")),
)
_VALID = {
    "cell": one_of(CELLS),
    "clip": Valid(lambda clip: isinstance(clip, float) and clip >= 0, "a float that is not negative"),
    **dict.fromkeys(ROLES, one_of(PARAMETERS)),
}

_Step = Callable[[Builder, Values, Values], tuple[Values, Values]]
"""The states and one time's items give the next states, and the pieces to stack."""


def _over_time(
    b: Builder, step: _Step, states: Values, scanned: Values, lengths: ir.Value, is_reversed: bool
) -> tuple[Values, Values]:
    """A Scan. Where an entry has ended, its states stay and its pieces are zero."""
    masks = []
    if not is_absent(lengths):
        times = b.arange(b.size(scanned[0], 0))
        masks = [b.Less(b.Unsqueeze(times, [1, 2]), b.Unsqueeze(lengths, [1]))]
    inner = inner_builder(b)
    before, items = [body_input(inner, x) for x in states], [body_input(inner, item_of(x)) for x in scanned]
    after, pieces = step(inner, before, items)
    live = [body_input(inner, item_of(mask)) for mask in masks]
    if live:
        after = [inner.Where(live[0], new, old) for new, old in zip(after, before, strict=True)]
        pieces = [inner.Where(live[0], piece, 0) for piece in pieces]
    time = (fact_of(scanned[0]).dims or [None])[0]
    outputs = control_flow(
        b,
        "Scan",
        [*states, *scanned, *masks],
        [*states, *(stack_of(piece, time) for piece in pieces)],
        body=as_body(inner, [*before, *items, *live], [*after, *pieces]),
        num_scan_inputs=len(scanned + masks),
        scan_input_directions=[int(is_reversed)] * len(scanned + masks),
        scan_output_directions=[int(is_reversed)] * len(pieces),
    )
    return outputs[: len(states)], outputs[len(states) :]


def _states(b: Builder, node: ir.Node, given: Sequence[ir.Value], x: ir.Value, r: ir.Value) -> Values:
    count = 2 if attributes(node).get("cell") == "lstm" else 1
    return [
        b.zeros([b.size(x, 1), b.size(r, 1)], x) if is_absent(state) else state for state in given[:count]
    ]


def _unless_empty(b: Builder, states: Values, lengths: ir.Value) -> Values:
    """An entry of length 0 ends in zeros, as on onnxruntime, and not in its first states."""
    if is_absent(lengths):
        return states
    return [b.Where(b.Unsqueeze(b.Greater(lengths, 0), [1]), state, 0) for state in states]


def _filled(b: Builder, values: Values, count: int) -> Values:
    return [*values, *[b.absent(values[0])] * (count - len(values))]


def _forward(b: Builder, node: ir.Node) -> Replacement:
    (x, r, v, lengths, *first), given = required_inputs(node, 6), attributes(node)
    cell = CELLS[given.get("cell", "rnn")](b, given, r, v)
    if not is_absent(lengths):
        faults = shape_faults(b, "lengths", lengths, [b.size(x, 1)]) + range_faults(
            b, lengths, b.size(x, 0) + 1
        )
        lengths = checked(b, lengths, faults, "lengths_do_not_fit_X")

    def step(inner: Builder, states: Values, items: Values) -> tuple[Values, Values]:
        after, (sums, *kept) = cell.forward(inner, states, items[0])
        return after, [after[0], sums, states[0], *kept]

    states = _states(b, node, first, x, r)
    last, (y, *saved) = _over_time(b, step, states, [x], lengths, bool(given.get("reverse")))
    return [y, *_filled(b, _unless_empty(b, last, lengths), 2), *_filled(b, saved, 3)]


def _backward(b: Builder, node: ir.Node) -> Replacement:
    (dy, d_last_h, d_last_c, r, v, lengths, *saved), given = required_inputs(node, 9), attributes(node)
    cell = CELLS[given.get("cell", "rnn")](b, given, r, v)
    saved = saved[:2] if is_absent(saved[2]) else saved

    def step(inner: Builder, gradients: Values, items: Values) -> tuple[Values, Values]:
        dh = gradients[0] if is_absent(dy) else inner.Add(gradients[0], items[-1])
        return cell.backward(inner, [dh, *gradients[1:]], items[: len(saved)])

    states = _unless_empty(b, _states(b, node, [d_last_h, d_last_c], saved[0], r), lengths)
    scanned = saved if is_absent(dy) else [*saved, dy]
    first, pieces = _over_time(b, step, states, scanned, lengths, not given.get("reverse"))
    return [*_filled(b, pieces, 2), *_filled(b, first, 2)]


def _sizes(node: ir.Node, x: int, r: int) -> tuple[Dim, Dim, Dim, Dim]:
    """Time, batch, the hidden size, and that of all gates."""
    dims, weights = input_fact(node, x).dims or [None] * 3, input_fact(node, r).dims or [None] * 2
    if len(dims) != 3 or len(weights) != 2:
        raise GeometryError(
            f"{describe(node)}: X and R have the ranks {len(dims)} and {len(weights)}, expected 3 and 2"
        )
    return dims[0], dims[1], weights[1], dims[2]


def _forward_shapes(node: ir.Node) -> list[Fact]:
    (time, batch, hidden, gates), cell = _sizes(node, 0, 1), attributes(node).get("cell", "rnn")
    state, steps = [batch, hidden], [time, batch, hidden]
    shapes: list[Sequence[Dim]] = [steps, state, state if cell == "lstm" else [0]]
    shapes += [[time, batch, gates], steps, [0] if cell == "rnn" else steps]
    return [Fact(input_fact(node, 0).dtype, dims) for dims in shapes]


def _backward_shapes(node: ir.Node) -> list[Fact]:
    (time, batch, hidden, gates), v = _sizes(node, 6, 3), (input_fact(node, 4).dims or [None])[0]
    shapes: list[Sequence[Dim]] = [[time, batch, gates], [0] if v == 0 else [time, batch, v], [batch, hidden]]
    shapes.append([batch, hidden] if attributes(node).get("cell") == "lstm" else [0])
    return [Fact(input_fact(node, 6).dtype, dims) for dims in shapes]


OPERATORS = [
    Operator(
        "Recurrence",
        ("X", "R", "V", "lengths", "first_h", "first_c"),
        ("Y", "last_h", "last_c", "Sums", "Previous", "Kept"),
        _ATTRIBUTES,
        _forward_shapes,
        _forward,
        _VALID,
    ),
    Operator(
        "RecurrenceGrad",
        ("dY", "d_last_h", "d_last_c", "R", "V", "lengths", "Sums", "Previous", "Kept"),
        ("dX", "dV_terms", "d_first_h", "d_first_c"),
        _ATTRIBUTES,
        _backward_shapes,
        _backward,
        _VALID,
    ),
]
