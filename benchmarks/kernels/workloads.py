"""The pooling layers to time, and the arrays that go with them."""

from __future__ import annotations

import json
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from onnx_poolgrad.graph.window import Window

Array = NDArray[Any]

DEFAULT_FILE = Path(__file__).parent.parent / "workloads.json"
CACHE_LINE = 64


@dataclass(frozen=True)
class Workload:
    name: str
    pool: str  # max, average, adaptive_max or adaptive_average
    x_shape: tuple[int, ...]  # channels first
    attributes: dict[str, Any]

    @property
    def is_max(self) -> bool:
        return self.pool.endswith("max")

    @property
    def is_adaptive(self) -> bool:
        return self.pool.startswith("adaptive")

    @property
    def window(self) -> Window:
        return Window.from_attributes(self.attributes)

    @property
    def y_shape(self) -> tuple[int, ...]:
        if self.is_adaptive:
            return (*self.x_shape[:2], *self.attributes["output_size"])
        return (*self.x_shape[:2], *(axis.output for axis in self.window.axes(self.x_shape[2:])))

    def with_batch(self, batch: int) -> Workload:
        return replace(self, x_shape=(batch, *self.x_shape[1:]))

    def with_ten_times_the_plane(self) -> Workload:
        factors = (1, 1, 10) if len(self.x_shape) == 3 else (*[1] * (len(self.x_shape) - 2), 5, 2)
        return replace(self, x_shape=tuple(n * f for n, f in zip(self.x_shape, factors, strict=True)))


def load(path: Path) -> list[Workload]:
    return [
        Workload(entry.pop("name"), entry.pop("pool"), tuple(entry.pop("x_shape")), entry)
        for entry in json.loads(path.read_text())
    ]


def allocate(shape: tuple[int, ...], dtype: DTypeLike = np.float32) -> Array:
    """Memory that is aligned as the runtimes' own is, and already paged in. Every side gets the same kind."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.full(size + CACHE_LINE, 0xFF, np.uint8)
    start = -raw.ctypes.data % CACHE_LINE
    return raw[start : start + size].view(dtype).reshape(shape)


def random_values(shape: tuple[int, ...], seed: int) -> Array:
    """Values that the half types hold exactly, so that every type has the same winners."""
    values = allocate(shape)
    flat = values.reshape(-1)
    block = np.random.default_rng(seed).integers(-255, 256, 1_000_003).astype(np.float32) / 128
    for start in range(0, flat.size, block.size):
        flat[start : start + block.size] = block[: flat.size - start]
    return values


def stored(array: Array, channels_last: bool, dtype: DTypeLike = np.float32) -> Array:
    """A channels-first array in the given layout and type."""
    if not channels_last and array.dtype == dtype:
        return array
    moved = np.moveaxis(array, 1, -1) if channels_last else array
    result = allocate(moved.shape, dtype)
    result[...] = moved
    return result


def stored_shape(shape: tuple[int, ...], channels_last: bool) -> tuple[int, ...]:
    return (shape[0], *shape[2:], shape[1]) if channels_last else shape


def as_channels_first(array: Array, channels_last: bool) -> Array:
    return np.moveaxis(array, -1, 1) if channels_last else array
