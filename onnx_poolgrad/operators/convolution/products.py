"""MatrixProduct and its weight gradient: a dense layer over the last axis."""

from __future__ import annotations

import onnx_ir as ir

from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.editing import Replacement
from onnx_poolgrad.graph.facts import Fact, input_fact
from onnx_poolgrad.graph.nodes import attributes, is_absent, required_inputs
from onnx_poolgrad.operators.registry import PRECISION, Operator

_WITH_NARROW_X = ir.DataType.FLOAT, ir.DataType.BFLOAT16


def plus(b: Builder, result: ir.Value, addend: ir.Value) -> ir.Value:
    return result if is_absent(addend) else b.Add(result, addend)


def rows_of(b: Builder, x: ir.Value) -> ir.Value:
    return b.Flatten(x, axis=-1)


def gradient_and_input(b: Builder, node: ir.Node) -> tuple[ir.Value, ir.Value]:
    """A weight gradient's dY and X. Beside a float32 dY, X may be bfloat16."""
    dy, x = required_inputs(node, 2)
    return dy, b.cast(x, ir.DataType.FLOAT) if (dy.dtype, x.dtype) == _WITH_NARROW_X else x


def _product(b: Builder, node: ir.Node) -> Replacement:
    x, w, addend = required_inputs(node, 3)
    return plus(
        b, b.MatMul(x, b.Transpose(w, perm=[1, 0]) if attributes(node).get("transposed") else w), addend
    )


def _weight_gradient(b: Builder, node: ir.Node) -> Replacement:
    (dy, x), given = (rows_of(b, value) for value in gradient_and_input(b, node)), attributes(node)
    dw = b.Gemm(dy, x, transA=1) if given.get("transposed") else b.Gemm(x, dy, transA=1)
    return dw, b.reduce("ReduceSum", dy, [0]) if given.get("with_bias") else b.absent(dy)


def _product_shapes(node: ir.Node) -> list[Fact]:
    x, w = input_fact(node, 0), input_fact(node, 1).dims or [None, None]
    return [Fact(x.dtype, x.dims and [*x.dims[:-1], w[0 if attributes(node).get("transposed") else -1]])]


def _gradient_shapes(node: ir.Node) -> list[Fact]:
    dy, x, given = input_fact(node, 0), input_fact(node, 1), attributes(node)
    dims = [(fact.dims or [None])[-1] for fact in (x, dy)]
    return [
        Fact(dy.dtype, dims[::-1] if given.get("transposed") else dims),
        Fact(dy.dtype, [dims[1] if given.get("with_bias") else 0]),
    ]


OPERATORS = [
    Operator(
        "MatrixProduct",
        ("X", "W", "Addend"),
        ("Y",),
        ("transposed", *PRECISION),
        _product_shapes,
        _product,
        PRECISION,
    ),
    Operator(
        "MatrixProductWeightGrad",
        ("dY", "X"),
        ("dW", "dB"),
        ("transposed", "with_bias", *PRECISION),
        _gradient_shapes,
        _weight_gradient,
        PRECISION,
    ),
]
