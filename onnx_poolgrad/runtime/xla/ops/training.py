"""Our dropout, cross-entropy and updates."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from onnx_poolgrad.graph.domains import DOMAIN
from onnx_poolgrad.operators.dropout import PRIME
from onnx_poolgrad.operators.updates import JOINED
from onnx_poolgrad.runtime.xla.ops.arithmetic import log_softmax
from onnx_poolgrad.runtime.xla.ops.table import ABSENT, Scope, Tensor, is_given, plus, register, where, wide


def _residue(x: Tensor, factor: Tensor, offset: Tensor) -> Tensor:
    """(x * factor + offset) mod PRIME, in which 2**31 counts as 1. So it needs no division."""
    whole = x.astype(np.uint64) * factor.astype(np.uint64) + offset.astype(np.uint64)
    folded = (whole.astype(np.uint32) & np.uint32(PRIME)) + (whole >> np.uint64(31)).astype(np.uint32)
    return jnp.minimum(folded, folded - np.uint32(PRIME))


def kept_cells(shape: Sequence[int], key: Tensor, ratio: float) -> Tensor:
    """The mask that the CPU's kernel draws."""
    count, (factor, offset, *constants) = math.prod(shape), jnp.asarray(key).astype(np.uint32)
    numbers = lax.iota(np.uint32, count) if count < PRIME else lax.iota(np.uint64, count) % PRIME
    hashes = _residue(numbers.reshape(shape), factor, offset)
    for constant in constants:
        hashes = _residue(hashes, hashes, constant)
    return hashes >> np.uint32(7) >= np.uint32(math.ceil(ratio * 2**24))


def _dropout(x: Tensor, key: Tensor, addend: Tensor, *, ratio: float = 0.0) -> Tensor:
    y = where(kept_cells(x.shape, key, ratio), wide(x) * (1 / (1 - ratio)), 0) if ratio else x
    return plus(y.astype(x.dtype), addend)


def _cross_entropy(logits: Tensor, labels: Tensor, shares: Tensor, *, scope: Scope) -> tuple[Tensor, Tensor]:
    counts, classes = shares != 0, logits.shape[1]
    scope.fail_if(
        (counts & ((labels < 0) | (labels >= classes))).any(), f"has a label outside 0 to {classes - 1}"
    )
    logs, is_label = (
        log_softmax(wide(logits)),
        labels.astype(np.int32)[:, None] == lax.iota(np.int32, classes),
    )
    losses = -where(is_label, logs, 0).sum(1)
    gradient = (jnp.exp(logs) - is_label) * wide(shares)[:, None]
    return where(counts, losses, 0), where(counts[:, None], gradient, 0).astype(logits.dtype)


def _adamw(w: Tensor, dw: Tensor, mean: Tensor, square: Tensor, *scalars: Tensor) -> tuple[Tensor, ...]:
    mean_rate, square_rate, retained, step_size, eps = scalars
    mean, square = mean + mean_rate * (dw - mean), square + square_rate * (dw * dw - square)
    return retained * w - step_size * (mean / (jnp.sqrt(square) + eps)), mean, square


def _sgd(
    w: Tensor, dw: Tensor, velocity: Tensor, rate: Tensor, momentum: Tensor, decay: Tensor
) -> tuple[Tensor, ...]:
    direction = dw + decay * w + (momentum * velocity if is_given(velocity) else 0)
    return w - rate * direction, direction if is_given(velocity) else ABSENT


def _guarded(
    update: Callable[..., tuple[Tensor, ...]],
    is_taken: Tensor,
    factor: Tensor,
    w: Tensor,
    dw: Tensor,
    *rest: Tensor,
) -> list[Tensor]:
    results = update(w, dw * factor, *rest)
    return [where(is_taken, new, old) for new, old in zip(results, (w, *rest), strict=False)]


_UPDATES: dict[str, Callable[..., Any]] = {"AdamWUpdate": _adamw, "SgdUpdate": _sgd}

register(DOMAIN, takes_halves=True, CrossEntropy=_cross_entropy, SeededDropout=_dropout)
register(
    DOMAIN,
    L2Norm=lambda *tensors: jnp.sqrt(sum(jnp.square(x).sum() for x in tensors)).reshape(1),
    **_UPDATES,
    **{JOINED[name][0]: functools.partial(_guarded, update) for name, update in _UPDATES.items()},
)
