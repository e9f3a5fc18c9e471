"""If, Scan and Loop as XLA's own, and the order of nodes.

XLA's loops keep their shapes. One whose turns differ in theirs is written out, if their number is known.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import onnx_ir as ir
from jax import lax

from onnx_poolgrad.errors import DataError, UnsupportedError
from onnx_poolgrad.graph.domains import DOMAIN
from onnx_poolgrad.graph.facts import dims_of
from onnx_poolgrad.graph.loops import Loop
from onnx_poolgrad.graph.matching import made_by
from onnx_poolgrad.graph.nodes import attributes, dtype_of, inner_nodes
from onnx_poolgrad.graph.walking import all_inputs, upstream
from onnx_poolgrad.runtime.xla.ops.sequences import Stack, stacked, unstacked
from onnx_poolgrad.runtime.xla.ops.table import (
    DependsOnData,
    Scope,
    Tensor,
    foreseen,
    is_known,
    register,
)

_Turn = Callable[[Tensor, Sequence[Any], Sequence[Tensor]], tuple[Tensor, list[Any]]]
"""From the fault so far, the states and the items, to the fault, the states and the pieces."""

_MOST_NODES = 100_000
_MOST_COUNTED = 100_000
_LONGEST_TAPE = 1024


def _if(condition: Tensor, *, then_branch: ir.Graph, else_branch: ir.Graph, scope: Scope) -> list[Tensor]:
    if is_known(condition := foreseen(condition)):
        scope.fault, results = scope.run_body(then_branch if condition else else_branch, [], scope.fault)
        return results

    def branch(body: ir.Graph, fault: Tensor) -> Any:
        fault, results = scope.run_body(body, [], fault)
        return fault, list(map(unstacked, results))

    branches = (functools.partial(branch, body) for body in (then_branch, else_branch))
    try:
        scope.fault, results = lax.cond(condition.reshape(()), *branches, scope.fault)
    except TypeError:  # The branches differ in their shapes.
        raise DependsOnData from None
    return list(results)


def _kept_like(before: Any, after: Any) -> Any:
    """A state for the next turn of one of XLA's loops."""
    if isinstance(before, Stack):
        after = stacked(after)
        if len(before) != len(after):
            raise DependsOnData("the length of its sequence")
        return Stack(_kept_like(before.items, after.items), after.count)
    if not all(hasattr(x, "shape") for x in (before, after)) or before.shape != after.shape:
        raise DependsOnData
    return after.astype(before.dtype)


def _carried(state: Any) -> Any:
    return Stack(stacked(state).items, len(state)) if isinstance(state, list | Stack) else state


def _rolled(scope: Scope, turn: _Turn, states: Sequence[Any], items: Sequence[Tensor]) -> list[Any]:
    """Each turn must change a sequence's length as the first does, which is taken apart to see that."""
    fault, count, growth, first = scope.fault, len(items[0]), {}, None
    if places := [index for index, x in enumerate(states) if isinstance(x, list | Stack)]:
        fault, results = turn(fault, states, [x[0] for x in items])
        growth = {index: change for index in places if (change := len(results[index]) - len(states[index]))}
        states, first = results[: len(states)], results[len(states) :]
        items, count = [x[1:] for x in items], count - 1
    starts = [_carried(x) for x in states]
    spare = sum(node.op_type == "SequenceInsert" for node in inner_nodes(scope.node))
    carried = list(starts)
    for index, change in growth.items():
        if len(starts[index]) + count * change < 0:
            raise DataError("it takes more from a sequence than that has")
        room = [(0, count * max(change, 0) + spare)] + [(0, 0)] * (starts[index].items.ndim - 1)
        carried[index] = jnp.pad(starts[index].items, room)
    steady: dict[int, Tensor] = {}

    def scanned(carry: Any, item: Any) -> Any:
        (fault, before), (number, *own) = carry, item
        given = [
            Stack(x, starts[i].count, number * growth[i]) if i in growth else x for i, x in enumerate(before)
        ]
        fault, results = turn(fault, given, own)
        for index, change in growth.items():
            after = results[index]
            if (
                getattr(after, "more", None) is not given[index].more
                or after.count != given[index].count + change
            ):
                raise DependsOnData("the length of its sequence")
            results[index] = after.items
        pieces = results[len(before) :]
        steady.update({index: piece for index, piece in enumerate(pieces) if is_known(piece)})
        return (fault, list(map(_kept_like, before, results))), pieces

    (fault, ends), stacks = lax.scan(scanned, (fault, carried), [lax.iota(np.int64, count), *items])
    for index, change in growth.items():
        length = len(starts[index]) + count * change
        ends[index] = Stack(ends[index][:length], length)
    for index, piece in steady.items():  # Such as sizes, which must stay known.
        stacks[index] = np.broadcast_to(piece, stacks[index].shape)
    if first is not None:
        stacks = [_joined([x[None], y]) for x, y in zip(first, stacks, strict=True)]
    scope.fault = fault
    return [*ends, *stacks]


