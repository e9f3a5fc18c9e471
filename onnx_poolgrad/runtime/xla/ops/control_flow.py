"""If, Scan and Loop as XLA's own, and the order of nodes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np
import onnx_ir as ir
from jax import lax

from onnx_poolgrad.graph.domains import DOMAIN
from onnx_poolgrad.graph.loops import Loop
from onnx_poolgrad.runtime.xla.ops.table import DependsOnData, Tensor, is_known, known, register

if TYPE_CHECKING:
    from onnx_poolgrad.runtime.xla.ops.table import Scope

_Turn = Callable[[Any, Sequence[Tensor], Sequence[Tensor]], tuple[Any, list[Tensor], list[Tensor]]]


def _if(condition: Tensor, *, then_branch: ir.Graph, else_branch: ir.Graph, scope: Scope) -> list[Tensor]:
    if is_known(condition):
        scope.fault, results = scope.run_body(then_branch if condition else else_branch, [], scope.fault)
        return results
    branches = (
        lambda fault, body=body: scope.run_body(body, [], fault) for body in (then_branch, else_branch)
    )
    try:
        scope.fault, results = lax.cond(condition.reshape(()), *branches, scope.fault)
    except TypeError:  # The branches differ in their shapes.
        raise DependsOnData from None
    return list(results)


def _repeat(scope: Scope, turn: _Turn, states: Sequence[Tensor], items: Sequence[Tensor], count: int) -> Any:
    def scanned(carried: Any, item: Any) -> Any:
        fault, after, pieces = turn(carried[0], carried[1], item)
        return (fault, after), pieces

    (scope.fault, states), stacks = lax.scan(scanned, (scope.fault, list(states)), list(items), count)
    return states, stacks


def _scan(*inputs: Tensor, body: ir.Graph, scope: Scope, **_: Any) -> list[Tensor]:
    loop = Loop(scope.node)
    items = [
        jnp.moveaxis(x, axis, 0)[:: -1 if backwards else 1]
        for x, axis, backwards in zip(inputs[loop.states :], *loop.layout("input"), strict=True)
    ]

    def turn(fault: Tensor, states: Sequence[Tensor], item: Sequence[Tensor]) -> Any:
        fault, results = scope.run_body(body, [*states, *item], fault)
        return fault, results[: loop.states], results[loop.states :]

    states, stacks = _repeat(scope, turn, scope.as_declared(loop.initial, inputs), items, len(items[0]))
    sides = zip(stacks, *loop.layout("output"), strict=True)
    return [*states, *(jnp.moveaxis(y[:: -1 if backwards else 1], 0, axis) for y, axis, backwards in sides)]


def _loop(
    most: Tensor = None, goes_on: Tensor = None, *initial: Tensor, body: ir.Graph, scope: Scope
) -> list[Tensor]:
    loop = Loop(scope.node)
    states = scope.as_declared(loop.initial, initial)
    if not loop.pieces and not (most is not None and is_known(most) and goes_on is None):

        def is_due(carried: Any) -> Tensor:
            _, number, flag, _ = carried
            return (True if goes_on is None else flag) & (True if most is None else number < most.reshape(()))

        def while_turn(carried: Any) -> Any:
            fault, number, flag, before = carried
            fault, (flag, *after) = scope.run_body(body, [number, flag, *before], fault)
            return fault, number + 1, flag.reshape(()), after

        first = np.True_ if goes_on is None else goes_on.reshape(())
        scope.fault, _, _, states = lax.while_loop(
            is_due, while_turn, (scope.fault, np.int64(0), first, states)
        )
        return list(states)
    if most is None or not is_known(most) or (goes_on is not None and not is_known(goes_on)):
        raise DependsOnData("its number of turns")
    count = max(0, known(most)[0]) if goes_on is None or goes_on else 0

    def turn(fault: Tensor, before: Sequence[Tensor], item: Sequence[Tensor]) -> Any:
        fault, (flag, *results) = scope.run_body(body, [item[0], np.True_, *before], fault)
        if goes_on is not None and not (is_known(flag) and flag):
            raise DependsOnData("its number of turns")
        return fault, results[: loop.states], results[loop.states :]

    states, stacks = _repeat(scope, turn, states, [lax.iota(np.int64, count)], count)
    return [*states, *stacks]


register(takes_halves=True, If=_if, Loop=_loop, Scan=_scan)
register(DOMAIN, takes_halves=True, After=lambda x, awaited: lax.optimization_barrier((x, awaited))[0])
