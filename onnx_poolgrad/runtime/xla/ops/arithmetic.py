"""ONNX's element-wise operators and reductions."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import onnx_ir as ir
from jax import lax

from onnx_poolgrad.errors import UnsupportedError
from onnx_poolgrad.graph.domains import DOMAIN, MICROSOFT
from onnx_poolgrad.runtime.xla.ops.table import Scope, Tensor, known, register, where


def _divide(x: Tensor, y: Tensor) -> Tensor:
    return lax.div(*jnp.broadcast_arrays(x, y))


def _by_integers(scope: Scope, divisor: Tensor) -> bool:
    if is_integer := jnp.issubdtype(divisor.dtype, jnp.integer):
        scope.fail_if((divisor == 0).any(), "divides an integer by zero")
    return bool(is_integer)


def _rounds(node: ir.Node) -> bool:
    is_truncated = node.op_type == "Cast" and ir.DataType(node.attributes["to"].as_int()).is_integer()
    return is_truncated or node.op_type in ("Ceil", "Floor", "Round")


def _div(x: Tensor, y: Tensor, *, scope: Scope) -> Tensor:
    if _by_integers(scope, y) or not any(map(_rounds, scope.node.outputs[0].consumers())):
        return _divide(x, y)
    return exact_quotient(x, y, scope)


def exact_quotient(x: Tensor, y: Tensor, scope: Scope) -> Tensor:
    """For one that will be rounded. XLA would multiply by a reciprocal, and 41 / 41 would be less than 1."""
    if scope.platform == "cpu":
        return lax.div(*lax.optimization_barrier(jnp.broadcast_arrays(x, y)))
    quotient = _divide(x, y)  # Even a GPU's own division may be two bits off.
    half = jnp.rint(quotient * 2) / 2
    return where(half * y == x, half, quotient)


def _mod(x: Tensor, y: Tensor, *, fmod: int = 0, scope: Scope) -> Tensor:
    _by_integers(scope, y)
    return (jnp.fmod if fmod else jnp.mod)(x, y)


def _power(x: Tensor, exponent: Tensor) -> Tensor:
    if isinstance(exponent, np.ndarray) and exponent.size == 1 and exponent.item() in range(5):
        shape = np.broadcast_shapes(x.shape, exponent.shape)
        return jnp.broadcast_to(lax.integer_pow(x, int(exponent.item())), shape)
    is_real = jnp.issubdtype(x.dtype, jnp.floating)
    return jnp.power(x, exponent.astype(x.dtype) if is_real else exponent).astype(x.dtype)


def _clip(x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    x = x if low is None else jnp.maximum(x, low)
    return x if high is None else jnp.minimum(x, high)


def _cast(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    dtype = ir.DataType(to)
    if dtype == ir.DataType.FLOAT8E8M0:
        raise UnsupportedError("it has no rounding to float8e8m0")
    if dtype.is_floating_point() and dtype.bitwidth <= 8 and (saturate or dtype.bitwidth < 8):
        x = _clip(x.astype(np.float32), np.float32(dtype.min), np.float32(dtype.max))
    elif dtype.is_integer() and dtype.bitwidth < 8 and jnp.issubdtype(x.dtype, jnp.floating):
        x = jnp.rint(x).astype(np.int32)  # as onnxruntime does for these types alone
    return jnp.asarray(x).astype(dtype.numpy())


def _fourier(
    x: Tensor,
    length: Tensor = None,
    along: Tensor = None,
    *,
    axis: int | None = None,
    inverse: int = 0,
    onesided: int = 0,
    scope: Scope,
) -> Tensor:
    """The last axis holds a number's real part, and its imaginary part if it has one."""
    axis = (
        known(along)[0] if along is not None else axis if axis is not None else 1 if scope.opset < 20 else -2
    )
    axis, count = axis % x.ndim, None if length is None else known(length)[0]
    numbers = lax.complex(x[..., 0], x[..., 1] if x.shape[-1] == 2 else jnp.zeros_like(x[..., 0]))
    if inverse and onesided:
        return jnp.fft.irfft(numbers, count, axis)[..., None]
    y = (jnp.fft.ifft if inverse else jnp.fft.fft)(numbers, count, axis)
    y = lax.slice_in_dim(y, 0, y.shape[axis] // 2 + 1, axis=axis) if onesided else y
    return jnp.stack([y.real, y.imag], -1)


def softplus(x: Tensor) -> Tensor:
    return where(x > 0, x + jnp.log1p(jnp.exp(-jnp.abs(x))), jnp.log1p(jnp.exp(jnp.minimum(x, 1))))


def log_softmax(x: Tensor, *, axis: int = -1) -> Tensor:
    shifted = x - lax.stop_gradient(_largest(x, axis, keepdims=True))
    return shifted - jnp.log(jnp.exp(shifted).sum(axis, keepdims=True))


def _softmax(x: Tensor, *, axis: int = -1) -> Tensor:
    powers = jnp.exp(x - _largest(x, axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


def _bound(dtype: Any, is_upper: bool) -> Any:
    if jnp.issubdtype(dtype, jnp.integer):
        return np.array(np.iinfo(dtype).max if is_upper else np.iinfo(dtype).min, dtype)
    return np.array(is_upper if dtype == np.bool_ else np.inf if is_upper else -np.inf, dtype)


def _largest(x: Tensor, axis: Any, keepdims: bool) -> Tensor:
    return jnp.max(x, axis, keepdims=keepdims, initial=None if x.size else _bound(x.dtype, False))


def _least(x: Tensor, axis: Any, keepdims: bool) -> Tensor:
    return jnp.min(x, axis, keepdims=keepdims, initial=None if x.size else _bound(x.dtype, True))


def _mean(x: Tensor, axis: tuple[int, ...], keepdims: bool) -> Tensor:
    count = np.array(np.prod([x.shape[each] for each in axis]), x.dtype)
    return _divide(jnp.sum(x, axis, x.dtype, keepdims=keepdims), count)


def _log_sum_exp(x: Tensor, axis: tuple[int, ...], keepdims: bool) -> Tensor:
    top = _largest(x, axis, keepdims=True)
    top = where(jnp.isfinite(top), top, 0)
    total = jnp.log(jnp.exp(x - top).sum(axis, keepdims=True)) + top
    return total if keepdims else total.squeeze(axis)


def _reduction(reduce: Callable[..., Tensor], before: Any = jnp.asarray, after: Any = jnp.asarray) -> Any:
    def apply(x: Tensor, axes: Any = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Tensor:
        listed = () if axes is None else tuple(known(axes))
        listed = listed if listed or noop_with_empty_axes else tuple(range(x.ndim))
        return after(reduce(before(x), listed, keepdims=bool(keepdims))).astype(x.dtype)

    return apply


def _place_of(find: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def apply(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
        places = find(jnp.flip(x, axis) if select_last_index else x, axis, keepdims=bool(keepdims))
        return x.shape[axis] - 1 - places if select_last_index else places

    return apply


def _running(accumulate: Callable[..., Tensor], neutral: int) -> Callable[..., Tensor]:
    def apply(x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
        along = known(axis)[0] % x.ndim
        if exclusive and x.size:
            shift = [(0, 0, 0)] * x.ndim
            shift[along] = (-1, 1, 0) if reverse else (1, -1, 0)
            x = lax.pad(x, np.array(neutral, x.dtype), shift)
        return accumulate(x, along, reverse=bool(reverse))

    return apply


def _top_k(x: Tensor, k: Tensor, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> Tensor:
    order = jnp.argsort(x, axis, stable=True, descending=bool(largest))
    order = lax.slice_in_dim(order, 0, known(k)[0], axis=axis % x.ndim)
    return jnp.take_along_axis(x, order, axis, mode="clip"), order


def _winners(x: Tensor, best: Tensor, *, largest: int) -> Tensor:
    """The items that equal the best. The one that a search finds is among them, whatever its last bits."""
    sizes = (1,) * (x.ndim - best.ndim) + best.shape
    axes = [axis for axis, size in enumerate(sizes) if size == 1]
    if not x.size:
        return x == best
    moved = jnp.moveaxis(x, axes, range(len(axes)))
    rows = moved.reshape(-1, *moved.shape[len(axes) :])
    found = (lax.argmax if largest else lax.argmin)(rows, 0, np.int32)
    is_found = (lax.broadcasted_iota(np.int32, rows.shape, 0) == found).reshape(moved.shape)
    return lax.optimization_barrier((x == best) | jnp.moveaxis(is_found, range(len(axes)), axes))


def _hardmax(x: Tensor, *, axis: int = -1) -> Tensor:
    return jax.nn.one_hot(jnp.argmax(x, axis), x.shape[axis], dtype=x.dtype, axis=axis % x.ndim)


def _global_mean(x: Tensor) -> Tensor:
    return _mean(x, tuple(range(2, x.ndim)), keepdims=True)


def _folding(combine: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    return lambda *terms: functools.reduce(combine, terms)


def _plain(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Takes no attribute."""
    return lambda *inputs: function(*inputs)


_SAME_NAMES = (
    "Abs Ceil Cos Cosh Equal Exp Expm1 Floor Greater IsNaN Less Log Log1p Sign Sin Sinh Sqrt Tan Tanh"
)
_PLAIN = {
    name: getattr(jnp, name.lower()) for name in f"{_SAME_NAMES} Acos Acosh Asin Asinh Atan Atanh".split()
}
_PLAIN |= {
    "Add": jnp.add,
    "And": jnp.logical_and,
    "BitwiseAnd": jnp.bitwise_and,
    "BitwiseNot": jnp.bitwise_not,
    "BitwiseOr": jnp.bitwise_or,
    "BitwiseXor": jnp.bitwise_xor,
    "Det": jnp.linalg.det,
    "Erf": lax.erf,
    "GreaterOrEqual": jnp.greater_equal,
    "LessOrEqual": jnp.less_equal,
    "Mul": jnp.multiply,
    "Neg": jnp.negative,
    "Not": jnp.logical_not,
    "Or": jnp.logical_or,
    "Reciprocal": lax.reciprocal,
    "Round": jnp.rint,
    "Sigmoid": lax.logistic,
    "Sub": jnp.subtract,
    "Xor": jnp.logical_xor,
}

register(
    **{name: _plain(function) for name, function in _PLAIN.items()},
    ArgMax=_place_of(jnp.argmax),
    ArgMin=_place_of(jnp.argmin),
    BitShift=lambda x, y, *, direction: (jnp.left_shift if direction == "LEFT" else jnp.right_shift)(x, y),
    Cast=_cast,
    Clip=_clip,
    CumProd=_running(lax.cumprod, 1),
    CumSum=_running(lax.cumsum, 0),
    DFT=_fourier,
    Div=_div,
    Elu=lambda x, *, alpha=1.0: where(x < 0, alpha * jnp.expm1(x), x),
    GlobalAveragePool=_global_mean,
    GlobalMaxPool=lambda x: _largest(x, tuple(range(2, x.ndim)), keepdims=True),
    HardSigmoid=lambda x, *, alpha=0.2, beta=0.5: _clip(alpha * x + beta, 0, 1),
    Hardmax=_hardmax,
    LeakyRelu=lambda x, *, alpha=0.01: where(x < 0, alpha * x, x),
    LogSoftmax=log_softmax,
    Max=_folding(jnp.maximum),
    Min=_folding(jnp.minimum),
    Mod=_mod,
    PRelu=lambda x, slope: where(x < 0, slope * x, x),
    Pow=_power,
    ReduceL1=_reduction(jnp.sum, jnp.abs),
    ReduceL2=_reduction(jnp.sum, jnp.square, jnp.sqrt),
    ReduceLogSum=_reduction(jnp.sum, after=jnp.log),
    ReduceLogSumExp=_reduction(_log_sum_exp),
    ReduceMax=_reduction(_largest),
    ReduceMean=_reduction(_mean),
    ReduceMin=_reduction(_least),
    ReduceProd=_reduction(jnp.prod),
    ReduceSum=_reduction(jnp.sum),
    ReduceSumSquare=_reduction(jnp.sum, jnp.square),
    Relu=lambda x: jnp.maximum(x, 0),
    Softmax=_softmax,
    Softplus=softplus,
    Sum=_folding(jnp.add),
    ThresholdedRelu=lambda x, *, alpha=1.0: where(x > alpha, x, 0),
    TopK=_top_k,
    Where=where,
)
register(MICROSOFT, Inverse=_plain(jnp.linalg.inv))
register(DOMAIN, Winners=_winners)
