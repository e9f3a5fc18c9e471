"""The PyTorch functions, pools aside, that ORTModule's ATen nodes call."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from onnx_poolgrad.errors import UnsupportedError
from onnx_poolgrad.reference.arrays import Array, like, wide
from onnx_poolgrad.reference.families import normalization as fused
from onnx_poolgrad.reference.nodes import normalization, resize

DOMAIN = "org.pytorch.aten"


def aten(*inputs: Array | None, operator: str, **_: Any) -> Any:
    if operator not in _FUNCTIONS:
        raise UnsupportedError(f"the reference evaluator does not know ATen's {operator}")
    return _FUNCTIONS[operator](*inputs)


def _scattered(pick: Callable[[Array], Array], shape: Sequence[int], dy: Array) -> Array:
    """dX, where Y is the cells of X that `pick` takes."""
    cells = pick(np.arange(math.prod(shape)).reshape(shape))
    return like(np.bincount(cells.ravel(), wide(dy).ravel(), math.prod(shape)).reshape(shape), dy)


def _embedding_backward(
    dy: Array, rows: Array, count: Array, padding: Array, is_scaled: Array, *_: Any
) -> Array:
    dx = wide(_scattered(lambda cells: cells[rows], [count.item(), dy.shape[-1]], dy))
    if is_scaled.item():
        dx = dx / np.bincount(rows.ravel(), minlength=len(dx)).clip(min=1)[:, None]
    return like(np.where(np.arange(len(dx))[:, None] == padding.item(), 0, dx), dy)


def _diagonal(x: Array, *numbers: Array) -> Array:
    return np.diagonal(x, *(number.item() for number in numbers))


def _unfold(x: Array, axis: Array, size: Array, step: Array) -> Array:
    windows = np.lib.stride_tricks.sliding_window_view(x, size.item(), axis.item())
    return np.take(
        windows, range(0, x.shape[axis.item()] - size.item() + 1, step.item()), axis.item() % x.ndim
    )


def _view_backward(view: Callable[..., Array], dy: Array, shape: Array, *settings: Array) -> Array:
    return _scattered(lambda cells: view(cells, *settings), shape.tolist(), dy)


def _argmax(x: Array, axis: Array | None = None, keeps: Array | None = None) -> Array:
    places = np.argmax(x, keepdims=bool(keeps), axis=None if axis is None else int(axis))
    return np.asarray(places, np.int64)


def _extreme(
    sign: int, x: Array, axis: Array | None = None, keeps: Array | None = None
) -> tuple[Array, Array]:
    values = (sign * wide(x)).max(None if axis is None else axis.item(), keepdims=bool(keeps))
    return like(sign * values, x), _argmax(sign * wide(x), axis, keeps)


def _selected_backward(dy: Array, axis: Array, places: Array, shape: Array, keeps: Array) -> Array:
    places = places if keeps else np.expand_dims(places, axis.item())
    return _scattered(lambda cells: np.take_along_axis(cells, places, axis.item()), shape.tolist(), dy)


def _group_norm(x: Array, scale: Array, bias: Array, *settings: Array) -> tuple[Array, ...]:
    groups, epsilon = (value.item() for value in settings[3:5])
    grouping = {"over": "group", "groups": groups, "channels_last": 0}
    return fused.normalization(x, scale, bias, *[np.zeros(0)] * 3, epsilon=epsilon, **grouping)[:3]


def _group_norm_backward(dy: Array, x: Array, mean: Array, inverse: Array, scale: Array, *_: Any) -> Any:
    shape = (*mean.shape, len(scale) // mean.shape[1], math.prod(x.shape[2:]))
    mean, inverse = mean[..., None, None], inverse[..., None, None]
    dx, d_scale, d_bias = normalization.layer_normalization_grad(
        dy.reshape(shape), x.reshape(shape), scale.reshape(*shape[1:3], 1), mean, inverse, axis=2
    )
    return dx.reshape(x.shape), d_scale.ravel(), d_bias.ravel()


def _output_sizes(x: Array, sizes: Array | None, factors: Array | None) -> list[int]:
    if sizes is None and factors is not None:
        sizes = wide(x.shape[2:]) * wide(factors)
    return [int(size) for size in np.asarray(sizes)]


def _nearest(x: Array, sizes: Array | None, factors: Array | None = None) -> Array:
    for axis, size in enumerate(_output_sizes(x, sizes, factors), 2):
        ratio = np.float32(x.shape[axis] / size if factors is None else 1 / factors[axis - 2])
        x = np.take(x, (np.arange(size, dtype=np.float32) * ratio).astype(int), axis, mode="clip")
    return x


def _nearest_backward(dy: Array, sizes: Array, shape: Array) -> Array:
    return _scattered(lambda cells: _nearest(cells, sizes), shape.tolist(), dy)


def _cubic(aligns: Array) -> dict[str, Any]:
    return {"mode": "cubic", "coordinate_transformation_mode": "align_corners" if aligns else "half_pixel"}


def _bicubic(x: Array, sizes: Array | None, aligns: Array, factors: Array | None = None) -> Array:
    whole = np.array([*x.shape[:2], *_output_sizes(x, sizes, factors)])
    return resize.resize(x, None, None, whole, opset=13, **_cubic(aligns))


def _bicubic_backward(dy: Array, sizes: Array, shape: Array, aligns: Array) -> Array:
    return resize.resize_grad(dy, np.zeros(shape.tolist(), dy.dtype), **_cubic(aligns))


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "argmax": _argmax,
    "bitwise_or": np.bitwise_or,
    "diagonal": _diagonal,
    "diagonal_backward": partial(_view_backward, _diagonal),
    "embedding": lambda table, rows, *_: table[rows],
    "embedding_backward": _embedding_backward,
    "max": partial(_extreme, 1),
    "min": partial(_extreme, -1),
    "native_group_norm": _group_norm,
    "native_group_norm_backward": _group_norm_backward,
    "numpy_T": np.transpose,
    "unfold": _unfold,
    "unfold_backward": partial(_view_backward, _unfold),
    "upsample_bicubic2d": _bicubic,
    "upsample_bicubic2d_backward": _bicubic_backward,
    "value_selecting_reduction_backward": _selected_backward,
    **{f"upsample_nearest{rank}d": _nearest for rank in (1, 2, 3)},
    **{f"upsample_nearest{rank}d_backward": _nearest_backward for rank in (1, 2, 3)},
}
