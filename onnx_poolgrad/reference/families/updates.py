"""Our optimizer steps."""

from __future__ import annotations

from typing import Any

import numpy as np

from onnx_poolgrad.reference.arrays import Array, is_absent, like, wide


def adamw_update(*inputs: Array, **_: Any) -> tuple[Array, ...]:
    w, dw, mean, square, mean_rate, square_rate, retained, step_size, eps = map(wide, inputs)
    mean, square = mean + mean_rate * (dw - mean), square + square_rate * (dw**2 - square)
    moved = retained * w - step_size * mean / (np.sqrt(square) + eps)
    return tuple(like(result, inputs[0]) for result in (moved, mean, square))


def sgd_update(*inputs: Array, **_: Any) -> tuple[Array, ...]:
    w, dw, velocity, rate, momentum, decay = map(wide, inputs)
    direction = dw + decay * w
    if not is_absent(velocity):
        direction = velocity = direction + momentum * velocity
    return like(w - rate * direction, inputs[0]), like(velocity, inputs[0])


def l2_norm(x: Array, **_: Any) -> Array:
    return like(np.sqrt(np.sum(wide(x) ** 2)).reshape(1), x)


FUNCTIONS = {"AdamWUpdate": adamw_update, "SgdUpdate": sgd_update, "L2Norm": l2_norm}
