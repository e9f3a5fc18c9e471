"""Products, sums and broadcasting. NumPy would sum the half types in their own precision."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from onnx_poolgrad.errors import GeometryError
from onnx_poolgrad.reference.arrays import FLOAT_TYPES, Array, like, wide


def matmul(a: Array, b: Array) -> Array:
    return like(_exact(a) @ _exact(b), a)


def fused_matmul(a: Array, b: Array, alpha: float = 1.0, **flags: int) -> Array:
    def operand(x: Array, name: str) -> Array:
        if flags.get(f"transBatch{name}"):
            x = np.moveaxis(x, 0, -2)
        return _exact(x.swapaxes(-1, -2) if flags.get(f"trans{name}") and x.ndim > 1 else x)

    return like(operand(a, "A") @ operand(b, "B") * alpha, a)


def gemm(
    a: Array, b: Array, c: Array | None = None, alpha: float = 1.0, beta: float = 1.0, **flags: int
) -> Array:
    left = a.swapaxes(-1, -2) if flags.get("transA") and a.ndim > 1 else a
    product = _exact(left) @ _exact(b.T if flags.get("transB") else b) * alpha
    if c is not None and beta:
        product = product + np.broadcast_to(_exact(c), product.shape) * beta
    return like(product, a)


def reduce_sum(
    x: Array, axes: Any = None, keepdims: int = 1, noop_with_empty_axes: int = 0, how: Any = np.sum
) -> Array:
    listed = () if axes is None else tuple(np.ravel(axes).tolist())
    if noop_with_empty_axes and not listed:
        return x
    return like(how(_exact(x), axis=listed or None, keepdims=bool(keepdims)), x)


reduce_mean, reduce_sum_training = partial(reduce_sum, how=np.mean), reduce_sum


def scale(x: Array, factor: Array, scale_down: int = 0) -> Array:
    value = wide(factor).reshape(())
    return like(wide(x) / value if scale_down else wide(x) * value, x)


def div_grad(dy: Array, a: Array, b: Array) -> tuple[Array, Array]:
    da = wide(dy) / wide(b)
    return unbroadcast(da, a), unbroadcast(-da * wide(a) / wide(b), b)


def broadcast_gradient_args(a_shape: Array, b_shape: Array) -> tuple[Array, ...]:
    """For each operand, the axes of the result that its gradient is summed over, last first."""
    shapes = a_shape.tolist(), b_shape.tolist()
    try:
        result = np.broadcast_shapes(*shapes)
    except ValueError:
        raise GeometryError(f"BroadcastGradientArgs: {shapes[0]} and {shapes[1]} do not broadcast") from None

    def summed_axes(shape: list[int]) -> Array:
        aligned = [None] * (len(result) - len(shape)) + [*shape]
        return np.array([i for i in reversed(range(len(result))) if aligned[i] != result[i]], np.int64)

    return tuple(summed_axes(shape) for shape in shapes)


def unbroadcast(gradient: Array, operand: Array) -> Array:
    """Sums the gradient of a broadcast result back to an operand's shape and type."""
    aligned = (1,) * (gradient.ndim - operand.ndim) + operand.shape
    axes = tuple(axis for axis, size in enumerate(aligned) if size == 1)
    return like(np.sum(gradient, axis=axes).reshape(operand.shape), operand)


def _exact(x: Array) -> Array:
    """Floats as float64; integers stay, as float64 cannot hold them all."""
    return wide(x) if x.dtype in FLOAT_TYPES else x


def scaled_sum(*terms: Array, **scales: float) -> Array:
    return like(sum(wide(x) * float(scales[f"scale_{index}"]) for index, x in enumerate(terms)), terms[0])


def batch_scale(x: Array, **scales: float) -> tuple[Array, ...]:
    return tuple(like(wide(x) * float(scales[name]), x) for name in sorted(scales))


def reduce_all_l2(*parts: Array) -> Array:
    return like(np.sqrt(sum((wide(x) ** 2).sum() for x in parts)), parts[0])


def fake_quant(
    x: Array, scale: Array, zero: Array, quant_min: int = 0, quant_max: int = 255
) -> tuple[Array, Array]:
    """Y, and where X is inside the range. The division is in X's type, as it decides the rounding."""
    level = wide(np.rint(x / scale.reshape(()))) + zero.item()
    y = (level.clip(quant_min, quant_max) - zero.item()) * scale.item()
    return like(y, x), (quant_min <= level) & (level <= quant_max)


def fake_quant_grad(dy: Array, is_inside: Array) -> Array:
    return like(np.where(is_inside, dy, 0), dy)
