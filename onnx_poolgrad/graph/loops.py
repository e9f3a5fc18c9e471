"""The parts of a Scan or a Loop, and what their shapes follow from."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

import onnx_ir as ir

from onnx_poolgrad.errors import ModelError
from onnx_poolgrad.graph.facts import OWN_SYMBOL, Dim, Fact, fact_of
from onnx_poolgrad.graph.nodes import attributes, describe, op_key, optional_input, subgraphs

COUNT_AND_CONDITION = Fact(ir.DataType.INT64, ()), Fact(ir.DataType.BOOL, ())
"""The inputs with which a Loop's body begins."""


class Loop:
    """A Scan or a Loop. Each turn of its body gives the states anew, and items that are stacked."""

    def __init__(self, node: ir.Node) -> None:
        self.node, self.is_scan = node, node.op_type == "Scan"
        if not is_loop(node):
            raise ModelError(f"the inputs and outputs of {describe(node)} do not fit those of its body")
        (self.body,) = subgraphs(node)
        self.first = 0 if self.is_scan else 2
        """The place of the first state among the inputs, both the node's and the body's."""
        self.states = _count_states(node)
        outer = [value for value in node.inputs[self.first :] if value is not None]
        inner, results = self.body.inputs[self.first :], self.body.outputs[self.first // 2 :]
        self.initial, self.scanned = outer[: self.states], outer[self.states :]
        self.before, self.items = inner[: self.states], inner[self.states :]
        self.after, self.pieces = results[: self.states], results[self.states :]

    def layout(self, side: str) -> tuple[list[int], list[int]]:
        """A Scan's axes and directions, on the side of the "input" or the "output"."""
        count, given = len(self.scanned if side == "input" else self.pieces), attributes(self.node)
        axes, directions = (given.get(f"scan_{side}_{key}", ()) for key in ("axes", "directions"))
        return [*axes, *[0] * count][:count], [*directions, *[0] * count][:count]

    def lengthen(self, *lists: str) -> None:
        """Has a Scan take one more input or output forwards along its first axis."""
        for name in self.node.attributes.keys() & lists:
            self.node.attributes.add(ir.AttrInt64s(name, [*attributes(self.node)[name], 0]))

    def entering(self) -> list[Fact]:
        """The states and the items in the first turn."""
        return [*map(fact_of, self.initial), *map(item_of, self.scanned, self.layout("input")[0])]

    def leaving(self, states: Sequence[Fact]) -> list[Fact]:
        """The node's outputs, given what holds of the states in every turn."""
        turns: Dim = None
        if self.scanned and (dims := fact_of(self.scanned[0]).dims):
            turns = dims[self.layout("input")[0][0] % len(dims)]
        return [*states, *map(stack_of, self.pieces, itertools.repeat(turns), self.layout("output")[0])]


def is_loop(node: ir.Node) -> bool:
    """Whether it is a Scan or a Loop that fits its body."""
    if op_key(node) not in (("", "Loop"), ("", "Scan")) or len(bodies := subgraphs(node)) != 1:
        return False
    first = 0 if node.op_type == "Scan" else 2
    return (
        len(bodies[0].inputs) == max(first, len(node.inputs))
        and None not in node.inputs[first:]
        and 0 <= _count_states(node) <= len(node.outputs) == len(bodies[0].outputs) - first // 2
    )


def _count_states(node: ir.Node) -> int:
    if node.op_type == "Scan":
        return len(node.inputs) - int(attributes(node).get("num_scan_inputs", 0))
    return max(0, len(node.inputs) - 2)


def item_of(stacked: ir.Value, axis: int = 0) -> Fact:
    dtype, dims = fact_of(stacked)
    return Fact(dtype, [dim for i, dim in enumerate(dims) if i != axis % len(dims)] if dims else None)


def stack_of(item: ir.Value, count: Dim, axis: int = 0) -> Fact:
    dtype, dims = fact_of(item)
    if dims is None:
        return Fact(dtype)
    axis %= len(dims) + 1
    return Fact(dtype, [*dims[:axis], count, *dims[axis:]])


def common(first: Fact, second: Fact) -> Fact:
    """What holds of a value that may be either."""
    if first.dims is None or second.dims is None or len(first.dims) != len(second.dims):
        return Fact(first.dtype)
    return Fact(first.dtype, [a if a == b else None for a, b in zip(first.dims, second.dims, strict=True)])


def fact_of_items(sequence: ir.Value | None) -> Fact:
    """The rank and the sizes that all tensors of a sequence share."""
    found: list[Fact] = []
    pending, states = [sequence], set[ir.Value]()
    for value in pending:
        if value in states:
            continue
        if value is None or (maker := value.producer()) is None or maker.domain:
            return Fact()
        op, index = maker.op_type, maker.outputs.index(value)
        earlier: list[ir.Value | None] = []
        if op in ("SequenceConstruct", "SequenceEmpty"):
            found += map(fact_of, maker.inputs)
        elif op in ("Identity", "SequenceErase", "SequenceInsert"):
            earlier = [optional_input(maker, 0)]
            found += [fact_of(optional_input(maker, 1))] if op == "SequenceInsert" else []
        elif op == "SplitToSequence":
            found.append(_piece_of(maker))
        elif op == "If":
            earlier = [y for body in subgraphs(maker) for y in body.outputs[index : index + 1]]
        elif is_loop(maker) and index < (loop := Loop(maker)).states:
            earlier = [loop.initial[index], loop.after[index]]
            states.add(loop.before[index])
        else:
            return Fact()
        pending += [other for other in earlier if other not in pending]
    dtype, dims = functools.reduce(common, found) if found else Fact()
    # A symbol from within a loop may mean another size in each turn.
    return Fact(dtype, dims and [None if str(dim).startswith(OWN_SYMBOL) else dim for dim in dims])


def _piece_of(split: ir.Node) -> Fact:
    x, given = fact_of(optional_input(split, 0)), attributes(split)
    if not x.dims:
        return Fact(x.dtype)
    axis = given.get("axis", 0) % len(x.dims)
    length: list[Dim] = [None] if optional_input(split, 1) else [1] * given.get("keepdims", 1)
    return Fact(x.dtype, [*x.dims[:axis], *length, *x.dims[axis + 1 :]])
