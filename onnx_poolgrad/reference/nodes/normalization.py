"""Batch, layer and RMS normalisation, and Dropout."""

from __future__ import annotations

from typing import Any

import numpy as np
from onnx import TensorProto, helper

from onnx_poolgrad.errors import UnsupportedError
from onnx_poolgrad.reference.arrays import Array, Shape, along, like, wide
from onnx_poolgrad.reference.nodes.arithmetic import unbroadcast


def batch_normalization(
    x: Array, scale: Array, b: Array, mean: Array, var: Array, *, opset: int, output_count: int, **given: Any
) -> tuple[Array, ...]:
    if not given.get("spatial", 1):
        raise UnsupportedError("BatchNormalization: spatial=0 is not supported")
    # Before opset 14 only the outputs tell the mode.
    if given.get("training_mode") if opset >= 14 else output_count > 1:
        return batch_norm_internal(x, scale, b, mean, var, **given)
    inv_std = (wide(var) + given.get("epsilon", 1e-5)) ** -0.5
    return _normalize_channels(x, scale, b, wide(mean), inv_std), mean, var


def batch_norm_internal(
    x: Array, scale: Array, b: Array, mean: Array, var: Array, **given: Any
) -> tuple[Array, ...]:
    """Y, the two running statistics, and the batch's mean and inverse standard deviation."""
    momentum, others = float(given.get("momentum", 0.9)), (0, *range(2, x.ndim))
    batch_mean, batch_var = wide(x).mean(axis=others), wide(x).var(axis=others)
    inv_std = (batch_var + given.get("epsilon", 1e-5)) ** -0.5
    return (
        _normalize_channels(x, scale, b, batch_mean, inv_std),
        like(momentum * wide(mean) + (1 - momentum) * batch_mean, mean),
        like(momentum * wide(var) + (1 - momentum) * batch_var, var),
        like(batch_mean, mean),
        like(inv_std, var),
    )


def batch_normalization_grad(
    dy: Array, x: Array, scale: Array, mean: Array, inv_std: Array, **_: Any
) -> tuple[Array, ...]:
    """dX, dScale and dB."""
    per_channel = (along(1, x.ndim, values) for values in (scale, mean, inv_std))
    dx, d_scale, d_b = _normalization_grad((0, *range(2, x.ndim)), dy, x, *per_channel)
    return dx, d_scale.reshape(scale.shape), d_b.reshape(scale.shape)


def layer_normalization(
    x: Array,
    scale: Array,
    b: Array | None = None,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = TensorProto.FLOAT,
) -> tuple[Array, ...]:
    """Y, the mean and the inverse standard deviation."""
    axes = tuple(range(axis % x.ndim, x.ndim))
    mean = wide(x).mean(axis=axes, keepdims=True)
    inv_std = (wide(x).var(axis=axes, keepdims=True) + epsilon) ** -0.5
    y = (wide(x) - mean) * inv_std * wide(scale) + (0 if b is None else wide(b))
    stash = helper.tensor_dtype_to_np_dtype(stash_type)
    return like(y, x), mean.astype(stash), inv_std.astype(stash)


def layer_normalization_grad(
    dy: Array, x: Array, scale: Array, mean: Array, inv_std: Array, axis: int = -1, **_: Any
) -> tuple[Array, ...]:
    """dX, dScale and dB."""
    return _normalization_grad(tuple(range(axis % x.ndim, x.ndim)), dy, x, scale, mean, inv_std)


def invertible_layer_normalization_grad(
    dy: Array, y: Array, scale: Array, b: Array, inv_std: Array, **given: Any
) -> tuple[Array, ...]:
    centred = (wide(y) - wide(b)) / wide(scale) / wide(inv_std)
    dx, *others = layer_normalization_grad(dy, centred, scale, np.zeros(()), inv_std, **given)
    return like(dx, y), *others


def simplified_layer_normalization(
    x: Array, scale: Array, axis: int = -1, epsilon: float = 1e-5, **_: Any
) -> tuple[Array, Array]:
    """Y, and the inverse of the root mean square."""
    inverse = ((wide(x) ** 2).mean(tuple(range(axis % x.ndim, x.ndim)), keepdims=True) + epsilon) ** -0.5
    return like(wide(x) * inverse * wide(scale), scale), inverse.astype(np.result_type(x.dtype, np.float32))


def simplified_layer_normalization_grad(
    dy: Array, x: Array, scale: Array, inverse: Array, axis: int = -1, **_: Any
) -> tuple[Array, Array]:
    unit, scaled = wide(x) * wide(inverse), wide(dy) * wide(scale)
    overlap = (scaled * unit).mean(tuple(range(axis % x.ndim, x.ndim)), keepdims=True)
    return like((scaled - unit * overlap) * wide(inverse), x), unbroadcast(wide(dy) * unit, scale)


def dropout(
    x: Array, ratio: Any = None, training_mode: Array | None = None, seed: int | None = None, **_: Any
) -> tuple[Array, Array]:
    """Y and the mask. The random draw is NumPy's, so no engine gives the same mask."""
    rate = _dropout_rate(ratio, training_mode)
    mask = np.random.RandomState(seed).uniform(0, 1, x.shape) >= rate if rate else np.ones(x.shape, bool)
    return dropout_grad(x, mask, ratio, training_mode), mask


def dropout_grad(
    dy: Array, mask: Array, ratio: Any = None, training_mode: Array | None = None, **_: Any
) -> Array:
    rate = _dropout_rate(ratio, training_mode)
    return like(np.where(mask, wide(dy) / (1 - rate), 0), dy) if rate else dy


def _dropout_rate(ratio: Any, training_mode: Array | None) -> float:
    if training_mode is None or not training_mode.item():
        return 0.0
    return 0.5 if ratio is None else float(wide(ratio).item())


def _normalize_channels(x: Array, scale: Array, b: Array, mean: Array, inv_std: Array) -> Array:
    centred = wide(x) - along(1, x.ndim, mean)
    return like(centred * along(1, x.ndim, inv_std * wide(scale)) + along(1, x.ndim, wide(b)), x)


def _normalization_grad(
    axes: Shape, dy: Array, x: Array, scale: Array, mean: Array, inv_std: Array
) -> tuple[Array, ...]:
    """For Y = (X - mean) * inv_std * scale + B, with both statistics taken from X over `axes`."""
    gradient, normalized = wide(dy), (wide(x) - wide(mean)) * wide(inv_std)
    scaled = gradient * wide(scale)
    through_mean = scaled.mean(axis=axes, keepdims=True)
    through_variance = normalized * (scaled * normalized).mean(axis=axes, keepdims=True)
    dx = (scaled - through_mean - through_variance) * wide(inv_std)
    return like(dx, x), unbroadcast(gradient * normalized, scale), unbroadcast(gradient, scale)
