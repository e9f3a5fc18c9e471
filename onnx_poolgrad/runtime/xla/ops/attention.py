"""Our attention. In 16 bits on a GPU it is cuDNN's kernel, unless it has dropout, a cap or a bias.

cuDNN draws masks of its own, which no other back end could repeat.
"""

from __future__ import annotations

import contextlib
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from onnx_poolgrad.graph.domains import DOMAIN
from onnx_poolgrad.runtime.xla.ops.products import multiply, operands
from onnx_poolgrad.runtime.xla.ops.table import ABSENT, Scope, Tensor, is_given, register, where, wide
from onnx_poolgrad.runtime.xla.ops.training import kept_cells

KERNELS = {"gpu": "cudnn"}
"""By platform, JAX's name for the fused kernel."""
_HIDES = -3e4
"""No score makes up for this, and float16 holds it."""
_SWALLOWS = -1e30
"""Any score rounds away beside a mask below this."""


def _is_hidden(queries: int, keys: int, given: dict[str, Any]) -> Tensor | None:
    ahead = lax.iota(np.int32, keys) - lax.iota(np.int32, queries)[:, None]
    reaches = (
        0 if given.get("causal") else given.get("right_window_size", -1),
        given.get("left_window_size", -1),
    )
    tests = [distance > reach for distance, reach in zip((ahead, -ahead), reaches, strict=True) if reach >= 0]
    return functools.reduce(jnp.logical_or, tests) if tests else None


