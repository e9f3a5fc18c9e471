"""Our operators that keep tensors as bfloat16."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np

from onnx_poolgrad.reference.arrays import Array, is_absent
from onnx_poolgrad.reference.families.normalization import normalization, normalization_grad

_KINKED = ("relu", "relu6", "leaky_relu")
_ABSENT = np.zeros(0, np.float32)


def narrow(x: Array) -> tuple[Array, Array]:
    return x.astype(ml_dtypes.bfloat16), _ABSENT


def widen(x: Array, after: Array) -> Array:
    return x.astype(np.float32)


def keeping_normalization(x: Array, *inputs: Array, **attributes: Any) -> tuple[Array, ...]:
    results, (given_mean, given_inverse) = normalization(x, *inputs, **attributes), inputs[3:]
    mean = results[1] if is_absent(given_inverse) else given_mean
    plain: dict[str, Any] = attributes | {"activation": "none"}
    centring = [_ABSENT, _ABSENT, _ABSENT, mean, np.ones_like(mean)]
    centred = x if is_absent(mean) else normalization(x, *centring, **plain)[0]
    if (kind := attributes.get("activation")) not in _KINKED:
        return *results, narrow(centred)[0]
    is_cut = (results[0] <= 0) | ((results[0] >= 6) & (kind == "relu6"))
    bits = ((centred + np.float32(2**-100)).view(np.uint32) >> 16).astype(np.uint16)
    bits += (bits % 2 != is_cut) & ~np.isnan(centred)
    return *results, bits.view(ml_dtypes.bfloat16)


def normalization_from_kept(kept: Array, *inputs: Array, **attributes: Any) -> tuple[Array, ...]:
    scale, bias, addend, _, inverse = inputs
    x = kept.astype(np.float32)
    return normalization(x, scale, bias, addend, np.zeros_like(inverse), inverse, **attributes)


def normalization_grad_from_kept(
    dy: Array, kept: Array, *inputs: Array, **attributes: Any
) -> tuple[Array, ...]:
    scale, bias, y, _, inverse, addend = inputs
    if attributes.get("activation") in _KINKED:
        y = np.where(kept.view(np.uint16) % 2, -1.0, 1.0)
    x, mean = kept.astype(np.float32), np.zeros_like(inverse)
    return normalization_grad(dy, x, scale, bias, y, mean, inverse, addend, **attributes)


FUNCTIONS = {
    "Narrow": narrow,
    "Widen": widen,
    "KeepingNormalization": keeping_normalization,
    "NormalizationFromKept": normalization_from_kept,
    "NormalizationGradFromKept": normalization_grad_from_kept,
}
