"""Convolutions, matrix products and Resize."""

from __future__ import annotations

import onnx_ir as ir

from onnx_poolgrad.autodiff.registry import Backward, Gradients, rule
from onnx_poolgrad.autodiff.rules.common import scaled
from onnx_poolgrad.builder import Builder
from onnx_poolgrad.graph.nodes import rank_of
from onnx_poolgrad.schemas import MICROSOFT


@rule("Conv", "ConvTranspose")
def _convolution(b: Builder, n: Backward) -> Gradients:
    return b.multi(
        f"{n.node.op_type}Grad", n.dy, n.x, n.input(1), outputs=3, domain=MICROSOFT, **n.attributes
    )


@rule("Gemm", broadcasts=True)
def _gemm(b: Builder, n: Backward) -> Gradients:
    left, right, dy = n.x, n.input(1), n.dy
    flip_left, flip_right = bool(n.attributes.get("transA")), bool(n.attributes.get("transB"))

    def product(first: ir.Value, second: ir.Value, flip_first: bool, flip_second: bool) -> ir.Value:
        return b.Gemm(first, second, transA=flip_first, transB=flip_second, alpha=n.attributes.get("alpha"))

    d_left = product(right, dy, flip_right, True) if flip_left else product(dy, right, False, not flip_right)
    d_right = product(dy, left, True, flip_left) if flip_right else product(left, dy, not flip_left, False)
    d_bias = scaled(b, dy, n.attributes.get("beta", 1.0))
    return b.shaped_like(d_left, left), b.shaped_like(d_right, right), d_bias


@rule("MatMul", broadcasts=True)
def _matmul(b: Builder, n: Backward) -> Gradients:
    left, right, dy = n.x, n.input(1), n.dy
    left_is_vector, right_is_vector = rank_of(left) == 1, rank_of(right) == 1
    if right_is_vector:
        right, dy = b.Unsqueeze(right, [1]), b.Unsqueeze(dy, [-1])
    if left_is_vector:
        left, dy = b.Unsqueeze(left, [0]), b.Unsqueeze(dy, [-2])
    d_left = b.MatMul(dy, _transposed(b, right))
    if rank_of(right) == 2:
        # One product over all rows, rather than one for each batch and a sum.
        d_left = b.shaped_like(d_left, left)
        d_right = b.shaped_like(b.Gemm(_rows(b, left), _rows(b, dy), transA=1), right)
    else:
        d_right = b.MatMul(_transposed(b, left), dy)
    return d_left, b.Squeeze(d_right, [-1]) if right_is_vector else d_right


def _transposed(b: Builder, x: ir.Value) -> ir.Value:
    *batch, rows, columns = range(rank_of(x))
    return b.Transpose(x, perm=[*batch, columns, rows])


def _rows(b: Builder, x: ir.Value) -> ir.Value:
    return x if rank_of(x) == 2 else b.Flatten(x, axis=rank_of(x) - 1)


@rule("Resize", settings=[1, 2])
def _resize(b: Builder, n: Backward) -> Gradients:
    scales = n.optional(2) if n.optional(3) is None else None
    return b.op("ResizeGrad", n.dy, n.x, n.optional(1), scales, domain=MICROSOFT, **n.attributes)
