"""Matrix products and convolutions. Their sums are at least float32, and float32 is never TF32."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from onnx_poolgrad.graph.domains import DOMAIN
from onnx_poolgrad.graph.window import Window
from onnx_poolgrad.runtime.xla.ops.table import (
    ABSENT,
    NARROW,
    Scope,
    Tensor,
    apart,
    is_given,
    known,
    leading,
    plus,
    register,
    wide,
    wide_type,
)

_FEW_COLUMNS = 32
"""A product this thin is mostly a head, whose digits the loss needs, or an adapter."""


def operands(is_narrow: bool, *tensors: Tensor) -> list[Tensor]:
    dtype = jnp.result_type(*tensors)
    return [x.astype(NARROW if is_narrow and dtype == np.float32 else dtype) for x in tensors]


def _precision(x: Tensor) -> lax.Precision | None:
    return lax.Precision.HIGHEST if x.dtype == np.float32 else None


def multiply(
    function: Callable[..., Tensor], is_narrow: bool, *tensors: Tensor, is_wide: bool = False
) -> Tensor:
    """`function` is a product of jax.numpy."""
    first, *others = operands(is_narrow, *tensors)
    result = wide_type(first.dtype) if is_wide else first.dtype
    return function(first, *others, precision=_precision(first), preferred_element_type=result)


def _is_narrow(scope: Scope, *tensors: Tensor) -> bool:
    """A product of two wide values that is no layer, as of positions and frequencies, needs its digits."""
    return scope.is_mixed and any(x.dtype == NARROW for x in tensors)


def _matrix_product(
    x: Tensor, w: Tensor, addend: Tensor, *, transposed: int = 0, scope: Scope, **_: Any
) -> Tensor:
    product = functools.partial(jnp.tensordot, axes=((x.ndim - 1,), (int(bool(transposed)),)))
    is_thin = w.shape[not transposed] <= _FEW_COLUMNS
    return plus(multiply(product, scope.is_mixed, x, w, is_wide=is_thin), addend)


def _bias_gradient(dy: Tensor, with_bias: int) -> Tensor:
    return wide(dy).sum(leading(dy)) if with_bias else ABSENT


def _matrix_product_weight_grad(
    dy: Tensor, x: Tensor, *, transposed: int = 0, with_bias: int = 0, scope: Scope, **_: Any
) -> tuple[Tensor, Tensor]:
    product = functools.partial(jnp.tensordot, axes=(leading(x), leading(x)))
    dw = multiply(product, scope.is_mixed, *((dy, x) if transposed else (x, dy)), is_wide=True)
    return dw, _bias_gradient(dy, with_bias)


def _gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    scope: Scope,
    **flips: int,
) -> Tensor:
    a, b = (x.swapaxes(-1, -2) if flips.get(name) else x for x, name in ((a, "transA"), (b, "transB")))
    y = multiply(jnp.matmul, _is_narrow(scope, a, b), a, b, is_wide=True)
    y = y if alpha == 1 else alpha * y
    return y if c is None or not beta else y + (wide(c) if beta == 1 else beta * wide(c))


def _einsum(*tensors: Tensor, equation: str, scope: Scope) -> Tensor:
    return multiply(functools.partial(jnp.einsum, equation), _is_narrow(scope, *tensors), *tensors)


def _convolve(x: Tensor, w: Tensor, given: dict[str, Any], is_last: bool) -> Tensor:
    window = Window.from_attributes({**given, "kernel_shape": w.shape[2:]}, "the convolution")
    cells = "DHW"[-window.rank :]
    sizes, layout = (x.shape[1:-1], f"N{cells}C") if is_last else (x.shape[2:], f"NC{cells}")
    pads = [(axis.pad_begin, axis.pad_end) for axis in window.axes(sizes, "the convolution")]
    numbers, groups = (layout, f"OI{cells}", layout), given.get("group", 1)
    return lax.conv_general_dilated(
        x, w, window.strides, pads, None, window.dilations, numbers, groups, precision=_precision(x)
    )


def _transposed(function: Callable[[Tensor], Tensor], shape: Sequence[int], dy: Tensor) -> Tensor:
    return jax.linear_transpose(function, jax.ShapeDtypeStruct(tuple(shape), dy.dtype))(dy)[0]


def _is_dense(given: dict[str, Any]) -> bool:
    """Then it is a matrix product, whose weights XLA need not turn to cuDNN's layout."""
    is_plain = given.get("channels_last", 1) and given.get("group", 1) == 1
    return bool(is_plain) and "kernel_shape" in given and Window.from_attributes(given).is_pointwise


def _convolution(x: Tensor, w: Tensor, addend: Tensor, *, scope: Scope, **given: Any) -> Tensor:
    x, w = operands(scope.is_mixed, x, w)
    if _is_dense(given):
        return plus(multiply(jnp.matmul, False, x, w.reshape(w.shape[:2]).T), addend)
    return plus(_convolve(x, w, given, bool(given.get("channels_last", 1))), addend)


