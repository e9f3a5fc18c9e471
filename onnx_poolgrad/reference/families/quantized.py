"""Products with quantised weights, and a head with its loss."""

from __future__ import annotations

from typing import Any

import numpy as np

from onnx_poolgrad.reference.arrays import Array, like, plus, wide
from onnx_poolgrad.reference.families.transformers import cross_entropy


def _numbers(rows: Array, bits: int, order: str = "little") -> Array:
    if bits == 8:
        return rows
    digits = np.unpackbits(rows, axis=1, bitorder="little").reshape(len(rows), -1, 8 // bits, bits)
    numbers = digits @ 2 ** np.arange(bits)
    return (numbers if order == "little" else numbers[..., ::-1]).reshape(len(rows), -1)


def dequantized(w: Array, scales: Array, zeros: Array, codes: Array, **given: Any) -> Array:
    bits, columns = given.get("bits", 8), given.get("columns", 1)
    down = np.arange(len(w))[:, None] // given.get("block_rows", 1)
    across = np.arange(columns) // given.get("block_columns", 1)
    levels = _numbers(w.reshape(len(w), -1), bits, "big" if codes.size else "little")[:, :columns]
    if codes.size:
        values = wide(codes)[levels]
    elif zeros.size:
        rows = zeros.reshape(down.max() + 1, -1)
        values = levels - wide(_numbers(rows, bits) if rows.dtype == np.uint8 else rows)[down, across]
    else:
        values = wide(levels) - (2 ** (bits - 1) if w.dtype == np.uint8 else 0)
    return np.asarray(values * wide(scales).reshape(down.max() + 1, -1)[down, across])


def quantized_product(x: Array, w: Array, addend: Array, *others: Array, **given: Any) -> Array:
    weights = dequantized(w, *others, **given)
    return like(plus(wide(x) @ (weights.T if given.get("transposed") else weights), addend), x)


def hits(logits: Array, labels: Array, **_: Any) -> Array:
    return like((logits.argmax(1) == labels) & ~np.isnan(logits).any(1), logits)


def linear_cross_entropy(*inputs: Array, softcap: float = 0, **given: Any) -> tuple[Array, ...]:
    x, w, scales, zeros, codes, u, v, bias, labels, shares = inputs
    w = wide(w) if w.dtype == x.dtype else dequantized(w, scales, zeros, codes, **given)
    w, v = w.T if given.get("transposed") else w, wide(v.T if given.get("v_transposed") else v)
    x, u = (np.where(shares[:, None] != 0, wide(rows), 0) if rows.ndim == 2 else rows for rows in (x, u))
    logits = plus(np.sum([rows @ weights for rows, weights in ((x, w), (u, v)) if rows.ndim == 2], 0), bias)
    capped = softcap * np.tanh(logits / softcap) if softcap else logits
    losses, gradient = cross_entropy(capped, labels, shares)
    loss, nothing = like(losses @ wide(shares), shares), shares[:0]
    if given.get("only_scores"):
        return loss, *[nothing] * 4, like(hits(capped, labels) * (shares != 0), shares)
    if softcap:
        gradient = gradient / np.cosh(logits / softcap) ** 2
    dx, du, dv, db = gradient @ w.T if x.ndim == 2 else x, u, v, v
    if u.ndim == 2:
        du, dv, db = gradient @ v.T, u.T @ gradient, gradient.sum(0) if bias.size else bias
    results = dx, du, dv.T if given.get("v_transposed") else dv, db
    return loss, *(like(result, shares) for result in results), nothing


FUNCTIONS = {"Hits": hits, "LinearCrossEntropy": linear_cross_entropy, "QuantizedProduct": quantized_product}
