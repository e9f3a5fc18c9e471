"""What `evaluate` reports beside the loss."""

from __future__ import annotations

import numpy as np

from onnx_poolgrad.graph.known_values import Array

_MOST_SIMILARITIES = 2**22


def class_overlaps(chosen: Array, labels: Array, classes: int) -> Array:
    """For each class, the sizes of the intersection and of the union. They add up over batches."""
    both, *each = (np.bincount(x, minlength=classes) for x in (labels[chosen == labels], chosen, labels))
    return np.stack([both, sum(each) - both])


def mask_overlaps(logits: Array, target: Array, axis: int) -> Array:
    """The same for a yes or no in each channel. A single channel holds two classes."""
    chosen, wanted = (np.moveaxis(x, axis, 0).reshape(x.shape[axis], -1) for x in (logits > 0, target > 0.5))
    if len(chosen) == 1:
        chosen, wanted = np.concatenate([~chosen, chosen]), np.concatenate([~wanted, wanted])
    return np.stack([(chosen & wanted).sum(1), (chosen | wanted).sum(1)])


def mean_iou(overlaps: Array) -> float | None:
    """Over the classes that are in the labels or in the predictions."""
    both, either = np.rint(overlaps)
    return float(np.mean(both[either > 0] / either[either > 0])) if either.any() else None


def retrieval_scores(first: Array, second: Array, scale: float) -> tuple[float, float]:
    """The contrastive loss of all pairs of unit vectors as one batch, and the share that find their own."""
    total, right, rows = 0.0, 0, max(1, _MOST_SIMILARITIES // len(second))
    for start in range(0, len(first), rows):
        logits = scale * (first[start : start + rows] @ second.T)
        own, most = logits.diagonal(start), logits.max(1)
        total += (np.log(np.exp(logits - most[:, None]).sum(1, float)) + most - own).sum()
        right += int((logits.argmax(1) == np.arange(start, start + len(own))).sum())
    return float(total / len(first)), right / len(first)
