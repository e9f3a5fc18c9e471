"""Finds the nodes that an Elementwise node could take over, and what each would read there."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import onnx_ir as ir

from onnx_poolgrad.autodiff.shared_sizes import doubtful_sizes
from onnx_poolgrad.graph import traits
from onnx_poolgrad.graph.domains import DOMAIN
from onnx_poolgrad.graph.facts import Dim, dims_of, reduced_axes
from onnx_poolgrad.graph.matching import made_by, single_number
from onnx_poolgrad.graph.nodes import is_absent, is_used, op_key, required_inputs
from onnx_poolgrad.operators.elementwise import INPUTS, MOST_AXES, MOST_STEPS
from onnx_poolgrad.operators.long_sums import MOST_AT_ONCE
from onnx_poolgrad.rewrites.fuse.terms import Operand, Term, constant, has_terms, parts_of, term_of

_USUAL_SIZE = 32
"""Stands for a size that is known only at run time."""
_FEWEST_ITEMS = 512
_DEEPEST_LOGIC = 4


@dataclass(eq=False)
class Member:
    node: ir.Node
    term: Operand
    """A sum's is what it adds up."""
    dims: list[Dim]
    """Those of its term."""
    reads: list[ir.Value]
    whole: list[ir.Value]
    """Those of `reads` that are sure to have these dims when the graph runs."""
    steps: int
    axes: tuple[int, ...] = ()
    """Those that it sums over."""

    @property
    def result(self) -> ir.Value:
        return self.node.outputs[0]

    @property
    def awaited(self) -> list[ir.Value]:
        """An absent input that is computed holds a recomputing node back."""
        inputs = filter(None, self.node.inputs if self.node.domain == DOMAIN else ())
        return [x for x in inputs if is_absent(x) and made_by(x, "Reshape")]


def usual_count(dims: list[Dim]) -> int:
    return math.prod(size if isinstance(size, int) else _USUAL_SIZE for size in dims)


def is_long_sum(node: ir.Node) -> bool:
    """Of a ReduceSum or a ReduceMean, whether it is worth a kernel that adds in float64."""
    (x,) = required_inputs(node, 1)
    dims = dims_of(x)
    is_large = usual_count(dims) > MOST_AT_ONCE or (len(dims) > 1 and not x.shape.is_static())  # type: ignore[union-attr]
    return x.dtype == ir.DataType.FLOAT and is_large and len(dims) <= MOST_AXES and bool(reduced_axes(node))


def members_of(stretches: Mapping[ir.Node, int]) -> Iterator[Member]:
    """Takes nodes in order. Two have the same stretch if no large tensor is made between them."""
    for node in stretches:
        if op_key(node) == ("", "ReduceSum") and is_long_sum(node):
            (x,), axes = required_inputs(node, 1), tuple(sorted(set(reduced_axes(node) or ())))
            yield Member(node, x, dims_of(x), [x], [x], 1, axes)
        elif has_terms(node) and node.outputs[0].dtype == ir.DataType.FLOAT:
            dims = dims_of(node.outputs[0])
            is_large = len(dims) <= MOST_AXES and usual_count(dims) >= _FEWEST_ITEMS
            if is_large and (member := _member(node, dims, stretches)):
                yield member


def _member(node: ir.Node, dims: list[Dim], stretches: Mapping[ir.Node, int]) -> Member | None:
    whole: list[ir.Value] = []

    def is_whole(x: ir.Value | None) -> bool:
        return x is not None and dims_of(x) == dims and not doubtful_sizes(x)

    def operand_for(x: ir.Value, depth: int = 0, may_be_whole: bool = True) -> Operand:
        """Truth values are worked out wherever they are read, since no output can hold one."""
        if (number := single_number(x)) is not None:
            return constant(number)
        maker, may_be_whole = x.producer(), may_be_whole and is_whole(x)
        if x.dtype == ir.DataType.BOOL and maker is not None and depth < _DEEPEST_LOGIC:
            is_near = stretches.get(maker) == stretches[node] and has_terms(maker)
            if is_near and (term := term_of(maker, lambda x: operand_for(x, depth + 1, may_be_whole))):
                return term
        if depth == 0 and skips_expands and (expand := made_by(x, "Expand")):
            source = required_inputs(expand, 1)[0]
            return operand_for(source, 1, False) if source.shape is not None else x
        if may_be_whole:
            whole.append(x)
        return x

    skips_expands = node.op_type in traits.BROADCASTING and any(
        is_whole(x) and not made_by(x, "Expand") for x in node.inputs
    )
    if not (term := term_of(node, operand_for)):
        return None
    parts = parts_of(term)
    reads = [part for part in parts if not isinstance(part, Term)]
    has_rank = any(len(dims_of(x)) == len(dims) for x in reads)
    if not has_rank or len(reads) > INPUTS - 2 or len(parts) > MOST_STEPS:
        return None
    if any(map(is_used, node.outputs[1:])):
        return None
    return Member(node, term, dims, reads, [x for x in reads if x in whole], len(parts) - len(reads))