def _joined(parts: Sequence[Tensor]) -> Tensor:
    return (np if all(map(is_known, parts)) else jnp).concatenate(parts)


def _repeat(scope: Scope, turn: _Turn, states: Sequence[Any], items: Sequence[Tensor]) -> list[Any]:
    count, turns = len(items[0]), list[Any]()
    if count > 1:
        with contextlib.suppress(DependsOnData, DataError):  # If it is more than the turn, it comes again.
            return _rolled(scope, turn, states, items)
    if not count:  # As in onnxruntime, a size that only a turn would tell is 0.
        for piece in Loop(scope.node).pieces:
            sizes = [size if isinstance(size, int) else 0 for size in dims_of(piece)]
            turns.append(np.zeros([0, *sizes], dtype_of(piece).numpy()))
        return [*states, *turns]
    for number in range(count):
        scope.fault, results = turn(scope.fault, states, [x[number] for x in items])
        states = results[: len(states)]
        turns.append([piece[None] for piece in results[len(states) :]])
        if count * len(inner_nodes(scope.node)) > _MOST_NODES:
            raise UnsupportedError(
                f"its shapes depend on the turn, and {count:,} turns are too many to write out"
            )
    return [*states, *map(_joined, zip(*turns, strict=True))]


def _scan(*inputs: Tensor, body: ir.Graph, scope: Scope, **_: Any) -> list[Tensor]:
    loop = Loop(scope.node)
    items = [
        (np if is_known(x) else jnp).moveaxis(x, axis, 0)[:: -1 if backwards else 1]
        for x, axis, backwards in zip(inputs[loop.states :], *loop.layout("input"), strict=True)
    ]
    if len({len(x) for x in items}) > 1:
        raise ValueError(f"its inputs differ in their lengths: {[len(x) for x in items]}")

    def turn(fault: Tensor, states: Sequence[Tensor], item: Sequence[Tensor]) -> Any:
        return scope.run_body(body, [*states, *item], fault)

    results = _repeat(scope, turn, scope.as_declared(loop.initial, inputs), items)
    sides = zip(results[loop.states :], *loop.layout("output"), strict=True)
    stacks = (jnp.moveaxis(y[:: -1 if backwards else 1], 0, axis) for y, axis, backwards in sides)
    return [*results[: loop.states], *stacks]


def _counters(body: ir.Graph, number: Tensor, flag: Tensor = np.True_) -> list[Tensor]:
    """A body may take them as vectors."""
    return [
        x.reshape([1] * len(dims_of(value))) for x, value in zip((number, flag), body.inputs, strict=False)
    ]


def _count_turns(scope: Scope, loop: Loop, most: Tensor, goes_on: Tensor, states: list[Any]) -> int | None:
    """Runs just the part of the body that decides whether to go on. None if that reads the data."""
    if not all(x is None or is_known(x) for x in (most, goes_on)):
        return None
    body, limit = loop.body, None if most is None else max(0, most.item())
    if limit == 0 or (goes_on is not None and not goes_on):
        return 0
    links = dict(zip(loop.before, loop.after, strict=True))
    read, pending = set[ir.Value](), [body.outputs[0]]
    while pending:
        read |= set(upstream(pending, lambda node: all_inputs(node) if node.graph is body else ()))
        pending = [after for before, after in links.items() if before in read and after not in read]
    places, states = [index for index, x in enumerate(loop.before) if x in read], list(states)
    wanted = [body.outputs[0], *(loop.after[index] for index in places)]
    for number in range(_MOST_COUNTED):
        _, (flag, *after) = scope.run_body(
            body, [*_counters(body, np.int64(number)), *states], scope.fault, wanted
        )
        if not is_known(flag := foreseen(flag)):
            return None
        if not flag or number + 1 == limit:
            return number + 1
        if not places and body.inputs[0] not in read:
            return limit
        for index, state in zip(places, after, strict=True):
            states[index] = foreseen(state)
    return None


@dataclass(frozen=True)
class Tape:
    """What a Loop stacks or lists, in as many turns as the data decides. Its gradient can read this."""

    count: Tensor
    shape: tuple[int, ...]
    """A piece's."""
    piece: Callable[[Tensor], Tensor]


