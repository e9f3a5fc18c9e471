"""onnxruntime-training's LSTM and GRU, whose forward nodes hand their gates to the gradient nodes.

Each function below `_by_direction` sees one direction, with time running forwards.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from onnx_poolgrad.errors import UnsupportedError
from onnx_poolgrad.reference.arrays import Array, like, wide
from onnx_poolgrad.reference.nodes.activations import sigmoid

_USUAL_ACTIVATIONS = (["sigmoid", "tanh"], ["sigmoid", "tanh", "tanh"])
_NEUTRAL = ("direction", "hidden_size", "linear_before_reset")


def lstm_training(*inputs: Array | None, **given: Any) -> tuple[Array, ...]:
    """Y, the last two states, every cell state, and the gates i, o, f and c."""
    return _by_direction(_lstm, inputs, "xwww-ww-", "twwtt", given)


def lstm_grad(*inputs: Array | None, **given: Any) -> tuple[Array, ...]:
    """The gradients of X, W, R, B and the two first states."""
    return _by_direction(_lstm_grad, inputs, "xww-wwttttww", "xwwwww", given)


def gru_training(*inputs: Array | None, linear_before_reset: int = 0, **given: Any) -> tuple[Array, ...]:
    """Y, the last state, and the gates z, r and h."""
    return _by_direction(lambda *x: _gru(linear_before_reset, *x), inputs, "xwww-w", "twt", given)


def gru_grad(*inputs: Array | None, linear_before_reset: int = 0, **given: Any) -> tuple[Array, ...]:
    """The gradients of X, W, R, B and the first state."""
    return _by_direction(lambda *x: _gru_grad(linear_before_reset, *x), inputs, "xwww-wtttw", "xwwww", given)


def _by_direction(
    function: Callable[..., Sequence[Array]], inputs: Sequence[Any], takes: str, gives: str, given: Any
) -> tuple[Array, ...]:
    """A letter tells each tensor's first axes: x time, w direction, t both; one marked - must be absent."""
    count, present = len(inputs[1]), [*inputs, *[None] * (len(takes) - len(inputs))]
    names = [name.lower() for name in given.pop("activations", ())]
    is_plain = not names or any(names == usual * count for usual in _USUAL_ACTIVATIONS)
    has_others = any(value is not None for kind, value in zip(takes, present, strict=True) if kind == "-")
    if not is_plain or has_others or any(np.any(x) for name, x in given.items() if name not in _NEUTRAL):
        raise UnsupportedError("only a plain layer is known, without lengths, peepholes or other activations")
    results = []
    for index in range(count):
        time = slice(None, None, -1 if index or given.get("direction") == "reverse" else 1)
        places: dict[str, Any] = {"x": time, "w": index, "t": (time, index)}
        pairs = [(kind, value) for kind, value in zip(takes, present, strict=True) if kind != "-"]
        outputs = function(*(None if value is None else wide(value[places[kind]]) for kind, value in pairs))
        results.append([y if kind == "w" else y[time] for kind, y in zip(gives, outputs, strict=True)])
    return tuple(
        like(np.sum(parts, 0) if kind == "x" else np.stack(parts, int(kind == "t")), inputs[0])
        for kind, *parts in zip(gives, *results, strict=True)
    )


def _or_zeros(value: Array | None, *shape: int) -> Array:
    return np.zeros(shape) if value is None else value


def _over_time(left: Array, right: Array) -> Array:
    return np.tensordot(left, right, ([0, 1], [0, 1]))


def _lstm(x: Array, w: Array, r: Array, b: Array | None, *first: Array | None) -> Sequence[Array]:
    h, c = (_or_zeros(state, x.shape[1], r.shape[1]) for state in first)
    bias, steps = _or_zeros(b, 2 * len(r)).reshape(2, -1).sum(0), []
    for row in x:
        *sums, candidate = np.split(row @ w.T + h @ r.T + bias, 4, 1)
        i, o, f, g = *map(sigmoid, sums), np.tanh(candidate)
        c = f * c + i * g
        h = o * np.tanh(c)
        steps.append((h, c, np.hstack([i, o, f, g])))
    hs, cs, gates = map(np.stack, zip(*steps, strict=True))
    return hs, h, c, cs, gates


