"""Recurrence and its gradient, one batch entry at a time."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from onnx_poolgrad.errors import DataError
from onnx_poolgrad.reference.arrays import Array, is_absent, like, wide

# These take complex numbers, so that a tiny imaginary step gives their slopes exactly.
_CURVES: dict[str, Callable[[Array, float, float], Array]] = {
    "Sigmoid": lambda x, a, b: 0.5 + 0.5 * np.tanh(x / 2),
    "Tanh": lambda x, a, b: np.tanh(x),
    "Relu": lambda x, a, b: np.where(x.real <= 0, 0, x),
    "Affine": lambda x, a, b: a * x + b,
    "LeakyRelu": lambda x, a, b: np.where(x.real > 0, x, a * x),
    "ThresholdedRelu": lambda x, a, b: np.where(x.real <= a, 0, x),
    "ScaledTanh": lambda x, a, b: a * np.tanh(b * x),
    "HardSigmoid": lambda x, a, b: np.where(
        a * x.real + b <= 0, 0, np.where(a * x.real + b >= 1, 1, a * x + b)
    ),
    "Elu": lambda x, a, b: np.where(x.real > 0, x, a * (np.exp(x) - 1)),
    "Softsign": lambda x, a, b: x / (1 + np.sign(x.real) * x),
    "Softplus": lambda x, a, b: np.where(x.real > 40, x, np.log(1 + np.exp(x))),
}
_STEP = 1e-30


class _Cell:
    def __init__(self, r: Array, v: Array, given: dict[str, Any]) -> None:
        self.kind, self.given, self.has_v = given.get("cell") or "rnn", given, not is_absent(v)
        self.hidden = r.shape[1]
        self.r = wide(r).reshape(len(r) // max(1, self.hidden), self.hidden, self.hidden)
        self.v = wide(v).reshape(3, self.hidden) if self.has_v else np.zeros((3, self.hidden))

    def curve(self, role: str, x: Array) -> Array:
        if (clip := self.given.get("clip")) and role != "h":
            x = np.where(abs(x.real) > clip, np.sign(x.real) * clip, x)
        name = self.given.get(role) or ("Sigmoid" if role == "f" else "Tanh")
        return _CURVES[name](x, self.given.get(f"{role}_alpha", 0.0), self.given.get(f"{role}_beta", 0.0))

    def slope(self, role: str, x: Array) -> Array:
        return wide(self.curve(role, x + _STEP * 1j).imag / _STEP)

    def next_c(self, sums: Array, c: Array) -> tuple[Array, Array]:
        """And the forget gate."""
        admit = self.curve("f", sums[0])
        forget = 1 - admit if self.given.get("input_forget") else self.curve("f", sums[2])
        return forget * c + admit * self.curve("g", sums[3]), forget

    def forward(self, x: Array, h: Array, c: Array) -> tuple[Array, Array, Array, Array]:
        """The next h and c, the sums, and what is kept."""
        products = self.r @ h
        if self.kind == "rnn":
            return self.curve("f", x[0] + products[0]), c, x + products, c
        if self.kind == "lstm":
            sums = x + products
            sums[[0, 2]] += self.v[[0, 2]] * c if self.has_v else 0
            next_c = self.next_c(sums, c)[0]
            sums[1] += self.v[1] * next_c if self.has_v else 0
            return self.curve("f", sums[1]) * self.curve("h", next_c), next_c, sums, c
        sums = x + products + self.v
        update, reset = self.curve("f", sums[:2])
        kept = products[2] + self.v[2] if self.has_v else reset * h
        sums[2] = x[2] + (reset * kept if self.has_v else self.r[2] @ kept)
        return (1 - update) * self.curve("g", sums[2]) + update * h, c, sums, kept

    def backward(self, dh: Array, dc: Array, sums: Array, h: Array, kept: Array) -> tuple[Array, ...]:
        """The gradients of the states before the step and of the sums, and the terms of V's."""
        gates, slopes, direct = self.curve("f", sums), self.slope("f", sums), 0 * dh
        if self.kind == "rnn":
            d_sums = d_products = dh * slopes
            terms = 0 * self.v
        elif self.kind == "lstm":
            (next_c, forget), coupled = self.next_c(sums, kept), bool(self.given.get("input_forget"))
            d_emit = dh * self.curve("h", next_c) * slopes[1]
            dc = dc + dh * gates[1] * self.slope("h", next_c) + d_emit * self.v[1]
            d_admit = dc * (self.curve("g", sums[3]) - coupled * kept) * slopes[0]
            d_forget = (not coupled) * dc * kept * slopes[2]
            d_sums = d_products = np.stack(
                [d_admit, d_emit, d_forget, dc * gates[0] * self.slope("g", sums[3])]
            )
            dc = dc * forget + d_admit * self.v[0] + d_forget * self.v[2]
            terms = d_sums[:3] * np.stack([kept, next_c, kept])
        else:
            d_update = dh * (h - self.curve("g", sums[2])) * slopes[0]
            d_candidate = dh * (1 - gates[0]) * self.slope("g", sums[2])
            d_scaled = d_candidate if self.has_v else d_candidate @ self.r[2]
            d_sums = np.stack([d_update, d_scaled * (kept if self.has_v else h) * slopes[1], d_candidate])
            terms = d_products = np.stack([*d_sums[:2], self.has_v * d_scaled * gates[1]])
            direct = dh * gates[0] + (not self.has_v) * d_scaled * gates[1]
        return direct + np.einsum("gi,gij->j", d_products, self.r), dc, d_sums, terms


