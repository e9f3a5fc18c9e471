"""Our convolutions, matrix products and resampling, by way of the reference's channels-first ones."""

from __future__ import annotations

from typing import Any

import numpy as np

from onnx_poolgrad.reference.arrays import Array, as_stored, channels_first, like, plus, wide
from onnx_poolgrad.reference.nodes.convolution import conv, conv_grad
from onnx_poolgrad.reference.nodes.resize import resize_grad


def convolution(x: Array, w: Array, addend: Array, channels_last: int = 1, **window: Any) -> Array:
    y = conv(wide(channels_first(x, channels_last)), w, **window)
    return like(plus(as_stored(y, channels_last), addend), x)


def convolution_input_grad(
    dy: Array, w: Array, x_shape: Array, addend: Array, channels_last: int = 1, **window: Any
) -> Array:
    dy, x = (channels_first(value, channels_last) for value in (dy, np.zeros(x_shape)))
    return like(plus(as_stored(conv_grad(dy, x, w, **window)[0], channels_last), addend), dy)


def convolution_weight_grad(
    dy: Array, x: Array, with_bias: int = 0, channels_last: int = 1, **window: Any
) -> tuple[Array, Array]:
    dy, x = channels_first(dy, channels_last), channels_first(like(x, dy), channels_last)
    w = np.zeros((dy.shape[1], x.shape[1] // window.get("group", 1), *window["kernel_shape"]), x.dtype)
    _, dw, db = conv_grad(dy, x, w, **window)
    return dw, db if with_bias else db[:0]


def matrix_product(x: Array, w: Array, addend: Array, transposed: int = 0, **_: Any) -> Array:
    return like(plus(wide(x) @ wide(w.T if transposed else w), addend), x)


def matrix_product_weight_grad(
    dy: Array, x: Array, transposed: int = 0, with_bias: int = 0, **_: Any
) -> tuple[Array, Array]:
    rows = list(range(x.ndim - 1))
    dw, db = np.tensordot(wide(x), wide(dy), (rows, rows)), wide(dy).sum(tuple(rows))
    return like(dw.T if transposed else dw, dy), like(db if with_bias else db[:0], dy)


FUNCTIONS = {
    "Convolution": convolution,
    "ConvolutionInputGrad": convolution_input_grad,
    "ConvolutionWeightGrad": convolution_weight_grad,
    "MatrixProduct": matrix_product,
    "MatrixProductWeightGrad": matrix_product_weight_grad,
    "ResamplingGrad": lambda dy, x_shape, *inputs, **given: resize_grad(
        dy, np.zeros(x_shape), *inputs, **given
    ),
}
