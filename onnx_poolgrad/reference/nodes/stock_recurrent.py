"""RNN, GRU and LSTM. onnx.reference passes over their lengths, activations and clip."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from onnx_poolgrad.reference.arrays import Array, like, wide
from onnx_poolgrad.reference.families.recurrent import recurrence

_USUAL = {"rnn": ["Tanh"], "gru": ["Sigmoid", "Tanh"], "lstm": ["Sigmoid", "Tanh", "Tanh"]}
_DEFAULTS = {
    "alpha": {
        "Affine": 1,
        "Elu": 1,
        "HardSigmoid": 0.2,
        "LeakyRelu": 0.01,
        "ScaledTanh": 1,
        "ThresholdedRelu": 1,
    },
    "beta": {"Affine": 0, "HardSigmoid": 0.5, "ScaledTanh": 1},
}
_ABSENT = np.zeros(0)


def _curves(cell: str, way: int, given: dict[str, Any]) -> dict[str, Any]:
    """An RNN's parameters go by direction. The others' go in turn to the activations that have one."""
    names, count = given.get("activations") or _USUAL[cell] * 2, len(_USUAL[cell])
    curves: dict[str, Any] = {}
    for role, index in zip("fgh", range(way * count, (way + 1) * count), strict=False):
        curves[role] = name = names[index]
        for key, defaults in _DEFAULTS.items():
            place = way if cell == "rnn" else sum(earlier in defaults for earlier in names[:index])
            listed = list(given.get(f"activation_{key}", ()))
            curves[f"{role}_{key}"] = listed[place] if place < len(listed) else defaults.get(name, 0)
    return curves


def _layer(cell: str, x: Array, /, *operands: Array | None, **given: Any) -> tuple[Array, ...]:
    w, r, bias, lengths, h, c, peepholes = [*operands, *[None] * 7][:7]
    assert w is not None and r is not None
    if given.get("layout"):
        h, c = (state if state is None else state.swapaxes(0, 1) for state in (h, c))
    steps, results = wide(x.swapaxes(0, 1) if given.get("layout") else x), []
    for way in range(len(w)):
        w_bias, r_bias = np.zeros((2, w.shape[1])) if bias is None else wide(bias[way]).reshape(2, -1)
        v, *first = (_ABSENT if each is None else each[way] for each in (peepholes, h, c))
        if given.get("linear_before_reset"):
            v, r_bias = r_bias, np.zeros_like(r_bias)
        settings = {**given, **_curves(cell, way, given), "cell": cell}
        settings["reverse"] = way == 1 or given.get("direction") == "reverse"
        projected = steps @ wide(w[way]).T + w_bias + r_bias
        results.append(
            recurrence(projected, r[way], v, _ABSENT if lengths is None else lengths, *first, **settings)
        )
    y, *last = (np.stack(each) for each in list(zip(*results, strict=True))[: 2 + (cell == "lstm")])
    if given.get("layout"):
        return like(y.transpose(2, 1, 0, 3), x), *(like(state.swapaxes(0, 1), x) for state in last)
    return like(y.swapaxes(0, 1), x), *(like(state, x) for state in last)


rnn, gru, lstm = (partial(_layer, cell) for cell in ("rnn", "gru", "lstm"))
