"""Follows the axes of a net's data through its nodes, to learn which are the same and what they are for."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import onnx_ir as ir

from onnx_poolgrad.format.interface import is_answer, name_of
from onnx_poolgrad.graph import traits
from onnx_poolgrad.graph.facts import Dim, dims_of, listed_dims
from onnx_poolgrad.graph.nodes import attributes, optional_input
from onnx_poolgrad.graph.shape_inference import infer_model

InputAxis = tuple[str, int]
"""An input's name, and one of its axes."""

# Their results are sizes, or places that the net finds for itself.
_HIDING_VALUES = traits.SHAPE_ONLY | {"ArgMax", "ArgMin", "NonZero", "TopK"}


class AxisTrace:
    """Axes that must have one size form a group, which has the name of one of its members."""

    def __init__(self, dims: Mapping[str, Sequence[Dim]], model: ir.Model | None) -> None:
        """Without a `model`, only the names of the sizes tell."""
        self._parents: dict[Dim, Dim] = {}
        self._ones: set[Dim] = set()
        self._marks: dict[str, set[Dim]] = {kind: set() for kind in ("batch", "time", "summed", "indexed")}
        self._shapes: set[tuple[Dim, ...]] = set()
        self.outputs: dict[str, list[Dim]] = {}
        """The group of each axis."""
        for name, sizes in dims.items():
            self._shapes.add(tuple(_symbol((name, axis)) for axis in range(len(sizes))))
            for axis, size in enumerate(sizes):
                self._tie([size, _symbol((name, axis))])
                if size == 1:
                    self._ones.add(_symbol((name, axis)))
        if model is not None:
            self._trace(model.clone(), dims)

    def group(self, place: InputAxis) -> Dim:
        return self._root(_symbol(place))

    def is_marked(self, place: InputAxis, *kinds: str) -> bool:
        """`batch` is that of a recurrent layer, and `time` is one that it, attention or a filter runs along.

        A `summed` axis meets a weight's, and an `indexed` one is looked up by data.
        """
        return any(self._root(dim) == self.group(place) for kind in kinds for dim in self._marks[kind])

    def are_crossed(self, one: InputAxis, other: InputAxis) -> bool:
        """Whether some tensor has both axes."""
        pair = {self.group(one), self.group(other)}
        return len(pair) == 2 and any(pair <= set(map(self._root, shape)) for shape in self._shapes)

    def _trace(self, model: ir.Model, dims: Mapping[str, Sequence[Dim]]) -> None:
        """Gives each axis a symbol of its own, as a fixed size does not tell where it came from."""
        data = [value for value in model.graph.inputs if name_of(value) in dims]
        for value in data:
            name = name_of(value)
            value.shape = ir.Shape([_symbol((name, axis)) for axis in range(len(dims[name]))])
        infer_model(model)
        reading, carrying = set(data), {value for value in data if not is_answer(name_of(value))}
        for node in model.graph:
            if not carrying.isdisjoint(node.inputs) and node.op_type not in _HIDING_VALUES:
                carrying.update(node.outputs)
            if not reading.isdisjoint(node.inputs):
                reading.update(node.outputs)
                self._shapes.update(tuple(dims_of(output)) for output in node.outputs)
                self._tie_operands(node, is_of_answers=carrying.isdisjoint(node.inputs))
                self._mark(node, *(optional_input(node, 1) in values for values in (reading, carrying)))
        self.outputs = {name_of(y): list(map(self._root, dims_of(y))) for y in model.graph.outputs}

    def _tie_operands(self, node: ir.Node, is_of_answers: bool) -> None:
        shapes = [dims_of(value) for value in node.inputs]
        result = dims_of(node.outputs[0])
        if node.op_type in traits.BROADCASTING:
            self._broadcast(shapes, result)
        elif node.op_type == "Expand":
            self._broadcast([shapes[0], listed_dims(node.inputs[1]) or []], result)
        elif node.op_type == "Reshape" and is_of_answers and len(shapes[0]) == len(result):
            # A loss gives its target the prediction's shape.
            for pair in zip(shapes[0], result, strict=True):
                self._tie(pair)
        elif node.op_type == "MatMul" and min(map(len, shapes)) > 1:
            self._broadcast([shape[:-2] for shape in shapes], result[:-2])
        elif node.op_type == "Concat" and all(len(shape) == len(result) > 0 for shape in shapes):
            for axis in set(range(len(result))) - {attributes(node)["axis"] % len(result)}:
                self._tie(shape[axis] for shape in (*shapes, result))
        elif node.op_type in traits.CLASS_LOSSES:
            for pair in zip([*shapes[0][:1], *shapes[0][2:]], shapes[1], strict=False):
                self._tie(pair)
        elif node.op_type in traits.RECURRENT:
            axis = 0 if attributes(node).get("layout") else 1
            batches = [shape[axis] for shape in (shapes[0], *shapes[5:7]) if len(shape) == 3]
            self._tie([*batches, *(size for shape in shapes[4:5] for size in shape)])

    def _mark(self, node: ir.Node, second_reads_data: bool, second_is_data: bool) -> None:
        x, marks = dims_of(optional_input(node, 0)), self._marks
        if node.op_type in traits.RECURRENT and len(x) == 3:
            kinds = ("batch", "time") if attributes(node).get("layout") else ("time", "batch")
            for kind, dim in zip((*kinds, "summed"), x, strict=True):
                marks[kind].add(dim)
        elif node.op_type == "Softmax" and len(x) > 2 and self._root(x[-1]) == self._root(x[-2]):
            marks["time"].add(x[-1])
        elif node.op_type == "Conv":
            marks["time"].update(dim for dim in x[2:] if self._root(dim) not in self._ones)
        elif node.op_type == "MatMul" and x and not second_reads_data:
            marks["summed"].add(x[-1])
        elif node.op_type == "Gather" and x and second_is_data:
            marks["indexed"].add(x[attributes(node).get("axis", 0) % len(x)])

    def _broadcast(self, shapes: list[list[Dim]], result: list[Dim]) -> None:
        for back in range(1, len(result) + 1):
            sizes = [shape[-back] for shape in shapes if len(shape) >= back and shape[-back] != 1]
            self._tie(
                [*([size for size in sizes if self._root(size) not in self._ones] or sizes), result[-back]]
            )

    def _tie(self, sizes: Iterable[Dim]) -> None:
        roots = [self._root(size) for size in sizes if isinstance(size, str)]
        for root in set(roots) - set(roots[:1]):
            self._parents[root] = roots[0]
            if root in self._ones:
                self._ones.add(roots[0])

    def _root(self, dim: Dim) -> Dim:
        while dim in self._parents:
            dim = self._parents[dim]
        return dim


def _symbol(place: InputAxis) -> str:
    return f"axis {place[1]} of {place[0]}"
