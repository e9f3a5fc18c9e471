"""What is known of a tensor's type and shape before the graph runs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import onnx_ir as ir

from onnx_poolgrad.graph.known_values import constant_list, contents, dims
from onnx_poolgrad.graph.nodes import attributes, optional_input
from onnx_poolgrad.graph.size_products import OWN_SYMBOL as OWN_SYMBOL
from onnx_poolgrad.graph.size_products import Dim as Dim


class Fact(NamedTuple):
    """None is unknown."""

    dtype: ir.DataType | None = None
    dims: Sequence[Dim] | None = None


def fact_of(value: ir.Value | None) -> Fact:
    if value is None:
        return Fact()
    return Fact(value.dtype, None if (shape := value.shape) is None else dims(shape))


def dims_of(value: ir.Value | None) -> list[Dim]:
    """Empty also where the rank is unknown."""
    return list(fact_of(value).dims or ())


def reduced_axes(node: ir.Node) -> list[int] | None:
    """Those of a ReduceSum or its kin, counted from 0. None if they are not known."""
    rank, given = len(dims_of(node.inputs[0])), optional_input(node, 1)
    axes = attributes(node).get("axes", []) if given is None else constant_list(given)
    if axes is None or not rank or not all(-rank <= axis < rank for axis in axes):
        return None
    if not axes:
        return [] if attributes(node).get("noop_with_empty_axes") else list(range(rank))
    return [axis % rank for axis in axes]


def static_shape(value: ir.Value | None) -> tuple[int, ...] | None:
    """A tensor's shape, if all its sizes are numbers."""
    if value is None or value.shape is None or not isinstance(value.type, ir.TensorType):
        return None
    return value.shape.numpy() if value.shape.is_static() else None


def is_float(value: ir.Value | None) -> bool:
    """False if the type is unknown."""
    return value is not None and value.dtype is not None and value.dtype.is_floating_point()


def input_fact(node: ir.Node, index: int) -> Fact:
    return fact_of(optional_input(node, index))


def listed_dims(shape: ir.Value | None) -> list[Dim] | None:
    """The sizes that a shape vector holds."""
    known = contents(shape)
    if known is not None and known.ndim == 1:
        return list(known.tolist())
    length = fact_of(shape).dims
    if length is not None and len(length) == 1 and isinstance(length[0], int) and length[0] <= 64:
        return [None] * length[0]
    return None


def may_equal(a: Sequence[Dim] | None, b: Sequence[Dim] | None) -> bool:
    """Whether two shapes agree in all that is known of both."""
    if a is None or b is None:
        return True
    pairs = zip(a, b, strict=False)
    return len(a) == len(b) and all(p == q for p, q in pairs if isinstance(p, int) and isinstance(q, int))


def shape_text(dims: Sequence[Dim] | None) -> str:
    return "of any shape" if dims is None else f"[{', '.join('?' if d is None else str(d) for d in dims)}]"


def shown_dims(dims: Sequence[Dim]) -> str:
    """`shape_text` without the symbols, which inference may have made up."""
    return shape_text([dim if isinstance(dim, int) else None for dim in dims])
