"""Our attention, seeded dropout, cross-entropy and embedding gradient."""

from __future__ import annotations

import math
from collections.abc import Sequence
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
    def __init__(self, operands: Sequence[Array], given: dict[str, Any]) -> None:
        q, k, v, mask, key, bias = operands
        self.time_first, self.scale = given.get("time_first"), given.get("scale", 1.0)
        self.q, k, v = (self.turned(wide(x)) for x in (q, k, v))
        self.groups = k.shape[1]
        self.k, self.v = (np.repeat(x, self.q.shape[1] // self.groups, 1) for x in (k, v))
        scores = self.scale * np.einsum("bhqd,bhkd->bhqk", self.q, self.k)
        self.slopes = np.ones(())
        if cap := given.get("softcap"):
            self.slopes, scores = 1 - np.tanh(scores / cap) ** 2, cap * np.tanh(scores / cap)
        is_masked = mask != 0 if mask.size else np.False_
        self.lacks_product = is_masked & bool(given.get("overwrites"))
        self.lacks_bias = self.lacks_product | (is_masked & bool(given.get("overwrites_bias")))
        scores = np.where(self.lacks_product, 0, scores)
        scores = plus(scores + np.where(self.lacks_bias, 0, bias if bias.size else 0), mask)
        ahead = np.arange(scores.shape[3]) - np.arange(scores.shape[2])[:, None]
        right = 0 if given.get("causal") else given.get("right_window_size", -1)
        for distance, reach in ((ahead, right), (-ahead, given.get("left_window_size", -1))):
            scores = np.where((distance > reach) & (reach >= 0), -np.inf, scores)
        largest = scores.max(-1, keepdims=True, initial=-np.inf)
        self.largest = np.where(largest == -np.inf, 0, largest)
        powers = np.exp(scores - self.largest)
        self.sums = powers.sum(-1, keepdims=True)
        if given.get("plain_softmax"):
            self.sums = np.where(self.sums == 0, np.nan, self.sums)
        self.weights = powers / np.where(self.sums == 0, 1, self.sums)
        self.factors = _dropout_factors(scores.shape, key, given.get("ratio", 0.0))

    def turned(self, x: Array) -> Array:
        return x.swapaxes(1, 2) if self.time_first else x

    def by_group(self, x: Array) -> Array:
        return wide(x.reshape(len(x), self.groups, x.shape[1] // self.groups, *x.shape[2:]).sum(2))


def biased_attention(*operands: Array, **given: Any) -> tuple[Array, Array]:
    a, q = _Attention(operands, given), operands[0]
    return like(a.turned(a.weights * a.factors @ a.v), q), like(np.concatenate([a.largest, a.sums], -1), q)


def biased_attention_grad(dy: Array, *operands: Array, **given: Any) -> tuple[Array, ...]:
    a, bias = _Attention(operands[:6], given), operands[5]
    d_mixed = np.where(a.sums == 0, 0, a.turned(wide(dy)))
    d_weights = np.einsum("bhqd,bhkd->bhqk", d_mixed, a.v) * a.factors
    d_scores = a.weights * (d_weights - (a.weights * d_weights).sum(-1, keepdims=True))
    d_products = np.where(a.lacks_product, 0, a.scale * a.slopes * d_scores)
    dk = a.by_group(np.einsum("bhqk,bhqd->bhkd", d_products, a.q))
    dv = a.by_group(np.einsum("bhqk,bhqd->bhkd", a.weights * a.factors, d_mixed))
    d_bias = np.zeros(0)
    if bias.ndim == 4 and not given.get("frozen_bias"):
        shared = tuple(axis for axis in range(4) if bias.shape[axis] == 1)
        d_bias = np.where(a.lacks_bias, 0, d_scores).sum(shared, keepdims=True)
    return tuple(like(gradient, dy) for gradient in (*map(a.turned, (d_products @ a.k, dk, dv)), d_bias))


def attention(*operands: Array, **given: Any) -> tuple[Array, Array]:
    return biased_attention(*operands, np.zeros(0), **given)


def attention_grad(*inputs: Array, **given: Any) -> tuple[Array, ...]:
    return biased_attention_grad(*inputs[:6], np.zeros(0), **given)[:3]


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
    "BiasedAttention": biased_attention,
    "BiasedAttentionGrad": biased_attention_grad,
    "CrossEntropy": cross_entropy,
    "CrossEntropyGrad": cross_entropy_grad,
    "EmbeddingGrad": embedding_grad,
    "FusedAttention": attention,
    "FusedAttentionGrad": attention_grad,
    "SeededDropout": seeded_dropout,
}
