"""Makes a run fail where standard operators would otherwise answer a bad input in silence."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import onnx_ir as ir

from onnx_poolgrad.errors import GeometryError
from onnx_poolgrad.graph.builder import Builder, Size
from onnx_poolgrad.graph.facts import Dim, fact_of, may_equal, shown_dims
from onnx_poolgrad.graph.matching import made_by
from onnx_poolgrad.graph.nodes import optional_input


def checked(b: Builder, value: ir.Value, faults: Sequence[ir.Value], complaint: str) -> ir.Value:
    """Returns the value, and makes the run fail if any fault, an int64 vector of one item, is not 0.

    ONNX has no assertion. So this makes a vector of one item if all is well, and of two if not, and reshapes
    it to one item. Most engines quote the name of the node that fails, so that name holds the complaint.
    """
    if not faults:
        return value
    length = b.Min(b.Add(functools.reduce(b.Add, faults), 1), 2)
    ones, scope = b.Expand(b.constant_like(1, value), length), b.scope
    b.scope = f"{scope}/{complaint}"
    one = b.Reshape(ones, [1])
    b.scope = scope
    return b.Mul(value, one)


def is_guard(node: ir.Node) -> bool:
    """Whether this is the node by which `checked` hands its value on."""
    one = made_by(optional_input(node, 1), "Reshape") if node.op_type == "Mul" else None
    return one is not None and "_not_fit" in (one.name or "")


def shape_faults(
    b: Builder, name: str, value: ir.Value, expected: Sequence[Size], symbols: Sequence[Dim] = ()
) -> list[ir.Value]:
    """A fault for `checked` if the value's shape may differ from the expected one.

    `symbols` are inference's names for the expected sizes. Raises GeometryError if the shapes surely differ.
    """
    dims = fact_of(value).dims
    if dims is not None:
        static = [size if isinstance(size, int) else None for size in expected]
        if not may_equal(dims, static):
            raise GeometryError(f"{name} has shape {shown_dims(dims)}, expected {shown_dims(static)}")
        # No engine checks that a graph's inputs agree in the sizes that share a name.
        trusted = [*(() if value.is_graph_input() else symbols), *[None] * len(dims)]
        if all(dim in (size, symbol) for dim, size, symbol in zip(dims, static, trusted, strict=False)):
            return []
    return [b.ReduceSum(b.Abs(b.Sub(b.shape(value), b.vector(expected))), keepdims=1)]


def range_faults(b: Builder, values: ir.Value, stop: Size) -> list[ir.Value]:
    """A fault for `checked` unless all integers lie in 0 <= value < stop."""
    # The added 0 gives the reductions something to work on if the batch is empty.
    flat = b.cast(b.Concat(b.Reshape(values, [-1]), [0], axis=0), ir.DataType.INT64)
    is_outside = (
        b.Less(b.ReduceMin(flat, keepdims=1), 0),
        # OpenVINO reduces integers as float32, which keeps a difference's sign but not a large index.
        b.Greater(b.ReduceMax(b.Sub(flat, b.maximum(stop - 1, 0))), 0),
    )
    return [b.cast(b.Or(*is_outside), ir.DataType.INT64)]
