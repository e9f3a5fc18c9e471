"""The operators that tell attention where its tokens are.

Rotation gives X * Cos + (X with the halves of each row swapped) * Sin. Sin holds the signs, so the gradient
is a Rotation too.

GatheredProduct gives Y[n, i, j] = scale * X[n, i] . Table[n, indices[i, j]], or Y's transpose.
"""

from __future__ import annotations

import onnx_ir as ir

from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.editing import Replacement
from onnx_poolgrad.graph.facts import Fact, dims_of, input_fact
from onnx_poolgrad.graph.nodes import attributes, required_inputs
from onnx_poolgrad.graph.shape_rules import like
from onnx_poolgrad.operators.indexing import scatter_add
from onnx_poolgrad.operators.registry import Operator

SWAP_LAST_TWO = [0, 2, 1]


def halves_swapped(b: Builder, x: ir.Value) -> ir.Value:
    half = b.size(x, 3) // 2
    return b.shaped_like(b.Concat(*b.multi("Split", x, [half, half], outputs=2, axis=3)[::-1], axis=3), x)


def _rotation(b: Builder, node: ir.Node) -> Replacement:
    x, cos, sin = required_inputs(node, 3)
    return b.Add(b.Mul(x, cos), b.Mul(halves_swapped(b, x), sin))


def _for_each_matrix(b: Builder, indices: ir.Value, x: ir.Value) -> ir.Value:
    return b.Expand(indices, [b.size(x, 0), 1, 1])


def _as_given(b: Builder, node: ir.Node, y: ir.Value) -> ir.Value:
    given = attributes(node)
    return b.Mul(
        b.Transpose(y, perm=SWAP_LAST_TWO) if given.get("transposed") else y, given.get("scale", 1.0)
    )


def _gathered_product(b: Builder, node: ir.Node) -> Replacement:
    x, table, indices = required_inputs(node, 3)
    products = b.MatMul(x, b.Transpose(table, perm=SWAP_LAST_TWO))
    return _as_given(b, node, b.GatherElements(products, _for_each_matrix(b, indices, x), axis=2))


def _gathered_product_gradient(b: Builder, node: ir.Node) -> Replacement:
    x, table, indices, dy = required_inputs(node, 4)
    shape = [*b.sizes(x, 3)[:2], b.size(table, 1)]
    sums = scatter_add(b, shape, _for_each_matrix(b, indices, x), _as_given(b, node, dy), axis=2)
    return b.MatMul(sums, table), b.MatMul(b.Transpose(sums, perm=SWAP_LAST_TWO), x)


def _gathered_shape(node: ir.Node) -> list[Fact]:
    count, cells = dims_of(node.inputs[0])[:1] or [None], dims_of(node.inputs[2]) or [None, None]
    return [
        Fact(input_fact(node, 0).dtype, count + cells[:: -1 if attributes(node).get("transposed") else 1])
    ]


_OPERANDS, _ATTRIBUTES = ("X", "Table", "indices"), ("scale", "transposed")

OPERATORS = [
    Operator("Rotation", ("X", "Cos", "Sin"), ("Y",), (), like(0), _rotation),
    Operator("GatheredProduct", _OPERANDS, ("Y",), _ATTRIBUTES, _gathered_shape, _gathered_product),
    Operator(
        "GatheredProductGrad",
        (*_OPERANDS, "dY"),
        ("dX", "dTable"),
        _ATTRIBUTES,
        like(0, 1),
        _gathered_product_gradient,
    ),
]
