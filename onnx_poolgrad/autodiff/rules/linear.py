"""Convolutions, matrix products and determinants."""

from __future__ import annotations

import string

import onnx_ir as ir

from onnx_poolgrad.autodiff.registry import Backward, Gradients, rule, rules
from onnx_poolgrad.autodiff.rules.common import is_diagonal, scaled
from onnx_poolgrad.graph.builder import Builder, Size
from onnx_poolgrad.graph.domains import MICROSOFT
from onnx_poolgrad.graph.einsum import einsum_terms
from onnx_poolgrad.graph.facts import fact_of
from onnx_poolgrad.graph.nodes import rank_of, required_inputs
from onnx_poolgrad.operators.convolution.gradients import conv_gradients, conv_transpose_gradients

_MOST_COFACTOR_ROWS = 32  # Their work grows with the fifth power.


rules(
    Conv=lambda b, n: conv_gradients(b, n.node, n.dy, n.x, n.input(1), n.wants),
    ConvTranspose=lambda b, n: conv_transpose_gradients(b, n.node, n.dy, n.x, n.input(1)),
)


@rule("Gemm", broadcasts=True)
def _gemm(b: Builder, n: Backward) -> Gradients:
    left, right, dy = n.x, n.input(1), n.dy
    flip_left, flip_right = bool(n.attributes.get("transA")), bool(n.attributes.get("transB"))

    if left.shape is None and not flip_left:
        # onnxruntime takes a vector as one row, which is what squeeze() leaves of a batch of one.
        left = b.reshape(left, [-1, b.size(right, int(flip_right))])

    def product(first: ir.Value, second: ir.Value, flip_first: bool, flip_second: bool) -> ir.Value:
        return b.Gemm(first, second, transA=flip_first, transB=flip_second, alpha=n.attributes.get("alpha"))

    d_left = product(right, dy, flip_right, True) if flip_left else product(dy, right, False, not flip_right)
    d_right = product(dy, left, True, flip_left) if flip_right else product(left, dy, not flip_left, False)
    d_bias = scaled(b, dy, n.attributes.get("beta", 1.0))
    d_left = b.shaped_like(d_left, left) if left is n.x else b.reshape(d_left, b.shape(n.x))
    return d_left, b.shaped_like(d_right, right), d_bias


@rule("MatMul", broadcasts=True)
def _matmul(b: Builder, n: Backward) -> Gradients:
    left, right, dy = n.x, n.input(1), n.dy
    if rank_of(right) == 2:
        # One product over all rows, rather than one for each batch and a sum.
        inner, columns = b.sizes(right)
        d_right = b.Gemm(_rows(b, left, inner), _rows(b, dy, columns), transA=1)
        return b.shaped_like(b.MatMul(dy, _transposed(b, right)), left), b.shaped_like(d_right, right)
    if right_is_vector := rank_of(right) == 1:
        right, dy = b.Unsqueeze(right, [1]), b.Unsqueeze(dy, [-1])
    if rank_of(left) == 1:
        left, dy = b.Unsqueeze(left, [0]), b.Unsqueeze(dy, [-2])
    d_right = b.MatMul(_transposed(b, left), dy)
    return b.MatMul(dy, _transposed(b, right)), b.Squeeze(d_right, [-1]) if right_is_vector else d_right


def _transposed(b: Builder, x: ir.Value) -> ir.Value:
    *batch, rows, columns = range(rank_of(x))
    return b.transpose(x, [*batch, columns, rows])


def _rows(b: Builder, x: ir.Value, width: Size) -> ir.Value:
    return x if x.shape is not None and len(x.shape) == 2 else b.reshape(x, [-1, width])


@rule("Einsum", broadcasts=True)
def _einsum(b: Builder, n: Backward) -> Gradients:
    """An operand's gradient is the same product, with that operand and the result swapped."""
    operands = required_inputs(n.node, len(n.inputs))
    terms, result = einsum_terms(n.attributes["equation"], [rank_of(x) for x in operands])

    def gradient(index: int) -> ir.Value:
        x, own, others = operands[index], terms[index], [i for i in range(len(terms)) if i != index]
        sources, factors = [result, *(terms[i] for i in others)], [n.dy, *(operands[i] for i in others)]
        spare = (letter for letter in string.ascii_letters if letter not in "".join(terms))
        for axis, letter in enumerate(terms[index]):
            if letter in own[:axis]:  # A diagonal: an identity matrix ties the axis to its twin.
                own = own[:axis] + next(spare) + own[axis + 1 :]
                sources.append(letter + own[axis])
                factors.append(b.cast_like(is_diagonal(b, b.size(x, axis)), x))
        shared = "".join(letter for letter in own if letter in "".join(sources))
        dx = b.Einsum(*factors, equation=f"{','.join(sources)}->{shared}")
        if summed := [axis for axis, letter in enumerate(own) if letter not in shared]:
            dx = b.Unsqueeze(dx, summed)
        return dx if fact_of(dx).dims == fact_of(x).dims else b.Expand(dx, b.shape(x))

    return [gradient(index) if n.wants(index) else None for index in range(len(operands))]


@rule("Det")
def _determinant(b: Builder, n: Backward) -> Gradients:
    """A cofactor is the determinant with a unit vector for one row, which is right for a singular X too."""
    size, dy = b.size(n.x, -1), b.Unsqueeze(n.dy, [-2, -1])
    if isinstance(size, int) and size > _MOST_COFACTOR_ROWS:
        inverse = b.shaped_like(b.op("Inverse", n.x, domain=MICROSOFT), n.x)
        return b.Mul(_transposed(b, inverse), b.Mul(dy, b.Unsqueeze(n.y, [-2, -1])))
    same = is_diagonal(b, size)
    units = b.Unsqueeze(b.cast_like(same, n.x), [1])
    return b.Mul(dy, b.Det(b.Where(b.Unsqueeze(same, [1, 3]), units, b.Unsqueeze(n.x, [-4, -3]))))


@rule("Scaler", domain="ai.onnx.ml")
def _scaler(b: Builder, n: Backward) -> Gradients:
    return b.cast_like(b.Mul(n.dy, list(n.attributes.get("scale", [1]))), n.x)
