"""Decides which of the inputs' axes that share a name may count as one size.

No runtime holds the caller to those names, and files use one for height and width, or for two texts' lengths.
So two axes keep a common symbol only where the graph itself would fail on two sizes, unless one of them is 1.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Collection, Iterator, Sequence

import onnx_ir as ir

from onnx_poolgrad.graph import traits
from onnx_poolgrad.graph.facts import OWN_SYMBOL, Dim, Fact, dims_of, fact_of, is_float
from onnx_poolgrad.graph.nodes import attributes
from onnx_poolgrad.graph.shape_inference import declare, declared, infer_model, is_own_symbol, refresh


def split_shared_names(model: ir.Model, names: Collection[str | None]) -> None:
    """Takes an inferred model and the names of its data inputs, and leaves it inferred."""
    inputs = [x for x in model.graph.inputs if x.name in names and x.shape is not None]
    holders: dict[str, list[tuple[ir.Value, int]]] = collections.defaultdict(list)
    for x in inputs:
        for axis, name in enumerate(declared(x).dims or ()):
            if isinstance(name, str) and not is_own_symbol(name):
                holders[name].append((x, axis))
    shared = {name: axes for name, axes in holders.items() if len(axes) > 1}
    if not shared:
        return
    before = [x.shape for x in inputs]
    ties = _Ties()
    for name, axes in shared.items():
        for count, (x, axis) in enumerate(axes):
            _set_size(x, axis, ties.add(name, count))
    apart = [x.shape for x in inputs]
    visited = _find_ties(model, ties)
    batch = next(iter(dims_of(inputs[0])), None)
    floats = (y for node in visited for y in node.outputs if is_float(y))
    in_use = {ties.first(size) for y in floats for size in dims_of(y)}
    for name, axes in shared.items():
        firsts = [ties.first(ties.symbol(name, count)) for count in range(len(axes))]
        for count, ((x, axis), first) in enumerate(zip(axes, firsts, strict=True)):
            # Within one input not even a tie will do, since a size of 1 is looked out for input by input.
            if any(axes[other][0] is x and firsts[other] == first for other in range(count)):
                _set_size(x, axis, ties.symbol(name, count))
            # Training finds the batch's axes by their name, and a mask that is only indexed misleads nobody.
            elif first != name and name != batch and first in in_use:
                leader, place = axes[firsts.index(first)]
                _set_size(x, axis, f"{name}_of_{leader.name}_{place}")
            else:
                _set_size(x, axis, first)
    if (after := [x.shape for x in inputs]) == before:
        for node in visited:
            refresh(node, model)
    elif after != apart or len(visited) < len(model.graph):
        infer_model(model)


def declare_split_names(graph: ir.Graph) -> None:
    """Writes the new names into the file too, since onnxruntime shares buffers between sizes of one name."""
    for x in graph.inputs:
        (dtype, stated), dims = declared(x), fact_of(x).dims
        if stated and dims and len(stated) == len(dims):
            pairs = zip(stated, dims, strict=True)
            declare(x, Fact(dtype, [new if str(new).startswith(f"{old}_of_") else old for old, new in pairs]))


def split_repeated_names(graph: ir.Graph) -> None:
    """Only the names that one input has twice. The graph must be inferred again."""
    for x in graph.inputs:
        for axis, name in enumerate(dims := dims_of(x)):
            if isinstance(name, str) and name in dims[:axis]:
                declare(x, declared(x))
                _set_size(x, axis, _Ties.symbol(name, axis))


class _Ties:
    """Sets of symbols that stand for one name and are known to be one size."""

    def __init__(self) -> None:
        self._places: dict[Dim, tuple[str, int]] = {}
        self._earlier: dict[Dim, Dim] = {}
        self.untied = 0

    @staticmethod
    def symbol(name: str, count: int) -> str:
        return f"{OWN_SYMBOL}{name}#{count}" if count else name

    def add(self, name: str, count: int) -> str:
        self._places[symbol := self.symbol(name, count)] = name, count
        self.untied += bool(count)
        return symbol

    def first(self, size: Dim) -> Dim:
        while size in self._earlier:
            size = self._earlier[size]
        return size

    def tie(self, sizes: Sequence[Dim]) -> None:
        places = sorted({self._places[dim] for dim in map(self.first, sizes) if dim in self._places})
        for (name, count), (other, later) in itertools.pairwise(places):
            if name == other:
                self._earlier[self.symbol(name, later)] = self.symbol(name, count)
                self.untied -= 1


def _find_ties(model: ir.Model, ties: _Ties) -> list[ir.Node]:
    """Infers node by node, for as long as there is something to tie. Returns those nodes."""
    visited = []
    for node in model.graph:
        for sizes in _meeting_sizes(node):
            ties.tie(sizes)
        if not ties.untied:
            break
        for x in filter(None, node.inputs):
            if (dims := fact_of(x).dims) and (tied := list(map(ties.first, dims))) != dims:
                x.shape = ir.Shape(tied)
        refresh(node, model)
        visited.append(node)
    return visited


def _meeting_sizes(node: ir.Node) -> Iterator[Sequence[Dim]]:
    """The groups of its inputs' sizes that must be equal, or else 1, for the node to run."""
    op = node.op_type
    if node.domain or (op not in traits.BROADCASTING and op not in ("Attention", "Concat", "MatMul")):
        return
    shapes = [dims_of(x) for x in node.inputs]
    if op == "Attention":
        mask = shapes[3] if len(shapes) > 3 else []
        yield [size for dims in (*shapes[:3], mask[-4:-3]) for size in dims[:1]]
        yield [*shapes[0][-2:-1], *mask[-2:-1]]
        return
    if op == "MatMul":
        yield [*shapes[0][-1:], *shapes[1][-2:][:1]]
        shapes = [dims[:-2] for dims in shapes]
    elif op == "Concat":
        for dims in shapes:
            if -len(dims) <= (axis := attributes(node).get("axis", 0)) < len(dims):
                dims[axis] = None
    yield from itertools.zip_longest(*map(reversed, shapes))


def _set_size(x: ir.Value, axis: int, size: Dim) -> None:
    x.shape = ir.Shape([size if place == axis else dim for place, dim in enumerate(dims_of(x))])
