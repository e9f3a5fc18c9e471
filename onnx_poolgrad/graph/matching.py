"""Finds patterns of nodes, from a value back towards the graph's inputs.

    SOFTPLUS = op.Log(op.Add(op.Exp("x"), 1))
    if found := match(SOFTPLUS, value):
        return b.Softplus(found["x"])

In a pattern, a string captures any value, a number stands for a constant, and `a | b` tries both. A name that
is used twice must stand for one value. Commutative operators match in both orders.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnx_poolgrad.graph.known_values import constant_list
from onnx_poolgrad.graph.nodes import is_absent, optional_input

_COMMUTATIVE = frozenset(("Add", "And", "Equal", "Max", "Min", "Mul", "Or", "Sum"))


def made_by(value: ir.Value | None, *op_types: str, domain: str = "") -> ir.Node | None:
    """The node that gives the value, if it is of one of these types."""
    node = None if value is None else value.producer()
    return node if node is not None and node.op_type in op_types and node.domain == domain else None


def look_through(value: ir.Value, op_types: Collection[str]) -> ir.Value:
    """The value before any run of these standard nodes, each followed by its first input."""
    while (node := made_by(value, *op_types)) and (source := optional_input(node, 0)):
        value = source
    return value


def readers(value: ir.Value) -> list[ir.Node]:
    """The nodes that need the value's contents, once for each input at which they read it."""
    return [node for node, _ in value.uses() if node.op_type != "Shape"]


def single_number(value: ir.Value | None) -> float | None:
    """The number in a constant of one item."""
    known = constant_list(value)
    return float(known[0]) if known is not None and len(known) == 1 else None


@dataclass(frozen=True)
class Matcher:
    """How patterns see a graph."""

    producer: Callable[[ir.Value], ir.Node | None] = ir.Value.producer
    """It may skip nodes that change nothing, or give None for a value that a rewrite must leave alone."""
    number: Callable[[ir.Value], float | None] = single_number
    is_same: Callable[[ir.Value, ir.Value], bool] = operator.is_

    def match(self, pattern: Pattern, subject: ir.Value | ir.Node | None) -> Match | None:
        return None if subject is None else next(self.matches(pattern, subject), None)

    def matches(self, pattern: Pattern, subject: ir.Value | ir.Node) -> Iterator[Match]:
        """Each way in which the pattern fits. A node is taken as it is, without asking `producer`."""
        if isinstance(subject, ir.Node):
            return pattern.ways(subject.outputs[0], Match(self, subject, {}))
        return pattern.ways(subject, Match(self, None, {}))

    def strip(self, wrapper: Pattern, value: ir.Value) -> ir.Value:
        """Goes on to what the wrapper captures as "x", for as long as it fits."""
        while found := self.match(wrapper, value):
            value = found["x"]
        return value


match = Matcher().match


@dataclass(slots=True)
class Match:
    """What a pattern has captured."""

    matcher: Matcher
    root: ir.Node | None
    values: dict[str, ir.Value]

    def __getitem__(self, name: str) -> ir.Value:
        return self.values[name]

    def __contains__(self, name: str) -> bool:
        return name in self.values

    def node(self, name: str) -> ir.Node:
        """The node that a named operator has matched."""
        node = self._producer(self[name])
        assert node is not None
        return node

    def number(self, name: str) -> float:
        """What a named `number` holds."""
        found = self.matcher.number(self[name])
        assert found is not None
        return found

    def _producer(self, value: ir.Value) -> ir.Node | None:
        return self.root if self.root and value is self.root.outputs[0] else self.matcher.producer(value)


@dataclass(frozen=True)
class Pattern:
    ways: Callable[[ir.Value, Match], Iterator[Match]]
    """Extends a match by each way in which a value fits."""

    def __or__(self, other: Operand) -> Pattern:
        choices = self, _pattern(other)
        return Pattern(lambda value, found: (way for one in choices for way in one.ways(value, found)))

    def named(self, name: str) -> Pattern:
        """Captures the value too."""
        capture = _pattern(name)
        return Pattern(lambda value, found: _all_fit((self, capture), (value, value), found))

    def where(self, holds: Callable[[Match], object]) -> Pattern:
        """With a condition on what has been captured so far."""
        return Pattern(lambda value, found: filter(holds, self.ways(value, found)))


Operand = Pattern | str | float


class _Operators:
    """`op.Add(a, b)`, or `op(("Add", "Sum"), a, b)`. Inputs after the given ones may be anything."""

    def __getattr__(self, op_type: str) -> Callable[..., Pattern]:
        if not op_type[:1].isupper():
            raise AttributeError(op_type)
        return functools.partial(self, (op_type,))

    def __call__(
        self,
        op_types: Collection[str],
        *inputs: Operand,
        domain: str = "",
        when: Callable[[ir.Node], object] = bool,
    ) -> Pattern:
        """The first output of such a node. `when` is a condition on the node, such as on its attributes."""
        patterns = list(map(_pattern, inputs))

        def ways(value: ir.Value, found: Match) -> Iterator[Match]:
            node = found._producer(value)
            if node is None or node.op_type not in op_types or node.domain != domain or value.index():
                return
            commutes = node.op_type in _COMMUTATIVE and len(patterns) == 2
            if len(node.inputs) < len(patterns) or (commutes and len(node.inputs) > 2) or not when(node):
                return
            yield from _all_fit(patterns, node.inputs, found)
            if commutes:
                yield from _all_fit(patterns, node.inputs[::-1], found)

        return Pattern(ways)


op = _Operators()


def value_that(holds: Callable[[ir.Value], object]) -> Pattern:
    return Pattern(lambda value, found: iter([found] if holds(value) else []))


def number(holds: Callable[[float], object] = lambda _: True) -> Pattern:
    """A constant that holds one number."""

    def ways(value: ir.Value, found: Match) -> Iterator[Match]:
        if (held := found.matcher.number(value)) is not None and holds(held):
            yield found

    return Pattern(ways)


def optional(op_types: Collection[str], inner: Operand) -> Pattern:
    """The inner pattern, perhaps as the first input of one such node."""
    return op(op_types, inner) | inner


def past(wrapper: Pattern, inner: Operand) -> Pattern:
    """The inner pattern, once `Matcher.strip` has taken away all the wrappers."""
    pattern = _pattern(inner)
    return Pattern(lambda value, found: pattern.ways(found.matcher.strip(wrapper, value), found))


def factor_of(found: Match) -> float:
    """What a match of `SCALED` multiplies its "x" by."""
    return found.number("factor") if "factor" in found else 1 / found.number("divisor")


def _pattern(operand: Operand) -> Pattern:
    if isinstance(operand, Pattern):
        return operand
    if not isinstance(operand, str):
        return number(lambda held: held == operand)

    def ways(value: ir.Value, found: Match) -> Iterator[Match]:
        if operand not in found:
            yield Match(found.matcher, found.root, found.values | {operand: value})
        elif found.matcher.is_same(found[operand], value):
            yield found

    return Pattern(ways)


def _all_fit(patterns: Sequence[Pattern], values: Sequence[ir.Value | None], found: Match) -> Iterator[Match]:
    if not patterns:
        yield found
    elif values[0] is not None:
        for way in patterns[0].ways(values[0], found):
            yield from _all_fit(patterns[1:], values[1:], way)


ANY = value_that(bool)
ABSENT = value_that(is_absent)
SCALED = op.Mul("x", number().named("factor")) | op.Div("x", number(bool).named("divisor"))
