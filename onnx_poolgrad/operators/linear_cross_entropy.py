"""LinearCrossEntropy: a head with its loss and their gradients. Its kernel never holds all the logits.

The logits are X W + U V + bias, capped to softcap * tanh(logits / softcap). W is frozen, and may be quantised
as in QuantizedProduct. V is trained, and only with it the bias. Either term may be absent. The loss is the
sum of each row's cross-entropy times its share. A row whose share is 0 is not read. With `only_scores`
it gives no gradients, but the Hits of the other rows.
"""

from __future__ import annotations

import functools

import onnx_ir as ir

from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.domains import DOMAIN
from onnx_poolgrad.graph.editing import Replacement
from onnx_poolgrad.graph.facts import Fact, input_fact
from onnx_poolgrad.graph.nodes import attributes, is_absent, required_inputs
from onnx_poolgrad.operators.convolution.products import plus
from onnx_poolgrad.operators.quantized_product import LEVEL_FORMAT
from onnx_poolgrad.operators.registry import PRECISION, Operator, never


def _standard_form(b: Builder, node: ir.Node) -> Replacement:
    x, w, scales, zeros, codes, u, v, bias, labels, shares = required_inputs(node, 10)
    given, nothing = attributes(node), b.absent(shares)
    w_flip, v_flip, cap = (given.get(name, 0) for name in ("transposed", "v_transposed", "softcap"))

    def times(rows: ir.Value, weights: ir.Value, flip: int) -> ir.Value:
        if weights.dtype == shares.dtype:
            return b.op("MatrixProduct", rows, weights, nothing, domain=DOMAIN, transposed=flip)
        levels = {name: given.get(name) for name in LEVEL_FORMAT}
        inputs = rows, weights, nothing, scales, zeros, codes
        return b.op("QuantizedProduct", *inputs, domain=DOMAIN, transposed=flip, **levels)

    is_counted = b.Unsqueeze(b.Not(b.Equal(shares, 0)), [1])
    x, u = (rows if is_absent(rows) else b.Where(is_counted, rows, 0) for rows in (x, u))
    terms = [times(*term) for term in ((x, w, w_flip), (u, v, v_flip)) if not is_absent(term[0])]
    logits = plus(b, functools.reduce(b.Add, terms), bias)
    curve = b.Tanh(b.Div(logits, cap)) if cap else None
    logits = b.Mul(curve, cap) if curve else logits
    losses, gradient = b.multi("CrossEntropy", logits, labels, shares, outputs=2, domain=DOMAIN)
    gradient = b.Mul(gradient, b.Sub(1, b.Mul(curve, curve))) if curve else gradient
    loss = b.ReduceSum(b.Mul(losses, shares), keepdims=0)
    if given.get("only_scores"):
        return (
            loss,
            *[nothing] * 4,
            b.Where(b.Equal(shares, 0), 0, b.op("Hits", logits, labels, domain=DOMAIN)),
        )
    dx = nothing if is_absent(x) else times(gradient, w, 1 - w_flip)
    if is_absent(u):
        return loss, dx, *[nothing] * 4
    settings = {"transposed": v_flip, "with_bias": not is_absent(bias), "domain": DOMAIN}
    dv, db = b.multi("MatrixProductWeightGrad", gradient, u, outputs=2, **settings)
    return loss, dx, times(gradient, v, 1 - v_flip), dv, db, nothing


def _hits(b: Builder, node: ir.Node) -> Replacement:
    """1 where the label has the row's highest score. The first of equal ones wins, and none beside a NaN."""
    logits, labels = required_inputs(node, 2)
    nans = b.reduce("ReduceMax", b.cast_like(b.IsNaN(logits), logits), [1])
    return b.Mul(b.cast_like(b.Equal(b.ArgMax(logits, axis=1, keepdims=0), labels), logits), b.Sub(1, nans))


def _shapes(node: ir.Node) -> list[Fact]:
    x, u, v, bias, shares = (input_fact(node, index) for index in (0, 5, 6, 7, 9))
    loss, nothing = Fact(x.dtype, []), Fact(x.dtype, [0])
    if attributes(node).get("only_scores"):
        return [loss, *[nothing] * 4, shares]
    return [loss, x, u, v, v if v.dims == [0] else bias, nothing]


OPERATORS = [
    Operator(
        "LinearCrossEntropy",
        ("X", "W", "scales", "zeros", "codes", "U", "V", "bias", "labels", "shares"),
        ("loss", "dX", "dU", "dV", "dB", "hits"),
        ("transposed", "v_transposed", "softcap", "only_scores", *LEVEL_FORMAT, *PRECISION),
        _shapes,
        _standard_form,
        LEVEL_FORMAT | PRECISION,
    ),
    Operator(
        "Hits",
        ("Logits", "labels"),
        ("hits",),
        (),
        lambda node: [Fact(input_fact(node, 0).dtype, input_fact(node, 1).dims)],
        _hits,
        has_kernel=never,
    ),
]
