"""Works out X's shape for the gradient nodes that do not carry it. It never guesses."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

import onnx_ir as ir

from onnx_poolgrad.errors import GeometryError, UnsupportedError, UsageError
from onnx_poolgrad.graph.builder import Builder, Size
from onnx_poolgrad.graph.facts import Dim, dims_of, fact_of, may_equal, shown_dims
from onnx_poolgrad.graph.nodes import all_graphs, describe, is_used, label, op_key, rank_of
from onnx_poolgrad.graph.shape_inference import declared
from onnx_poolgrad.graph.window import Window
from onnx_poolgrad.rewrites.read.dialects.common import origin
from onnx_poolgrad.rewrites.read.dialects.forward_nodes import (
    Ambiguous,
    Dims,
    ForwardNodes,
    of_one_size,
    primal_name,
)

StatedShapes = Mapping[str, Sequence[int | None]]
"""X's shape by the name of a gradient node or of its output. None stands for a size that dY tells."""


class InputShapes:
    """In order of trust: the user's word, the forward node, dX's annotation, dY, and a graph input."""

    def __init__(
        self,
        root: ir.Graph,
        foreign: Sequence[ir.Node],
        downstream: Collection[ir.Node],
        stated: StatedShapes,
    ) -> None:
        _check_stated(stated, foreign)
        self._stated = stated
        self.pools = ForwardNodes(root)
        self._saved = {value for value in root.inputs if not is_used(value)}
        self._inputs: dict[tuple[Dim, ...], list[ir.Value]] = {}
        for value in root.inputs:
            if value.shape is not None and not value.is_initializer():
                self._inputs.setdefault(tuple(dims_of(value)), []).append(value)
        self._inputs_by_name = {value.name: value for value in root.inputs}
        # A pool that depends on a gradient node may serve only later ones, or the graph would have a cycle.
        for graph in all_graphs(root):
            for node in graph:
                if node not in downstream:
                    self.pools.add(node)

    def x_shape(self, b: Builder, node: ir.Node, forward_op: str, window: Window | None) -> ir.Value:
        dy = node.inputs[0]
        assert dy is not None
        geometry = _Geometry(b, dy, window)
        for key in (node.name, node.outputs[0].name):
            if key and key in self._stated:
                return geometry.stated(list(self._stated[key]), node)
        annotated = _annotation(node.outputs[0])
        fitting = annotated if geometry.fits(annotated) else None
        reason = "its forward node is not in the model"
        is_ambiguous = False
        try:
            if window is not None and (found := self.pools.find(node, forward_op, window, fitting)):
                return geometry.shape_of(found)
        except Ambiguous:
            reason, is_ambiguous = "several forward nodes fit it", True
        if fitting is None and annotated is not None:
            reason += f", and the declared shape {shown_dims(annotated)} does not fit dY"
        elif (shape := geometry.complete(fitting)) is not None:
            return shape
        try:
            if not is_ambiguous and (found := self._graph_inputs(node, geometry, fitting)):
                return geometry.shape_of(found)
        except Ambiguous:
            reason += ", and several graph inputs could be X"
        raise UnsupportedError(f"X's shape is unknown: {reason}. {geometry.advice(label(node))}")

    def _graph_inputs(self, node: ir.Node, geometry: _Geometry, annotated: Dims) -> list[ir.Value]:
        """A backward graph in a file of its own is given X as an input, though no node may read it."""
        named = self._inputs_by_name.get(primal_name(node.outputs[0]))
        if named is not None and geometry.fits(fact_of(named).dims):
            return [named]
        if geometry.window is None:
            return []
        dy = origin(geometry.dy)
        fitting = [
            value
            for dims, values in self._inputs.items()
            if geometry.fits(dims) and may_equal(dims, annotated)
            for value in values
            if value is not dy and dy.dtype in (None, value.dtype)
        ]
        if annotated is not None and None not in annotated[2:]:
            for value in fitting:
                if list(declared(value).dims or ())[2:] == list(annotated[2:]):
                    return [value]
        leading = geometry.dy_dims[:2]
        alike = {value for value in fitting if dims_of(value)[:2] == leading}
        if alike and isinstance(leading[0], str):
            # The rest are weights, which fit only because nothing is known of dY's sizes.
            fitting = [value for value in fitting if isinstance(dims_of(value)[0], str)]
        return [value for value in of_one_size(fitting) if value in alike or value in self._saved][:1]


