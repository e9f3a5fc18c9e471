"""Rearrange: Pad with zeros, where a negative pad cuts, and then Transpose."""

from __future__ import annotations

import onnx_ir as ir

from onnx_poolgrad.errors import GeometryError
from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.facts import Dim, Fact, input_fact
from onnx_poolgrad.graph.nodes import attributes, describe, required_inputs
from onnx_poolgrad.operators.registry import Operator

MOST_AXES = 8


def _padded(size: Dim, more: int) -> Dim:
    return size + more if isinstance(size, int) else None if more else size


def _shapes(node: ir.Node) -> list[Fact]:
    x, given = input_fact(node, 0), attributes(node)
    rank = len(order := given.get("perm", ()))
    dims, pads = x.dims or [None] * rank, given.get("pads", [0] * 2 * rank)
    if sorted(order) != list(range(len(dims))) or len(pads) != 2 * rank:
        raise GeometryError(f"{describe(node)}: perm and pads do not fit the rank of X")
    return [Fact(x.dtype, [_padded(dims[axis], pads[axis] + pads[rank + axis]) for axis in order])]


def _standard_form(b: Builder, node: ir.Node) -> ir.Value:
    (x,), given = required_inputs(node, 1), attributes(node)
    return b.transpose(b.Pad(x, list(given["pads"])) if "pads" in given else x, given["perm"])


OPERATORS = [Operator("Rearrange", ("X",), ("Y",), ("perm", "pads"), _shapes, _standard_form)]
