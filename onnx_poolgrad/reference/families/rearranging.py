"""Our operators that move items between layers."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from onnx_poolgrad.reference.arrays import Array, like, wide


def rearrange(x: Array, perm: Sequence[int], pads: Sequence[int] | None = None) -> Array:
    margins = np.reshape([0] * 2 * x.ndim if pads is None else pads, (2, -1)).T
    cuts = np.maximum(-margins, 0)
    kept = x[tuple(slice(begin, size - end) for (begin, end), size in zip(cuts, x.shape, strict=True))]
    return np.transpose(np.pad(kept, np.maximum(margins, 0)), perm)


FUNCTIONS = {"BandedProduct": lambda w, x: like(wide(w) @ wide(x), x), "Rearrange": rearrange}