def _convolution_input_grad(
    dy: Tensor, w: Tensor, x_shape: Tensor, addend: Tensor, *, scope: Scope, **given: Any
) -> Tensor:
    (dy, w), is_last = operands(scope.is_mixed, dy, w), bool(given.get("channels_last", 1))
    if _is_dense(given):
        return plus(multiply(jnp.matmul, False, dy, w.reshape(w.shape[:2])), addend)
    return plus(_transposed(lambda x: _convolve(x, w, given, is_last), known(x_shape), dy), addend)


def _convolution_weight_grad(
    dy: Tensor, x: Tensor, *, with_bias: int = 0, scope: Scope, **given: Any
) -> tuple[Tensor, Tensor]:
    if not given.get("channels_last", 1):
        dy, x = jnp.moveaxis(dy, 1, -1), jnp.moveaxis(x, 1, -1)
    shape = dy.shape[-1], x.shape[-1] // given.get("group", 1), *given["kernel_shape"]
    if _is_dense(given):
        dw, db = _matrix_product_weight_grad(dy, x, transposed=1, with_bias=with_bias, scope=scope)
        return dw.reshape(shape), db
    db, (dy, x) = _bias_gradient(dy, with_bias), operands(scope.is_mixed, dy, x)
    axes = Window.from_attributes(given).axes(x.shape[1:-1], "the convolution")
    if all(axis.output <= axis.kernel for axis in axes):
        # XLA takes that for a forward pass, which is far slower with groups. More rows of zeros tell it.
        more, zero = axes[0].kernel + 1 - axes[0].output, np.zeros((), x.dtype)
        dy, x = (
            lax.pad(z, zero, [(0, count * (axis == 1), 0) for axis in range(z.ndim)])
            for z, count in ((dy, more), (x, more * axes[0].stride))
        )
    dw = _transposed(lambda w: _convolve(x, w, given, is_last=True), shape, dy)
    # Else XLA would turn the weight and its moments to cuDNN's layout and back, for the update.
    return apart(dw.ravel())[0].reshape(shape), db


def _with_bias(y: Tensor, bias: Tensor | None) -> Tensor:
    return plus(y, bias.reshape(-1, *[1] * (y.ndim - 2))) if is_given(bias) and bias is not None else y


def _conv(x: Tensor, w: Tensor, bias: Tensor | None = None, *, scope: Scope, **given: Any) -> Tensor:
    x, w = operands(scope.is_mixed, x, w)
    return _with_bias(_convolve(x, w, given, is_last=False), bias)


def _conv_transpose(
    x: Tensor, w: Tensor, bias: Tensor | None = None, *, scope: Scope, **given: Any
) -> Tensor:
    """Its pads cut the whole result."""
    mode, wanted = given.pop("auto_pad", "NOTSET"), given.get("output_shape")
    window, (x, w) = (
        Window.from_attributes({**given, "kernel_shape": w.shape[2:]}),
        operands(scope.is_mixed, x, w),
    )
    sizes = [
        (size - 1) * s + e for size, s, e in zip(x.shape[2:], window.strides, window.extents, strict=True)
    ]
    whole, unpadded = (len(x), w.shape[1] * given.get("group", 1), *sizes), {**given, "pads": None}
    y = _transposed(lambda y: _convolve(y, w, unpadded, is_last=False), whole, x)
    more = given.get("output_padding", [0] * window.rank)
    margins = [(-window.pads[i], more[i] - window.pads[i + window.rank], 0) for i in range(window.rank)]
    for i in range(window.rank) if wanted or mode.startswith("SAME") else ():
        stretched = x.shape[2 + i] * window.strides[i]
        size = wanted[i - window.rank] if wanted else min(stretched, sizes[i] + more[i])
        begin = (max(0, sizes[i] + more[i] - size) + (mode != "SAME_UPPER")) // 2
        margins[i] = -begin, size - sizes[i] + begin, 0
    return _with_bias(lax.pad(y, np.zeros((), y.dtype), [(0, 0, 0)] * 2 + margins), bias)


register(
    takes_halves=True,
    Conv=_conv,
    ConvTranspose=_conv_transpose,
    Einsum=_einsum,
    Gemm=_gemm,
    MatMul=lambda a, b, *, scope: multiply(jnp.matmul, _is_narrow(scope, a, b), a, b),
)
register(
    DOMAIN,
    takes_halves=True,
    Convolution=_convolution,
    ConvolutionInputGrad=_convolution_input_grad,
    ConvolutionWeightGrad=_convolution_weight_grad,
    MatrixProduct=_matrix_product,
    MatrixProductWeightGrad=_matrix_product_weight_grad,
)
