"""onnxruntime-training's in-place nodes. Here they change nothing, and return the new values."""

from __future__ import annotations

from typing import Any

import numpy as np

from onnx_poolgrad.reference.arrays import Array, like, wide


def in_place_accumulator_v2(
    buffer: Array, gradient: Array, overwrite: Array | None = None
) -> tuple[Array, Array]:
    """A flag, and the buffer's new value."""
    replaces = overwrite is not None and overwrite.item()
    return np.array([True]), like(wide(gradient) + (0 if replaces else wide(buffer)), buffer)


def inplace_clip_grad_norm(gradients: list[Array], max_norm: float = 1.0, **_: Any) -> list[Array]:
    norm = np.sqrt(sum((wide(gradient) ** 2).sum() for gradient in gradients))
    return [like(wide(gradient) * min(1, max_norm / (norm + 1e-6)), gradient) for gradient in gradients]


def sgd_optimizer_v2(
    rate: Array, weights: list[Array], gradients: list[Array], signal: Array | None = None
) -> tuple[Array, list[Array]]:
    """A flag, and the new weights."""
    if signal is not None and not signal.item():
        return np.array([False]), weights
    pairs = zip(weights, gradients, strict=True)
    return np.array([True]), [like(wide(w) - rate.item() * wide(gradient), w) for w, gradient in pairs]


def adamw_optimizer(
    rate: Array,
    step: Array,
    weights: list[Array],
    gradients: list[Array],
    means: list[Array],
    squares: list[Array],
    signal: Array | None = None,
    alpha: float = 0.9,
    beta: float = 0.999,
    epsilon: float = 1e-8,
    weight_decay: float = 1e-2,
    correct_bias: int = 1,
    adam_mode: int = 0,
) -> tuple[Any, ...]:
    """A flag, and the new weights, first moments and second moments. The first step is number 1."""
    if signal is not None and not signal.item():
        return np.array([False]), weights, means, squares
    alpha, beta, decay = float(alpha), float(beta), 1 - rate.item() * float(weight_decay)
    mean_bias, square_bias = (1 - alpha ** step.item(), 1 - beta ** step.item()) if correct_bias else (1, 1)
    step_size, updated = rate.item() / mean_bias, []
    for weight, gradient, first, second in zip(weights, gradients, means, squares, strict=True):
        mean = alpha * wide(first) + (1 - alpha) * wide(gradient)
        square = beta * wide(second) + (1 - beta) * wide(gradient) ** 2
        if adam_mode == 0:
            # PyTorch's: decay first, and epsilon beside the corrected second moment.
            new = wide(weight) * decay - step_size * mean / (np.sqrt(square / square_bias) + epsilon)
        else:
            # Hugging Face's: decay last, and epsilon beside the uncorrected one.
            new = (wide(weight) - step_size * square_bias**0.5 * mean / (np.sqrt(square) + epsilon)) * decay
        updated.append((like(new, weight), like(mean, first), like(square, second)))
    return np.array([True]), *([values[index] for values in updated] for index in range(3))
