"""Finds the forward node that a gradient node belongs to, or at least one whose input has X's sizes."""

from __future__ import annotations

import collections
import re
from collections.abc import Hashable, Iterable, Sequence

import onnx_ir as ir

from onnx_poolgrad.errors import GeometryError
from onnx_poolgrad.graph.facts import Dim, dims_of, fact_of, may_equal
from onnx_poolgrad.graph.nodes import attributes, optional_input, scopes
from onnx_poolgrad.graph.shape_inference import declared
from onnx_poolgrad.graph.window import Window

Dims = Sequence[Dim] | None
Clue = tuple[str, Hashable]

# Where a value has several consumers, each one's share of the gradient is numbered.
_GRADIENT_NAME = re.compile(r"(.+)_grad(_\d+)?", re.DOTALL)
_NAME_CLUES = ("node", "output", "input")


class Ambiguous(Exception):
    """Several values could be X, and they may differ in size."""


class ForwardNodes:
    """The pools of a model, filed under everything by which a gradient node may point at one."""

    def __init__(self, root: ir.Graph) -> None:
        self._scopes = scopes(root)
        # Pools of equal shapes are one candidate, so that a look-up does not grow with the model.
        self._filed: dict[Hashable, dict[Hashable, ir.Node]] = collections.defaultdict(dict)

    def add(self, node: ir.Node) -> None:
        x = optional_input(node, 0)
        if node.domain or node.op_type not in ("AveragePool", "MaxPool") or x is None or not node.outputs:
            return
        try:
            window = Window.from_attributes(attributes(node))
        except GeometryError:
            return
        y = node.outputs[0]
        clues: list[Clue] = [("node", node.name), ("output", y.name), ("input", x.name)]
        for clue in (*clues, *_shape_clues(y, declared(x).dims)):
            self._filed[node.graph, node.op_type, _spelling(window), clue][tuple(dims_of(x)) or x] = node

    def find(self, gradient: ir.Node, op_type: str, window: Window, annotated: Dims) -> list[ir.Value]:
        """The inputs, all of the same spatial sizes, of the pools that the best clue points at.

        A pool that only its shapes speak for must not contradict `annotated`, dX's declared shape.
        """
        dy, dx = gradient.inputs[0], gradient.outputs[0]
        assert dy is not None
        clues: list[Clue] = [
            ("node", (gradient.name or "").rpartition("_Grad/")[0]),
            ("output", primal_name(dy)),
            ("input", primal_name(dx)),
            *_shape_clues(dy, annotated),
        ]
        is_ambiguous = False
        for kind, detail in clues:
            if not detail:
                continue
            inputs = (
                pool.inputs[0]
                for graph in self._scopes[gradient.graph]
                for pool in self._filed.get((graph, op_type, _spelling(window), (kind, detail)), {}).values()
                if may_equal(fact_of(pool.outputs[0]).dims, fact_of(dy).dims)
                and (kind in _NAME_CLUES or may_equal(fact_of(pool.inputs[0]).dims, annotated))
            )
            try:
                if found := of_one_size(filter(None, inputs)):
                    return found
            except Ambiguous:
                is_ambiguous = True
        if is_ambiguous:
            raise Ambiguous
        return []


def primal_name(gradient: ir.Value) -> str | None:
    match = _GRADIENT_NAME.fullmatch(gradient.name or "")
    return match[1] if match else None


def of_one_size(values: Iterable[ir.Value]) -> list[ir.Value]:
    """The values, if they are sure to have the same spatial sizes."""
    found: list[ir.Value] = []
    for value in values:
        found.append(value)
        if value is not found[0] and (not dims_of(value) or dims_of(value)[2:] != dims_of(found[0])[2:]):
            raise Ambiguous
    return found


def _shape_clues(y: ir.Value, declared_x: Dims) -> list[Clue]:
    """A symbolic size is shared only by values that stem from one another; a static one proves nothing."""
    shapes = {"declared X": declared_x, "inferred Y": fact_of(y).dims, "declared Y": declared(y).dims}
    clues: list[Clue] = [
        (kind, tuple(dims[2:]))
        for kind, dims in shapes.items()
        if dims is not None and None not in dims[2:] and any(isinstance(dim, str) for dim in dims[2:])
    ]
    return [*clues, ("window", True)]


def _spelling(window: Window) -> str:
    """The same for windows that mean the same, such as VALID and no padding."""
    return str(window.attributes())