def _spelt_out(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor, mask: Tensor, key: Tensor, given: dict[str, Any]
) -> Tensor:
    """On [batch, time, heads, width]."""
    (batch, queries, heads, width), (keys, groups) = q.shape, k.shape[1:3]
    q, shape = q.reshape(batch, queries, groups, heads // groups, width), (batch, heads, queries, keys)
    scores = wide(multiply(functools.partial(jnp.einsum, "bqghd,bkgd->bghqk"), False, q, k)).reshape(shape)
    scores = scores * given.get("scale", 1.0)
    if cap := given.get("softcap"):
        scores = cap * jnp.tanh(scores / cap)
    if is_given(bias):
        scores += (
            where(mask == 0, wide(bias), 0) if is_given(mask) and given.get("overwrites_bias") else wide(bias)
        )
    if is_given(mask):
        scores = where(mask == 0, scores, wide(mask)) if given.get("overwrites") else scores + wide(mask)
    if (is_hidden := _is_hidden(queries, keys, given)) is not None:
        scores = where(is_hidden, -np.inf, scores)
    weights = _softmax(scores, bool(given.get("plain_softmax")))
    if ratio := given.get("ratio"):
        weights = where(kept_cells(shape, key, ratio), weights * (1 / (1 - ratio)), 0)
    weights = weights.astype(v.dtype).reshape(batch, groups, heads // groups, queries, keys)
    y = multiply(functools.partial(jnp.einsum, "bghqk,bkgd->bqghd"), False, weights, v)
    return y.reshape(batch, queries, heads, v.shape[3])


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _softmax(scores: Tensor, is_plain: bool) -> Tensor:
    """A row that sees no key gives zeros, or NaN if it `is_plain`."""
    largest = scores.max(-1, keepdims=True, initial=np.array(-np.inf, scores.dtype))
    powers = jnp.exp(scores - where(largest == -np.inf, 0, largest))
    sums = powers.sum(-1, keepdims=True)
    return powers / (sums if is_plain else where(sums == 0, 1, sums))


@_softmax.defjvp
def _softmax_slope(is_plain: bool, scores: tuple[Tensor], changes: tuple[Tensor]) -> tuple[Tensor, Tensor]:
    weights = _softmax(scores[0], is_plain)
    return weights, weights * (changes[0] - (weights * changes[0]).sum(-1, keepdims=True))


def _on_even_lengths(q: Tensor, k: Tensor, v: Tensor, mask: Tensor = None, **settings: Any) -> Tensor:
    """JAX gives cuDNN no others. An image's patches and its class token are mostly odd."""
    (batch, queries), keys = q.shape[:2], k.shape[1]
    q, k, v = (
        lax.pad(x, np.zeros((), x.dtype), [(0, 0, 0), (0, x.shape[1] % 2, 0), (0, 0, 0), (0, 0, 0)])
        for x in (q, k, v)
    )
    if mask is not None:
        margins = [(0, 0, 0), (0, 0, 0), (0, queries % 2, 0), (0, keys % 2, 0)]
        mask = lax.pad(mask, np.array(_HIDES, mask.dtype), margins)
    elif keys % 2 and not settings.get("is_causal"):
        settings["key_value_seq_lengths"] = jnp.full(batch, np.int32(keys))
    return jax.nn.dot_product_attention(q, k, v, mask, **settings)[:, :queries]


def _fused(
    kernel: Any, q: Tensor, k: Tensor, v: Tensor, _: Tensor, mask: Tensor, given: dict[str, Any]
) -> Tensor:
    attend = functools.partial(_on_even_lengths, scale=given.get("scale", 1.0), implementation=kernel)
    (queries, keys), has_window = (
        (q.shape[1], k.shape[1]),
        max(given.get(f"{x}_window_size", -1) for x in ("left", "right")) >= 0,
    )
    if not is_given(mask) and not has_window and (queries == keys or not given.get("causal")):
        return attend(q, k, v, is_causal=bool(given.get("causal")))
    mask = wide(mask) if is_given(mask) else np.float32(0)
    if (is_hidden := _is_hidden(queries, keys, given)) is not None:
        mask = where(is_hidden, -np.inf, mask)
    mask = jnp.broadcast_to(mask, np.broadcast_shapes(mask.shape, (1, 1, queries, keys)))
    # The kernel takes the mask in 16 bits, so each row is moved to where they are densest.
    top = mask.max(-1, keepdims=True)
    is_blind, is_flat = (flags.swapaxes(1, 2) for flags in (top == -np.inf, top < _SWALLOWS))
    moved = jnp.maximum(where(top == -np.inf, 0, mask - top), _HIDES)
    y = attend(q - lax.stop_gradient(where(is_flat, q, 0)), k, v, moved.astype(q.dtype))
    return where(is_blind, np.nan if given.get("plain_softmax") else 0, y)


def _attend(scope: Scope, inputs: tuple[Tensor, ...], given: dict[str, Any]) -> tuple[Tensor, Any]:
    """The result, and the way back to Q, K, V and the bias."""
    (*heads, mask, key), bias = inputs[:5], inputs[5] if len(inputs) > 5 else ABSENT
    heads = operands(scope.is_mixed, *heads)

    def trace(form: Any, *rest: Any) -> tuple[Tensor, Any]:
        def apply(*tensors: Tensor) -> Tensor:
            turned = (x if given.get("time_first") else x.swapaxes(1, 2) for x in tensors[:3])
            y = form(*turned, tensors[3], mask, *rest, given)
            return y if given.get("time_first") else y.swapaxes(1, 2)

        return jax.vjp(apply, *heads, bias)

    is_special = is_given(bias) or any(map(given.get, ("ratio", "softcap", "overwrites")))
    is_fit = heads[0].dtype.itemsize == 2 and heads[1].shape == heads[2].shape and all(x.size for x in heads)
    if is_fit and not is_special and (kernel := KERNELS.get(scope.platform)):
        with contextlib.suppress(NotImplementedError, RuntimeError):  # JAX says so if cuDNN lacks the case.
            return trace(functools.partial(_fused, kernel))
    return trace(_spelt_out, key)


def _attention(*inputs: Tensor, scope: Scope, **given: Any) -> tuple[Tensor, Tensor]:
    """Only the gradient would read the statistics, and it finds the way back in their place."""
    y, way_back = _attend(scope, inputs, given)
    rows = (y.shape[0], y.shape[2], y.shape[1]) if given.get("time_first") else y.shape[:3]
    scope.note(statistics := jnp.full((*rows, 2), np.float32(np.nan)), way_back, y.dtype)
    return y, statistics


def _attention_grad(dy: Tensor, *inputs: Tensor, scope: Scope, **given: Any) -> tuple[Tensor, ...]:
    if (note := scope.noted(inputs[-1])) is None:
        y, way_back = _attend(scope, inputs[:-2], given)
        note = way_back, y.dtype
    *gradients, d_bias = note[0](dy.astype(note[1]))
    return *gradients, ABSENT if given.get("frozen_bias") else d_bias


register(
    DOMAIN,
    takes_halves=True,
    BiasedAttention=_attention,
    BiasedAttentionGrad=_attention_grad,
    FusedAttention=_attention,
    FusedAttentionGrad=_attention_grad,
)
