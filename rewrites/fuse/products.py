"""Our matrix products, for a MatMul, Gemm or Einsum that is one product without a batch of matrices."""

from __future__ import annotations

import math

import onnx_ir as ir

from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.domains import DOMAIN
from onnx_poolgrad.graph.editing import Replacement
from onnx_poolgrad.graph.einsum import einsum_terms
from onnx_poolgrad.graph.facts import dims_of
from onnx_poolgrad.graph.matching import made_by
from onnx_poolgrad.graph.nodes import attributes, optional_input, required_inputs


def _untransposed(w: ir.Value) -> tuple[ir.Value, bool]:
    node = made_by(w, "Transpose")
    is_flipped = node is not None and tuple(attributes(node).get("perm", (1, 0))) == (1, 0)
    return (required_inputs(node, 1)[0], True) if node and is_flipped else (w, False)


def _unflattened(*matrices: ir.Value) -> tuple[ir.Value, ...]:
    """The kernel takes any rank, which saves a transformer a quarter of its nodes."""
    sources = tuple(required_inputs(node, 1)[0] if (node := made_by(x, "Reshape")) else x for x in matrices)
    widths, source_widths = ([dims_of(x)[-1:] for x in some] for some in (matrices, sources))
    leads = {tuple(dims_of(x)[:-1]) for x in sources}
    is_known = all(dims_of(x) and None not in dims_of(x) for x in sources)
    return sources if is_known and widths == source_widths and len(leads) == 1 else matrices


def _product(b: Builder, x: ir.Value, w: ir.Value, flips_x: bool, flips_w: bool) -> ir.Value:
    if flips_x:
        dy = b.transpose(w, [1, 0]) if flips_w else w
        return b.multi("MatrixProductWeightGrad", *_unflattened(dy, x), outputs=2, domain=DOMAIN)[0]
    w, is_flipped = _untransposed(w)
    return b.op("MatrixProduct", x, w, b.absent(x), domain=DOMAIN, transposed=is_flipped != flips_w or None)


def matrix_product(b: Builder, node: ir.Node) -> Replacement | None:
    (x, w), bias, given = required_inputs(node, 2), optional_input(node, 2), attributes(node)
    rank, flips_x = len(dims_of(x)), bool(given.get("transA"))
    alpha, beta = given.get("alpha", 1), given.get("beta", 1)
    if rank < 2 or len(dims_of(w)) != 2 or (flips_x and rank != 2):
        return None
    y = _product(b, x, w, flips_x, bool(given.get("transB")))
    y = y if alpha == 1 else b.Mul(y, alpha)
    return y if bias is None or beta == 0 else b.Add(y, bias if beta == 1 else b.Mul(bias, beta))


def einsum(b: Builder, node: ir.Node) -> Replacement | None:
    """A dense layer as Keras and JAX write it, or one of its gradients."""
    if len(node.inputs) != 2:
        return None
    x, w = required_inputs(node, 2)
    try:
        (left, right), result = einsum_terms(attributes(node)["equation"], [len(dims_of(x)), len(dims_of(w))])
    except ValueError:
        return None
    if result[:1] in right:
        x, w, left, right = w, x, right, left
    rows, columns = ("".join(letter for letter in term if letter in result) for term in (left, right))
    summed = "".join(letter for letter in left if letter in right)
    is_plain = all(len(set(term)) == len(term) for term in (left, right, result, rows + columns))
    if not (is_plain and rows and columns and summed and len(left + right) == len(result + 2 * summed)):
        return None
    pairs = [(dims_of(x)[left.index(letter)], dims_of(w)[right.index(letter)]) for letter in summed]
    if any(one is None or one != other for one, other in pairs):  # a size of 1 would be broadcast
        return None
    sizes = dict(zip(left + right, b.sizes(x) + b.sizes(w), strict=True))

    def as_matrix(value: ir.Value, term: str, *groups: str) -> ir.Value:
        ordered = b.transpose(value, [term.index(letter) for letter in "".join(groups)])
        return b.reshape(ordered, [math.prod(sizes[letter] for letter in group) for group in groups])

    flips_x, flips_w = left.startswith(summed) and right.startswith(summed), right.endswith(summed)
    x = as_matrix(x, left, summed, rows) if flips_x else as_matrix(x, left, rows, summed)
    w = as_matrix(w, right, columns, summed) if flips_w else as_matrix(w, right, summed, columns)
    y = b.reshape(_product(b, x, w, flips_x, flips_w), [sizes[letter] for letter in rows + columns])
    return b.transpose(y, [(rows + columns).index(letter) for letter in result])


def flipped_weight_gradient(b: Builder, node: ir.Node) -> Replacement | None:
    source, is_flipped = _untransposed(node.outputs[0])
    maker = made_by(source, "MatrixProductWeightGrad", domain=DOMAIN)
    if not is_flipped or maker is None or len(source.uses()) > 1:
        return None
    flipped = not attributes(maker).get("transposed")
    return b.multi(
        "MatrixProductWeightGrad", *maker.inputs, outputs=2, domain=DOMAIN, transposed=flipped or None
    )[0]
