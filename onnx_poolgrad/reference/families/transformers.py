"""Our attention, seeded dropout, cross-entropy and embedding gradient."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from onnx_poolgrad.reference.arrays import Array, Shape, like, plus, wide
from onnx_poolgrad.reference.nodes.activations import log_probabilities
from onnx_poolgrad.reference.nodes.losses import softmax_cross_entropy_loss_grad

_PRIME = 2**31 - 1


def _dropout_factors(shape: Shape, key: Array, ratio: float) -> Array:
    if not ratio:
        return np.ones(shape)
    a, b, c, d = map(int, key)
    hashes = (np.arange(math.prod(shape)) % _PRIME * a + b) % _PRIME
    hashes = (((hashes**2 + c) % _PRIME) ** 2 + d) % _PRIME
    return wide((hashes >> 7) / 2**24 >= ratio).reshape(shape) / (1 - ratio)


def seeded_dropout(x: Array, key: Array, addend: Array, ratio: float = 0.0, **_: Any) -> Array:
    factors = _dropout_factors(x.shape, key, ratio)
    return like(plus(np.where(factors == 0, 0, wide(x)) * factors, addend), x)


class _Attention:
    def __init__(self, q: Array, k: Array, v: Array, bias: Array, key: Array, given: dict[str, Any]) -> None:
        self.time_first, self.scale = given.get("time_first"), given.get("scale", 1.0)
        self.q, k, v = (self.turned(wide(x)) for x in (q, k, v))
        self.groups = k.shape[1]
        self.k, self.v = (np.repeat(x, self.q.shape[1] // self.groups, 1) for x in (k, v))
        scores = plus(self.scale * np.einsum("bhqd,bhkd->bhqk", self.q, self.k), bias)
        self.is_overwritten = bias != 0 if given.get("overwrites") and bias.size else np.False_
        scores = np.where(self.is_overwritten, bias, scores) if self.is_overwritten.any() else scores
        if given.get("causal"):
            scores = np.where(np.tri(scores.shape[2], scores.shape[3]) > 0, scores, -np.inf)
        largest = scores.max(-1, keepdims=True, initial=-np.inf)
        self.largest = np.where(largest == -np.inf, 0, largest)
        powers = np.exp(scores - self.largest)
        self.sums = powers.sum(-1, keepdims=True)
        self.weights = powers / np.where(self.sums == 0, 1, self.sums)
        self.factors = _dropout_factors(scores.shape, key, given.get("ratio", 0.0))

    def turned(self, x: Array) -> Array:
        return x.swapaxes(1, 2) if self.time_first else x

    def by_group(self, x: Array) -> Array:
        return wide(x.reshape(len(x), self.groups, x.shape[1] // self.groups, *x.shape[2:]).sum(2))


def attention(q: Array, k: Array, v: Array, bias: Array, key: Array, **given: Any) -> tuple[Array, Array]:
    a = _Attention(q, k, v, bias, key, given)
    return like(a.turned(a.weights * a.factors @ a.v), q), like(np.concatenate([a.largest, a.sums], -1), q)


def attention_grad(
    dy: Array, q: Array, k: Array, v: Array, bias: Array, key: Array, *_: Array, **given: Any
) -> tuple[Array, ...]:
    a = _Attention(q, k, v, bias, key, given)
    d_mixed = np.where(a.sums == 0, 0, a.turned(wide(dy)))
    d_weights = np.einsum("bhqd,bhkd->bhqk", d_mixed, a.v) * a.factors
    d_scores = a.scale * a.weights * (d_weights - (a.weights * d_weights).sum(-1, keepdims=True))
    d_scores = np.where(a.is_overwritten, 0, d_scores)
    dk = a.by_group(np.einsum("bhqk,bhqd->bhkd", d_scores, a.q))
    dv = a.by_group(np.einsum("bhqk,bhqd->bhkd", a.weights * a.factors, d_mixed))
    return tuple(like(a.turned(gradient), q) for gradient in (d_scores @ a.k, dk, dv))


def cross_entropy(logits: Array, labels: Array, shares: Array, **_: Any) -> tuple[Array, Array]:
    losses, gradient, rows = np.zeros(len(logits)), np.zeros(logits.shape), np.flatnonzero(shares)
    if ((labels[rows] < 0) | (labels[rows] >= logits.shape[1])).any():
        raise ValueError(f"labels are out of range: expected 0 to {logits.shape[1] - 1}")
    logs = log_probabilities(logits[rows], (1,))
    losses[rows] = -logs[np.arange(len(rows)), labels[rows]]
    gradient[rows] = np.exp(logs)
    gradient[rows, labels[rows]] -= 1
    return like(losses, logits), like(gradient * wide(shares)[:, None], logits)


def cross_entropy_grad(d_loss: Array, log_prob: Array, labels: Array, weights: Array, **given: Any) -> Array:
    return softmax_cross_entropy_loss_grad(
        d_loss, log_prob, labels, weights if weights.size else None, **given
    )


def embedding_grad(dy: Array, indices: Array, x_shape: Array, **_: Any) -> Array:
    table = np.zeros(x_shape)
    np.add.at(table, indices.reshape(-1), wide(dy).reshape(indices.size, x_shape[1]))
    return like(table, dy)


FUNCTIONS = {
    "CrossEntropy": cross_entropy,
    "CrossEntropyGrad": cross_entropy_grad,
    "EmbeddingGrad": embedding_grad,
    "FusedAttention": attention,
    "FusedAttentionGrad": attention_grad,
    "SeededDropout": seeded_dropout,
}
