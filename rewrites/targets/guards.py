"""Makes a run fail where standard operators would otherwise answer a bad input in silence."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import onnx_ir as ir

from onnx_poolgrad.builder import Builder, Size
from onnx_poolgrad.errors import GeometryError
from onnx_poolgrad.graph.shape_rules import Dim, fact_of


def checked(b: Builder, value: ir.Value, faults: Sequence[ir.Value], complaint: str) -> ir.Value:
    """The value again, unless one of `faults`, int64 vectors of one count each, is not 0.

    ONNX has no assertion, but every engine refuses to reshape two items into one. Most quote the
    name of the node that failed, so the name holds the complaint.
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
    one = node.inputs[1].producer() if node.op_type == "Mul" and node.inputs[1] else None
    return one is not None and one.op_type == "Reshape" and "_not_fit" in (one.name or "")


def shape_faults(
    b: Builder, name: str, value: ir.Value, expected: Sequence[Size], symbols: Sequence[Dim] = ()
) -> list[ir.Value]:
    """The count by which a shape differs from the expected one; nothing if they are known to be equal.

    `symbols` are what inference calls the expected sizes. Raises GeometryError if they are known to differ.
    """
    dims = fact_of(value).dims
    if dims is not None:
        static = [size if isinstance(size, int) else None for size in expected]
        pairs = list(zip(dims, static, strict=False))
        if len(dims) != len(static) or any(isinstance(d, int) and s not in (None, d) for d, s in pairs):
            raise GeometryError(f"{name} has shape {_shown(dims)}, expected {_shown(static)}")
        # No engine holds a caller to the symbols of a graph's inputs.
        trusted = [*(() if value.is_graph_input() else symbols), *[None] * len(dims)]
        if all(dim in (size, symbol) for (dim, size), symbol in zip(pairs, trusted, strict=False)):
            return []
    return [b.ReduceSum(b.Abs(b.Sub(b.shape(value), b.vector(expected))), keepdims=1)]


def range_faults(b: Builder, values: ir.Value, stop: Size) -> list[ir.Value]:
    """Counts that are 0 when all integers lie in 0 <= value < stop."""
    # The filler keeps an empty batch from being reduced over nothing.
    flat = b.cast(b.Concat(b.Reshape(values, [-1]), [0], axis=0), ir.DataType.INT64)
    is_outside = (
        b.Less(b.ReduceMin(flat, keepdims=1), 0),
        # OpenVINO reduces integers as float32, which keeps a difference's sign but not a large index.
        b.Greater(b.ReduceMax(b.Sub(flat, b.maximum(stop - 1, 0))), 0),
    )
    return [b.cast(b.Or(*is_outside), ir.DataType.INT64)]


def _shown(dims: Sequence[Dim]) -> str:
    return "[" + ", ".join(str(dim) if isinstance(dim, int) else "?" for dim in dims) + "]"