def read_tape(tape: Tape, at: Tensor = None, *_: Tensor, scope: Scope) -> Any:
    op = scope.node.op_type
    if op == "Identity":
        return tape
    if op == "Size":
        return tape.count * np.prod(tape.shape, dtype=np.int64)
    if op == "SequenceLength":
        return tape.count
    if (
        op not in ("Gather", "SequenceAt")
        or attributes(scope.node).get("axis")
        or not isinstance(tape, Tape)
        or at.ndim
    ):
        raise DependsOnData("the number of turns that a Loop stacks for it")
    scope.fail_if((at < -tape.count) | (at >= tape.count), "has an index outside its Loop's turns")
    return tape.piece(at + tape.count * (at < 0))


def _is_only_filled(before: ir.Value, after: ir.Value) -> bool:
    """Whether a turn does nothing with a sequence but append one item."""
    node = made_by(after, "SequenceInsert")
    return node is not None and len(node.inputs) == 2 and before.consumers() == (node,) and not after.uses()


def _while(scope: Scope, loop: Loop, most: Tensor, goes_on: Tensor, initial: list[Any]) -> list[Any]:
    """Without a small bound on the turns there is nowhere to keep the pieces, so each is computed again."""
    is_tape = [
        isinstance(x, list) and not x and _is_only_filled(*pair)
        for x, *pair in zip(initial, loop.before, loop.after, strict=True)
    ]
    states = [_carried(x) for x, flag in zip(initial, is_tape, strict=True) if not flag]
    is_tape += [True] * len(loop.pieces)
    first = np.True_ if goes_on is None else goes_on.reshape(())
    most, start = np.int64(2**63 - 1) if most is None else most.reshape(()), scope.fault

    def turn(fault: Tensor, number: Tensor, before: list[Any]) -> Any:
        rest = iter(before)
        given: list[Any] = [[] if flag else next(rest) for flag in is_tape[: loop.states]]
        fault, (flag, *results) = scope.run_body(loop.body, [*_counters(loop.body, number), *given], fault)
        after = itertools.compress(results, map(operator.not_, is_tape))
        pieces = [y[0] if isinstance(y, list) else y for y in itertools.compress(results, is_tape)]
        return fault, flag.reshape(()), list(map(_kept_like, before, after)), pieces

    likes = jax.eval_shape(turn, start, np.int64(0), states)[3] if any(is_tape) else []

    def run(stop: Tensor, room: int) -> Any:
        """Keeps the pieces of so many turns. Later ones take the last place."""

        def step(carry: Any) -> Any:
            fault, number, _, before, tapes = carry
            fault, flag, after, pieces = turn(fault, number, before)
            tapes = [
                lax.dynamic_update_index_in_dim(x, y, number, 0) for x, y in zip(tapes, pieces, strict=True)
            ]
            return fault, number + 1, flag, after, tapes

        blanks = [jnp.zeros((room, *like.shape), like.dtype) for like in likes]
        return lax.while_loop(
            lambda x: (x[0] == 0) & (x[1] < stop) & x[2], step, (start, np.int64(0), first, states, blanks)
        )

    is_kept = is_known(most) and most <= _LONGEST_TAPE
    scope.fault, count, _, ends, tapes = run(most, int(most) if is_kept else 1)

    def piece(index: int, at: Tensor) -> Tensor:
        return (
            lax.dynamic_index_in_dim(tapes[index], at, keepdims=False)
            if is_kept
            else run(at + 1, 1)[4][index][0]
        )

    made = (Tape(count, x.shape, functools.partial(piece, index)) for index, x in enumerate(likes))
    return [next(made) if flag else ends.pop(0) for flag in is_tape]


def _loop(
    most: Tensor = None, goes_on: Tensor = None, *initial: Tensor, body: ir.Graph, scope: Scope
) -> list[Tensor]:
    loop, most, goes_on = Loop(scope.node), foreseen(most), foreseen(goes_on)
    states = scope.as_declared(loop.initial, initial)
    if (count := _count_turns(scope, loop, most, goes_on, states)) is None:
        return _while(scope, loop, most, goes_on, states)
    counted = replace(scope, counter=(body.inputs[0], count))

    def turn(fault: Tensor, before: Sequence[Any], item: Sequence[Tensor]) -> Any:
        fault, results = counted.run_body(body, [*_counters(body, item[0]), *before], fault)
        return fault, results[1:]

    return _repeat(scope, turn, states, [np.arange(count, dtype=np.int64)])


def _once(x: Tensor) -> Tensor:
    """XLA's CPU fuses across a plain barrier, but not out of a branch."""
    return lax.cond(lax.optimization_barrier(np.True_), lambda: x, lambda: jnp.zeros_like(x))


register(DOMAIN, takes_halves=True, Once=_once)
register(takes_halves=True, If=_if, Loop=_loop, Scan=_scan)
register(DOMAIN, takes_halves=True, After=lambda x, awaited: lax.optimization_barrier((x, awaited))[0])