def _lstm_grad(x: Array, w: Array, r: Array, *others: Any) -> Sequence[Array]:
    h0, c0, hs, cs, gates, dy, dh, dc = others
    h0, c0, dh, dc = (_or_zeros(value, *hs.shape[1:]) for value in (h0, c0, dh, dc))
    dy, sums = _or_zeros(dy, *hs.shape), np.empty_like(gates)
    for t in reversed(range(len(x))):
        (i, o, f, g), squashed, dh = np.split(gates[t], 4, 1), np.tanh(cs[t]), dh + dy[t]
        dc, before = dc + dh * o * (1 - squashed**2), cs[t - 1] if t else c0
        slopes = [i * (1 - i), o * (1 - o), f * (1 - f), 1 - g**2]
        sums[t] = np.hstack([dc * g, dh * squashed, dc * before, dc * i]) * np.hstack(slopes)
        dh, dc = sums[t] @ r, dc * f
    previous = np.concatenate([h0[None], hs[:-1]])
    return sums @ w, _over_time(sums, x), _over_time(sums, previous), np.tile(sums.sum((0, 1)), 2), dh, dc


def _gru(is_linear: int, x: Array, w: Array, r: Array, b: Array | None, h0: Array | None) -> Sequence[Array]:
    size, steps = r.shape[1], []
    h, (outer, inner) = _or_zeros(h0, x.shape[1], size), _or_zeros(b, 6 * size).reshape(2, -1)
    for row in x:
        given, recalled = np.split(row @ w.T + outer, 3, 1), np.split(h @ r.T + inner, 3, 1)
        z, reset = sigmoid(given[0] + recalled[0]), sigmoid(given[1] + recalled[1])
        memory = reset * recalled[2] if is_linear else (reset * h) @ r[2 * size :].T + inner[2 * size :]
        g = np.tanh(given[2] + memory)
        h = (1 - z) * g + z * h
        steps.append((h, np.hstack([z, reset, g])))
    hs, gates = map(np.stack, zip(*steps, strict=True))
    return hs, h, gates


def _gru_grad(is_linear: int, x: Array, w: Array, r: Array, *others: Any) -> Sequence[Array]:
    (b, h0, hs, gates, dy, dh), size = others, r.shape[1]
    previous = np.concatenate([_or_zeros(h0, *hs.shape[1:])[None], hs[:-1]])
    dy, dh = _or_zeros(dy, *hs.shape), _or_zeros(dh, *hs.shape[1:])
    (gating, last), last_bias = np.split(r, [2 * size]), _or_zeros(b, 6 * size)[5 * size :]
    outer, inner = np.empty_like(gates), np.empty_like(gates)
    for t in reversed(range(len(x))):
        (z, reset, g), h, dh = np.split(gates[t], 3, 1), previous[t], dh + dy[t]
        dg = dh * (1 - z) * (1 - g**2)
        d_reset = dg * (h @ last.T + last_bias) if is_linear else dg @ last * h
        d_gates = np.hstack([dh * (h - g) * z * (1 - z), d_reset * reset * (1 - reset)])
        outer[t], inner[t] = np.hstack([d_gates, dg]), np.hstack([d_gates, dg * reset if is_linear else dg])
        dh = dh * z + d_gates @ gating + ((dg * reset) @ last if is_linear else dg @ last * reset)
    recalled = previous if is_linear else previous * gates[..., size : 2 * size]
    dr = np.vstack(
        [_over_time(inner[..., : 2 * size], previous), _over_time(inner[..., 2 * size :], recalled)]
    )
    return outer @ w, _over_time(outer, x), dr, np.hstack([outer.sum((0, 1)), inner.sum((0, 1))]), dh
