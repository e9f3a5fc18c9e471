"""How data crosses to a device and back. Each copy costs a fixed time, and one thread stages all its bytes.

So small arrays travel together as one of 32-bit words, and a large one in pieces.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from onnx_poolgrad.graph.known_values import Array
from onnx_poolgrad.runtime.xla.ops.table import Tensor

Manifest = tuple[tuple[Any, tuple[int, ...], np.dtype[Any]], ...]
"""The name, shape and type of each array among the words."""

_SMALL_BYTES, _PIECE_BYTES, _MOST_PIECES = 2**16, 2**22, 4


def is_small(x: Any) -> bool:
    dtype = getattr(x, "dtype", None)
    return (
        dtype is not None
        and dtype.kind in "fiu"
        and dtype.itemsize >= 4
        and 0 < x.size * dtype.itemsize <= _SMALL_BYTES
    )


def in_pieces(array: Array) -> list[Array]:
    return np.array_split(array, max(1, min(_MOST_PIECES, array.nbytes // _PIECE_BYTES, len(array))))


def whole(x: Tensor | Sequence[Tensor]) -> Tensor:
    return jnp.concatenate(x) if isinstance(x, list) else x


def manifest_of(arrays: Mapping[Any, Tensor]) -> Manifest:
    return tuple((name, x.shape, x.dtype) for name, x in arrays.items())


def words_on_host(arrays: Mapping[Any, Array]) -> Array | None:
    return np.frombuffer(b"".join(x.tobytes() for x in arrays.values()), np.uint32) if arrays else None


def words_on_device(arrays: Mapping[Any, Tensor]) -> Tensor:
    return jnp.concatenate([lax.bitcast_convert_type(x, np.uint32).ravel() for x in arrays.values()])


def from_words(words: Tensor, manifest: Manifest) -> dict[Any, Tensor]:
    arrays, start = {}, 0
    for name, shape, dtype in manifest:
        own = words[start : (start := start + math.prod(shape) * dtype.itemsize // 4)]
        if isinstance(words, np.ndarray):
            arrays[name] = own.copy().view(dtype).reshape(shape)
        else:
            halves = (2,) if dtype.itemsize == 8 else ()
            arrays[name] = lax.bitcast_convert_type(own.reshape(shape + halves), dtype)
    return arrays
