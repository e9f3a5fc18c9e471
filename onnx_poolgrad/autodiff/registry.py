"""The table of gradient rules, and what a rule is given."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from onnx_poolgrad.errors import ModelError, UsageError
from onnx_poolgrad.graph import traits
from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.nodes import OpKey, attributes, op_key, optional_input
from onnx_poolgrad.graph.pytorch_calls import call_of


class Forward:
    """One forward node."""

    def __init__(self, node: ir.Node) -> None:
        self.node = node
        self.inputs: tuple[ir.Value | None, ...] = tuple(node.inputs)
        self.outputs: tuple[ir.Value, ...] = tuple(node.outputs)
        self.attributes: dict[str, Any] = attributes(node)

    @property
    def x(self) -> ir.Value:
        return self.input(0)

    @property
    def y(self) -> ir.Value:
        return self.outputs[0]

    def input(self, index: int) -> ir.Value:
        if (value := self.optional(index)) is None:
            raise ModelError(f"its input {index} is missing")
        return value

    def optional(self, index: int) -> ir.Value | None:
        return optional_input(self.node, index)


class Backward(Forward):
    """One forward node, as its rule sees it. Users' rules may rely on the five documented fields only."""

    def __init__(
        self, node: ir.Node, output_gradients: Sequence[ir.Value | None], wanted: Sequence[bool]
    ) -> None:
        super().__init__(node)
        self.output_gradients = tuple(output_gradients)
        self.wanted = tuple(wanted)
        self.call = call_of(node)

    @property
    def dy(self) -> ir.Value:
        gradient = self.output_gradients[0]
        assert gradient is not None
        return gradient

    def wants(self, index: int) -> bool:
        return index < len(self.wanted) and self.wanted[index]


Gradients = ir.Value | Sequence[ir.Value | None]
"""One for each input, in order. Those that are not wanted may be None, or left off the end."""

Rule = Callable[[Builder, Backward], Gradients]

Definition = Callable[[Builder, Forward], Sequence[ir.Value | None]]
"""Builds a node's outputs from other ops. Those that it cannot give are None, or left off the end."""


@dataclass(frozen=True)
class Entry:
    rule: Rule
    broadcasts: bool = False
    """The rule's results may still have the shape to which the inputs were broadcast."""
    all_outputs: bool = False
    """The rule takes gradients of outputs after the first."""
    sequences: bool = False
    """The rule takes sequences of tensors too."""
    settings: Collection[int] = ()
    """Float inputs that configure the op, and that nobody means by "the weights"."""
    inert: Collection[int] = ()
    """Float inputs whose gradient is zero."""
    takes_levels: bool = False
    """The rule knows quantised inputs."""
    expansion: Definition | None = None
    """The standard ops that export puts in the node's place."""
    is_users: bool = False


RULES: dict[OpKey, Entry] = {}
DEFINITIONS: dict[OpKey, Definition] = {}
"""Of the ops that are differentiated through simpler ones. That of a quantiser leaves the rounding out."""

_Condition = Callable[[ir.Node, Entry | None], bool]
_GENERAL_RULES: list[tuple[_Condition, Entry]] = []

_FLAT = {"Ceil", "EyeLike", "Floor", "Hardmax", "Round", "Sign"} | traits.SHAPE_ONLY
FLAT_OPS = {("", op_type) for op_type in _FLAT | traits.RANDOM} | {("ai.onnx.ml", "Binarizer")}
"""Ops whose derivative is zero wherever it exists."""


def rule(*op_types: str, domain: str = "", **fields: Any) -> Callable[[Rule], Rule]:
    """Enters one of our own rules. `fields` are Entry's."""

    def enter(function: Rule) -> Rule:
        for op_type in op_types:
            RULES[domain, op_type] = Entry(function, **fields)
        return function

    return enter


def rules(fields: dict[str, Any] | None = None, /, **formulas: Rule) -> None:
    """Enters rules that are one formula each, by their operators."""
    RULES.update({("", op_type): Entry(formula, **fields or {}) for op_type, formula in formulas.items()})


def general_rule(applies: _Condition) -> Callable[[Rule], Rule]:
    """Enters a rule for the nodes of any op that meet a condition, given the op's own entry."""

    def enter(function: Rule) -> Rule:
        _GENERAL_RULES.append((applies, Entry(function, all_outputs=True)))
        return function

    return enter


def entry_for(node: ir.Node) -> Entry | None:
    own = RULES.get(op_key(node))
    return next((entry for applies, entry in _GENERAL_RULES if applies(node, own)), own)


def register_gradient(op_type: str, *, domain: str = "") -> Callable[[Rule], Rule]:
    """A decorator that makes `function(b, node)` the gradient rule of an operator, in place of any other.

    `node` has `inputs`, `outputs`, `attributes`, `output_gradients` (None where none arrives) and `wanted`
    (a bool for each input). The function builds with `b`, as in `b.Mul(node.output_gradients[0], 2)`, and
    returns a gradient for each wanted input. Axes along which an input was broadcast are summed for it.
    """
    if not isinstance(op_type, str) or not op_type or not isinstance(domain, str):
        raise UsageError('register_gradient takes an operator\'s name, as in @register_gradient("Round")')
    domain = "" if domain == "ai.onnx" else domain
    return rule(op_type, domain=domain, broadcasts=True, all_outputs=True, takes_levels=True, is_users=True)