class _Geometry:
    """What dY and the window, if the node has one, say about X."""

    def __init__(self, b: Builder, dy: ir.Value, window: Window | None) -> None:
        self.b, self.dy, self.window = b, dy, window
        self.rank = rank_of(dy) if window is None else window.rank + 2
        self.dy_dims = dims_of(dy) or [None] * self.rank
        if len(self.dy_dims) != self.rank:
            raise GeometryError(f"dY has rank {len(self.dy_dims)}, expected {self.rank}")

    def options(self, axis: int) -> range | None:
        """The sizes that X may have on an axis, where they are known."""
        if not isinstance(size := self.dy_dims[axis], int):
            return None
        if axis < 2:
            return range(size, size + 1)
        return None if self.window is None else self.window.input_sizes(axis - 2, size)

    def fits(self, dims: Dims) -> bool:
        if dims is None or len(dims) != self.rank:
            return False
        return all(
            not isinstance(size, int) or (options := self.options(axis)) is None or size in options
            for axis, size in enumerate(dims)
        )

    def shape_of(self, candidates: Sequence[ir.Value]) -> ir.Value:
        if len(candidates) == 1:
            return self.b.shape(candidates[0])
        spatial = self.b.sizes(candidates[0], self.rank)[2:]
        return self.b.vector([*self.b.sizes(self.dy, self.rank)[:2], *spatial])

    def stated(self, dims: list[Dim], node: ir.Node) -> ir.Value:
        shape = self.complete(dims) if self.fits(dims) else None
        if shape is None:
            fault = "leaves out a size that dY cannot tell" if self.fits(dims) else "does not fit dY"
            raise UsageError(
                f"{describe(node)}: the stated shape {shown_dims(dims)} {fault}. {self.advice(label(node))}"
            )
        return shape

    def complete(self, dims: Dims) -> ir.Value | None:
        """X's shape from the static sizes in `dims` and those that follow from dY, if that is all of them."""
        sizes = self.b.sizes(self.dy, self.rank)[:2]
        for axis in range(2, self.rank):
            size = None if dims is None else dims[axis]
            known = size if isinstance(size, int) else self._implied(axis)
            if known is None:
                return None
            sizes.append(known)
        return self.b.vector(sizes)

    def _implied(self, axis: int) -> Size | None:
        """At stride 1 each further cell makes one further window."""
        window, index = self.window, axis - 2
        if window is None or window.strides[index] != 1:
            return None
        begin, end = window.pads[index], window.pads[window.rank + index]
        if window.ceil_mode and end >= window.extents[index]:
            return None
        return self.b.size(self.dy, axis) + (0 if window.is_same else window.extents[index] - 1 - begin - end)

    def advice(self, name: str) -> str:
        ranges, example = [], []
        for axis in range(self.rank):
            options = self.options(axis)
            if options is not None and not options:
                return f"No X gives a dY of {shown_dims(self.dy_dims)} with this window"
            if options is not None:
                ranges.append(f"{options[0]}..{options[-1]}" if len(options) > 1 else str(options[0]))
            elif axis < 2 or self.window is None:
                ranges.append("?")
            else:
                ranges.append(self._symbolic_range(axis - 2, self.window))
            example.append("?" if axis < 2 else str(options[0]) if options else "DHW"[(axis - self.rank) % 3])
        return (
            f"X may be [{', '.join(ranges)}]. State it with --x-shape {name}={','.join(example)}"
            " (in Python, x_shapes)"
        )

    @staticmethod
    def _symbolic_range(index: int, window: Window) -> str:
        """In terms of dY's size n, taken from an n large enough to be past the padding."""
        n = 1 + window.pads[index] + window.pads[window.rank + index] + 1
        stride, sizes = window.strides[index], window.input_sizes(index, n)
        if not sizes:
            return "?"
        low, high = (f"{stride}n{size - stride * n:+}".removesuffix("+0") for size in (sizes[0], sizes[-1]))
        return f"{low}..{high}" if low != high else low


def _annotation(dx: ir.Value) -> Dims:
    """The declared shape of dX, or of the graph output that it is copied to."""
    copies = [node.outputs[0] for node in dx.consumers() if op_key(node) == ("", "Identity")]
    shapes = [dims for value in (dx, *copies) if (dims := declared(value).dims) is not None]
    if not shapes:
        return None
    best = max(shapes, key=lambda dims: sum(dim is not None for dim in dims))
    return [None if isinstance(dim, int) and dim < 0 else dim for dim in best]


def _check_stated(stated: StatedShapes, foreign: Sequence[ir.Node]) -> None:
    if not isinstance(stated, Mapping):
        raise UsageError(f"x_shapes is a {type(stated).__name__}, expected a dict from node names to shapes")
    names = {node.name for node in foreign} | {value.name for node in foreign for value in node.outputs[:1]}
    for key, dims in stated.items():
        if not key or key not in names:
            examples = ", ".join(repr(label(node)) for node in foreign[:3]) or "none"
            raise UsageError(
                f"a shape is stated for {key!r}, which names no pooling-gradient node of another tool"
                f" nor its output; the model has {examples}{', ...' if len(foreign) > 3 else ''}"
            )
        if not isinstance(dims, list | tuple) or not all(
            size is None or (isinstance(size, int) and (axis >= 2) <= size < 2**63)
            for axis, size in enumerate(dims)
        ):
            raise UsageError(f"the shape stated for {key!r} is {dims!r}, expected a list of sizes or None")
