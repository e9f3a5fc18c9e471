"""Follows the axis of classes from a net's last layer to its result."""

from __future__ import annotations

import collections
import math
from collections.abc import Mapping, Sequence

import onnx_ir as ir

from onnx_poolgrad.graph import traits
from onnx_poolgrad.graph.facts import Dim, dims_of, reduced_axes
from onnx_poolgrad.graph.nodes import attributes, captured, optional_input, subgraphs
from onnx_poolgrad.graph.shape_inference import is_own_symbol

_BROADCASTING = traits.BROADCASTING | {"Expand"}
_CHANNELS_FIRST = traits.CHANNEL_NORMS | {"DepthToSpace"}

Axes = Mapping[ir.Value, int | None]


def is_layer(node: ir.Node) -> bool:
    """Whether it is some kind of matrix product or convolution."""
    return any(kind in node.op_type for kind in ("Conv", "Einsum", "Gemm", "MatMul"))


def last_layers_axis(graph: ir.Graph, result: ir.Value) -> int | None:
    """The axis of `result` along which the outputs of the layer before it lie, if the graph shows it."""
    axes: dict[ir.Value, int | None] = {value: None for value in graph.inputs if not value.is_initializer()}
    for node in graph:
        if node.op_type != "Shape" and any(x in axes for x in (*node.inputs, *captured(node))):
            axes.update((output, _axis_of(node, output, axes)) for output in node.outputs)
    return axes.get(result)


def axis_after(node: ir.Node, output: ir.Value, axes: Axes) -> int | None:
    """Where the axes that are known of a node's inputs end up, if they stay whole and agree."""
    operands = node.inputs if node.op_type in (*_BROADCASTING, "Concat") else node.inputs[:1]
    known = [(x, axis) for x in operands if x is not None and (axis := axes.get(x)) is not None]
    if node.op_type in _BROADCASTING and len(known) > 1:
        known = [(x, axis) for x, axis in known if dims_of(x)[axis] != 1] or known
    found = {_moved(node, dims_of(x), dims_of(output), axis) for x, axis in known}
    return found.pop() if len(found) == 1 else None


def _axis_of(node: ir.Node, output: ir.Value, axes: Axes) -> int | None:
    """`axes` has an entry for each value that depends on the data."""
    op, rank = node.op_type, len(dims_of(output))
    if not rank or subgraphs(node):
        return None
    left, right = (optional_input(node, index) in axes for index in (0, 1))
    if op == "Einsum":
        return _axis_of_einsum(node, rank, axes)
    if "Conv" in op:
        return rank - 1 if "Nhwc" in op else 1
    if is_layer(node) and left and right:
        return rank - 1 if len(dims_of(node.inputs[1])) == 2 else None
    if is_layer(node):
        weight = node.inputs[int(left)]
        is_by_vector = op == "MatMul" and len(dims_of(weight)) == 1
        return None if is_by_vector else rank - 1 if left else rank - 2
    if op in traits.RECURRENT or (op == "Gather" and not left and len(dims_of(node.inputs[0])) == 2):
        return rank - 1
    axis = axis_after(node, output, axes)
    return 1 if axis is None and (op in _CHANNELS_FIRST or op.endswith("Pool")) else axis


def _axis_of_einsum(node: ir.Node, rank: int, axes: Axes) -> int | None:
    """The one axis that only the weights have."""
    terms, _, result = attributes(node)["equation"].replace(" ", "").partition("->")
    read = "".join(term for term, x in zip(terms.split(","), node.inputs, strict=False) if x in axes)
    letters = result.replace("...", "." * (rank - len(result) + 3))
    new = [axis for axis, letter in enumerate(letters) if letter not in read]
    return new[0] if len(new) == 1 else None


def _moved(node: ir.Node, before: Sequence[Dim], after: Sequence[Dim], axis: int) -> int | None:
    op, given = node.op_type, attributes(node)
    if not after or axis >= len(before):
        return None
    if op == "Transpose":
        return list(given.get("perm", range(len(before))[::-1])).index(axis)
    if op in traits.RESHAPING:
        return _reshaped(before, after, axis)
    if op in _BROADCASTING:
        return axis + len(after) - len(before)
    if op == "Gather" and len(after) != len(before):
        picked = given.get("axis", 0) % len(before)
        return None if axis == picked else axis + (len(after) - len(before)) * (axis > picked)
    if op.startswith("Reduce"):
        if (reduced := reduced_axes(node)) is None or axis in reduced:
            return None
        return axis if len(after) == len(before) else axis - sum(other < axis for other in reduced)
    return axis if len(after) == len(before) else None


def _reshaped(before: Sequence[Dim], after: Sequence[Dim], axis: int) -> int | None:
    size, ahead, behind = before[axis], _product(before[:axis]), _product(before[axis + 1 :])
    sides = [(_product(after[:place]), _product(after[place + 1 :])) for place in range(len(after))]
    for place in reversed(range(len(after))):
        is_same = sides[place][0] == ahead, sides[place][1] == behind
        if all(is_same) or (any(is_same) and after[place] == size):
            return place
    # Sizes that are computed at run time hide the proof, but not the number of classes.
    places = [place for place, other in enumerate(after) if other == size != 1]
    if len(places) == 1 and (behind[1] or sides[places[0]][1][1]):
        return places[0]
    is_unfolded = axis == len(before) - 1 and len(after) > len(before) and is_own_symbol(after[-1])
    return len(after) - 1 if is_unfolded and not places else None


def _product(dims: Sequence[Dim]) -> tuple[int, collections.Counter[Dim]]:
    """Of the numbers, and of the symbols."""
    numbers = [dim for dim in dims if isinstance(dim, int)]
    return math.prod(numbers), collections.Counter(dim for dim in dims if not isinstance(dim, int))