def _times(lengths: Array, shape: tuple[int, ...], reverse: object) -> list[range]:
    """Each entry's times, in the order of the forward pass."""
    if not is_absent(lengths) and (
        lengths.shape != shape[1:2] or ((lengths < 0) | (lengths > shape[0])).any()
    ):
        raise DataError(f"lengths is {lengths.tolist()}, expected {shape[1]} values from 0 to {shape[0]}")
    counts = [shape[0]] * shape[1] if is_absent(lengths) else lengths.tolist()
    return [range(count)[:: -1 if reverse else 1] for count in counts]


def _or_zeros(x: Array, *shape: int) -> Array:
    return np.zeros(shape) if is_absent(x) else wide(x).reshape(shape)


def recurrence(
    x: Array, r: Array, v: Array, lengths: Array, h: Array, c: Array, /, **given: Any
) -> tuple[Array, ...]:
    cell, (time, batch, _) = _Cell(r, v, given), x.shape
    first = [_or_zeros(state, batch, cell.hidden) for state in (h, c)]
    (y, previous, kept), last = np.zeros((3, time, batch, cell.hidden)), np.zeros((2, batch, cell.hidden))
    inputs = wide(x).reshape(time, batch, *cell.r.shape[:2])
    sums = np.zeros_like(inputs)
    for entry, times in enumerate(_times(lengths, x.shape, given.get("reverse"))):
        h, c = first[0][entry], first[1][entry]
        for t in times:
            previous[t, entry] = h
            h, c, sums[t, entry], kept[t, entry] = cell.forward(inputs[t, entry], h, c)
            y[t, entry], last[:, entry] = h, (h, c)
    results = y, last[0], last[1] if cell.kind == "lstm" else [], sums.reshape(x.shape), previous
    return tuple(like(result, x) for result in (*results, [] if cell.kind == "rnn" else kept))


def recurrence_grad(
    dy: Array, dh: Array, dc: Array, r: Array, v: Array, lengths: Array, *saved: Array, **given: Any
) -> tuple[Array, ...]:
    cell, (time, batch, _) = _Cell(r, v, given), saved[0].shape
    sums = wide(saved[0]).reshape(time, batch, *cell.r.shape[:2])
    dy, previous, kept = (_or_zeros(steps, time, batch, cell.hidden) for steps in (dy, *saved[1:]))
    last = [_or_zeros(state, batch, cell.hidden) for state in (dh, dc)]
    dx, terms, first = (
        np.zeros_like(sums),
        np.zeros((time, batch, 3, cell.hidden)),
        np.zeros((2, *last[0].shape)),
    )
    for entry, times in enumerate(_times(lengths, sums.shape, given.get("reverse"))):
        dh, dc = last[0][entry], last[1][entry]
        for t in times[::-1]:
            at = t, entry
            dh, dc, dx[at], terms[at] = cell.backward(dh + dy[at], dc, sums[at], previous[at], kept[at])
            first[:, entry] = dh, dc
    v_terms = terms.reshape(time, batch, len(v)) if cell.has_v else v
    results = dx.reshape(saved[0].shape), v_terms, first[0]
    return tuple(like(result, r) for result in (*results, first[1] if cell.kind == "lstm" else []))


FUNCTIONS = {"Recurrence": recurrence, "RecurrenceGrad": recurrence_grad}
