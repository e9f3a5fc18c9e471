"""A 64-bit hash of what a sample shows the net. Splits rest on these values, so they must never change."""

from __future__ import annotations

import functools
import hashlib
import re

import numpy as np

from onnx_poolgrad.data.batches import Arrays, DataFormat
from onnx_poolgrad.graph.known_values import Array

_MASK = "attention_mask"
_ANSWER = re.compile(r"(^|[\W_])(labels?|targets?|y|gt|(start|end)_positions)($|[\W_\d])", re.IGNORECASE)
"""Our losses' names, and the usual ones in models that bring their own."""


def hash_bytes(data: bytes) -> int:
    return int.from_bytes(hashlib.sha256(data).digest()[:8], "little")


def scramble(numbers: Array, seed: int = 0) -> Array:
    """SplitMix64, which no upgrade of NumPy can change."""
    x = (numbers.astype(np.uint64) + np.uint64(seed)) * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    scrambled: Array = x ^ (x >> np.uint64(31))
    return scrambled


def row_fingerprints(layout: DataFormat, batch: Arrays) -> Array:
    """Labels, targets, the type that holds the numbers, and padding do not count."""
    empty = layout.rows(batch, slice(0))
    rows = {
        name: np.moveaxis(array, empty[name].shape.index(0), 0)
        for name, array in batch.items()
        if empty[name].shape != array.shape
    }
    total = np.zeros(layout.count(batch), np.uint64)
    for name in [name for name in rows if name in layout.types and not _ANSWER.search(name)] or list(rows):
        words = _words(rows[name])
        if _MASK in rows and rows[_MASK].shape == words.shape[:2]:
            words = _left_aligned(words, rows[_MASK] != 0)
        words = words.reshape(len(total), -1)
        # A multilinear hash: it takes one pass, and zeros at the end add nothing.
        total += words @ _keys(name, words.shape[1])
    return total


@functools.lru_cache(maxsize=8)
def _keys(name: str, count: int) -> Array:
    return scramble(np.arange(count), hash_bytes(name.encode()))


def _words(array: Array) -> Array:
    if array.dtype.kind in "OSU":
        hashes: Array = np.vectorize(lambda text: hash_bytes(str(text).encode()), otypes=[np.uint64])(array)
        return hashes
    with np.errstate(over="ignore", invalid="ignore"):
        values = array.astype(np.float32, order="C")
        values += 0  # -0 becomes 0.
    values[np.isnan(values)] = np.nan
    return values.view(np.uint32).astype(np.uint64)


def _left_aligned(words: Array, is_token: Array) -> Array:
    """Each row's tokens, and then zeros."""
    aligned = np.zeros_like(words)
    aligned[np.arange(words.shape[1]) < is_token.sum(1, keepdims=True)] = words[is_token]
    return aligned
