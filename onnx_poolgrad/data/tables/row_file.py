"""Keeps a table's numbers on the disk, so that they are parsed once and take no memory."""

from __future__ import annotations

import functools
import tempfile
import threading
import weakref
from pathlib import Path
from typing import Any

import numpy as np

from onnx_poolgrad.graph.known_values import Array
from onnx_poolgrad.io.safe_writing import write_errors

_MOST_BYTES_IN_MEMORY = 2**22


class RowFile:
    """The rows of a matrix in a temporary file that has no name. A mapped one would fill the memory."""

    def __init__(self, dtype: np.dtype[Any], width: int) -> None:
        self.dtype, self.width, self.count = dtype, width, 0
        self._file, self._lock = tempfile.TemporaryFile(), threading.Lock()  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def extend(self, rows: Array) -> None:
        """All rows are added before any is read."""
        with write_errors(Path(tempfile.gettempdir())):
            self._file.write(rows.astype(self.dtype).tobytes())
            self._file.flush()
        self.count += len(rows)

    def read(self, indices: Array) -> Array:
        size = self.width * self.dtype.itemsize
        if size * self.count <= _MOST_BYTES_IN_MEMORY:
            return self._whole.take(indices, 0)
        return self._rows(indices.tolist(), size)

    @functools.cached_property
    def _whole(self) -> Array:
        return self._rows([0], self.count * self.width * self.dtype.itemsize)

    def _rows(self, places: list[int], size: int) -> Array:
        data, file = bytearray(), self._file.raw
        with self._lock:
            for place in places:
                file.seek(place * size)
                data += file.read(size)
        return np.frombuffer(data, self.dtype).reshape(-1, self.width)
