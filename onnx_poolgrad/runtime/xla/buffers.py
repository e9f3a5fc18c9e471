"""Tensors that stay on the device. XLA's arrays never change, so a buffer holds the latest one."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from onnx_poolgrad.errors import PoolGradError
from onnx_poolgrad.graph.known_values import Array


class Pack:
    """One tensor, or several flat ones end to end."""

    def __init__(self, array: jax.Array, shapes: Sequence[tuple[int, ...]]) -> None:
        self.array, self.shapes = array, tuple(shapes)
        self.ends = np.cumsum([0, *map(math.prod, shapes)])


class Buffer:
    def __init__(self, array: jax.Array) -> None:
        self.pack, self.index = Pack(array, [array.shape]), 0

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        pack = self.pack
        if pack.array.is_deleted():
            raise PoolGradError(
                "the device failed during a step, and its state is lost; load the last checkpoint"
            )
        start, end = pack.ends[self.index : self.index + 2]
        # JAX keeps the host's copy of a pack for as long as the array lives, which is until the next step.
        return np.array(
            np.asarray(pack.array).reshape(-1)[start:end].reshape(pack.shapes[self.index]), dtype, copy=copy
        )


class Sent(np.ndarray):
    """An array of the host whose copy is on its way to the device. Views and results have none."""

    copy_on_device: jax.Array | None = None
