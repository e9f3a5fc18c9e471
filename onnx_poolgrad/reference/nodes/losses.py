"""Cross-entropy and its gradient. The "Internal" nodes take ignore_index as an input, not an attribute."""

from __future__ import annotations

from typing import Any

import numpy as np

from onnx_poolgrad.errors import DataError, ModelError
from onnx_poolgrad.reference.arrays import Array, along, like, wide
from onnx_poolgrad.reference.nodes.activations import log_probabilities


def softmax_cross_entropy_loss(
    scores: Array,
    labels: Array,
    weights: Array | None = None,
    ignore_index: Any = None,
    reduction: str = "mean",
) -> tuple[Array, Array]:
    """The loss and the log-probabilities."""
    log_prob = log_probabilities(scores, (1,))
    loss = negative_log_likelihood_loss(log_prob, labels, weights, ignore_index, reduction)
    return like(loss, scores), like(log_prob, scores)


def negative_log_likelihood_loss(
    log_prob: Array,
    labels: Array,
    weights: Array | None = None,
    ignore_index: Any = None,
    reduction: str = "mean",
) -> Array:
    is_label, weight = _targets(log_prob, labels, weights, ignore_index)
    losses = -weight * np.where(is_label, wide(log_prob), 0).sum(axis=1)
    return like((losses if reduction == "none" else losses.sum()) / _divisor(weight, reduction), log_prob)


def softmax_cross_entropy_loss_grad(
    d_loss: Array,
    log_prob: Array,
    labels: Array,
    weights: Array | None = None,
    ignore_index: Any = None,
    bias: Array | None = None,
    reduction: str = "mean",
) -> Array:
    """The gradient of the scores, plus `bias`. An ignored label gives 0, even if all are ignored."""
    is_label, weight = _targets(log_prob, labels, weights, ignore_index)
    share = np.where(weight != 0, wide(d_loss) * weight / _divisor(weight, reduction), 0)
    gradient = np.expand_dims(share, 1) * (np.exp(wide(log_prob)) - is_label)
    return like(gradient if bias is None else gradient + wide(bias), log_prob)


def softmax_cross_entropy(scores: Array, *answers: Array, reduction: str = "mean") -> tuple[Array, Array]:
    """It and its Sparse form have the classes on the last axis."""
    log_prob, shares = log_probabilities(scores, (-1,)), _shares(scores, reduction, *answers)
    return like(-np.where(shares != 0, shares * log_prob, 0).sum(), scores), like(log_prob, scores)


def softmax_cross_entropy_grad(
    d_loss: Array, log_prob: Array, *answers: Array, reduction: str = "mean"
) -> Array:
    shares = _shares(log_prob, reduction, *answers)
    return like(d_loss.item() * (np.exp(wide(log_prob)) * shares.sum(-1, keepdims=True) - shares), log_prob)


sparse_softmax_cross_entropy = softmax_cross_entropy
sparse_softmax_cross_entropy_grad = softmax_cross_entropy_grad
softmax_cross_entropy_loss_internal = softmax_cross_entropy_loss
softmax_cross_entropy_loss_internal_grad = softmax_cross_entropy_loss_grad
negative_log_likelihood_loss_internal = negative_log_likelihood_loss_internal2 = negative_log_likelihood_loss


def _shares(scores: Array, reduction: str, labels: Array, weights: Array | None = None) -> Array:
    each = np.ones(scores.shape[:-1]) if weights is None else wide(weights)
    chances = np.eye(scores.shape[-1])[labels] if labels.dtype.kind == "i" else wide(labels)
    return wide(chances * each[..., None] / _divisor(each, reduction))


def _targets(scores: Array, labels: Array, weights: Array | None, ignore_index: Any) -> tuple[Array, Array]:
    """The labels as a one-hot mask along the class axis, and each label's weight."""
    classes, expected = scores.shape[1], (len(scores), *scores.shape[2:])
    if labels.shape != expected:
        raise DataError(f"the labels have shape {list(labels.shape)}, expected {list(expected)}")
    counted = np.ones(labels.shape, bool) if ignore_index is None else labels != np.ravel(ignore_index)[0]
    wrong = labels[counted & ((labels < 0) | (labels >= classes))]
    if wrong.size:
        raise DataError(f"a label is {wrong[0]}, expected 0 to {classes - 1}")
    class_weights = np.ones(classes) if weights is None else wide(weights)
    is_label = np.expand_dims(labels, 1) == along(1, scores.ndim, np.arange(classes))
    weight = np.where(counted, class_weights[np.where(counted, labels, 0)], 0)
    return is_label & np.expand_dims(counted, 1), weight


def _divisor(weight: Array, reduction: str) -> Any:
    if reduction not in ("none", "sum", "mean"):
        raise ModelError(f"reduction is {reduction!r}, expected none, sum or mean")
    return weight.sum() if reduction == "mean" else 1.0
