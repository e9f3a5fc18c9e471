"""Resize and LpPool, as onnxruntime computes them. Resize gathers a few cells along each axis in turn."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from onnx_poolgrad.errors import UnsupportedError
from onnx_poolgrad.runtime.xla.ops.table import (
    TABLE,
    Tensor,
    foreseen,
    is_given,
    is_known,
    known,
    register,
    where,
)

_REAL = np.float32
"""Which cell is nearest can hang on the last bit, so the places are worked out in onnxruntime's type."""


def _sources(mapping: str, size: int, count: int, scale: Any, span: Any) -> Tensor:
    """Where each of `count` new cells lies among the old ones."""
    cells, last = np.arange(count, dtype=_REAL), _REAL(size - 1)
    if mapping == "tf_crop_and_resize":
        start, end = span
        return (
            start * last + cells * (end - start) * last / (count - 1)
            if count > 1
            else cells + (start + end) / 2 * last
        )
    if count == 1 and mapping in ("align_corners", "pytorch_half_pixel"):
        return cells
    centred = (cells + 0.5) / scale - 0.5
    return {
        "align_corners": cells * last / max(count - 1, 1),
        "asymmetric": cells / scale,
        "half_pixel": centred,
        "half_pixel_symmetric": _REAL(size / 2) * (1 - count / (scale * size)) + (cells + 0.5) / scale - 0.5,
        "pytorch_half_pixel": centred,
        "tf_half_pixel_for_nn": (cells + 0.5) / scale,
    }[mapping]


def _nearest(sources: Tensor, rounding: str) -> Tensor:
    xp = sources.__array_namespace__()
    if not rounding.startswith("round"):
        return getattr(xp, rounding)(sources)
    past_half = sources - (low := xp.floor(sources)) - 0.5
    return low + (past_half >= -1e-6 if rounding == "round_prefer_ceil" else past_half > 1e-6)


def _filter(sources: Tensor, width: float, a: float | None) -> tuple[Tensor, Tensor]:
    """The cells around each source and their weights, as [taps, sources]. With `a` the filter is cubic."""
    xp, reach = sources.__array_namespace__(), math.ceil(width * (1 if a is None else 2))
    cells = xp.floor(sources) + np.arange(1 - reach, reach + 1, dtype=_REAL)[:, None]
    far = abs(cells - sources) / width
    if a is None:
        return cells, (1 - far) * (far < 1)
    inner, outer = ((a + 2) * far - (a + 3)) * far * far + 1, (((far - 5) * far + 8) * far - 4) * a
    return cells, inner * (far <= 1) + outer * ((far > 1) & (far < 2))


def _targets(sizes: Sequence[int], scales: Tensor, wanted: Tensor, policy: str) -> tuple[list[int], Any]:
    old = np.array(sizes, _REAL)
    if not is_given(wanted):
        factors = np.array(known(scales), _REAL)
        return (old * factors).astype(int).tolist(), factors
    factors = np.divide(np.array(known(wanted), _REAL), old, out=np.ones_like(old), where=old > 0)
    if policy == "stretch":
        return known(wanted), factors
    factors[:] = factors.min() if policy == "not_larger" else factors.max()
    return np.floor(old * factors + 0.5).astype(int).tolist(), factors


def _resize(
    x: Tensor,
    roi: Tensor = None,
    scales: Tensor = None,
    sizes: Tensor = None,
    *,
    antialias: int = 0,
    axes: Sequence[int] = (),
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Tensor:
    axes = [axis % x.ndim for axis in axes or range(x.ndim)]
    old, crops = [x.shape[axis] for axis in axes], coordinate_transformation_mode == "tf_crop_and_resize"
    counts, factors = _targets(old, scales, sizes, keep_aspect_ratio_policy)
    if counts == old:  # onnxruntime merely copies, whatever the scales.
        return x
    if mode != "nearest" and not jnp.issubdtype(x.dtype, jnp.floating):
        raise UnsupportedError("it interpolates integers, which each runtime rounds in its own way")
    spans = foreseen(roi).astype(_REAL).reshape(2, -1).T if crops else [None] * len(axes)
    is_outside: Tensor = np.False_
    for axis, size, count, scale, span in zip(axes, old, counts, factors, spans, strict=True):
        if scale == 1 or (antialias and count == size):
            continue
        sources, shape = (
            _sources(coordinate_transformation_mode, size, count, scale, span),
            [count, *[1] * (x.ndim - axis - 1)],
        )
        if crops:
            is_outside = is_outside | ((sources < 0) | (sources > size - 1)).reshape(shape)
        if mode == "nearest":
            x = jnp.take(
                x, _nearest(sources, nearest_mode).clip(0, size - 1).astype(np.int32), axis, mode="clip"
            )
            continue
        width = max(1, 1 / float(scale)) if antialias else 1
        cells, weights = _filter(sources, width, cubic_coeff_a if mode == "cubic" else None)
        weights = weights * ((cells >= 0) & (cells < size)) if exclude_outside else weights
        total = weights.sum(0)
        weights = (weights / (total + (total == 0))).astype(x.dtype)
        taps = jnp.take(x, cells.clip(0, size - 1).astype(np.int32), axis, mode="clip")
        x = (taps * weights.reshape(len(cells), *shape)).sum(axis)
    return (
        x
        if is_known(is_outside) and not is_outside.any()
        else where(is_outside, np.array(extrapolation_value).astype(x.dtype), x)
    )


def _lp_pool(x: Tensor, *, p: int = 2, **window: Any) -> Tensor:
    return TABLE["", "AveragePool"].function(abs(jnp.asarray(x)) ** p, divisor_override=1, **window) ** (
        1 / p
    )


register(LpPool=_lp_pool, Resize=_resize)
