"""Keeps tokenised text on the disk, so that it is made once and takes no memory."""

from __future__ import annotations

import array
import tempfile
import threading
import weakref
from pathlib import Path

import numpy as np

from onnx_poolgrad.data.text.padding import Rows
from onnx_poolgrad.graph.known_values import Array
from onnx_poolgrad.io.safe_writing import write_errors

_TYPE = np.dtype(np.int32)


class TokenFile:
    """Rows of integers in a temporary file that has no name."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._offsets, self._lock = array.array("q", [0]), threading.Lock()

    @property
    def lengths(self) -> Array:
        return np.diff(self._offsets).astype(_TYPE)

    def extend(self, rows: Rows) -> None:
        """All rows are added before any is read."""
        with write_errors(Path(tempfile.gettempdir())):
            for row in rows:
                self._file.write(np.asarray(row, _TYPE).tobytes())
                self._offsets.append(self._offsets[-1] + len(row))
            self._file.flush()

    def read(self, indices: Array) -> list[Array]:
        rows = []
        with self._lock:
            for index in indices.tolist():
                start, end = self._offsets[index : index + 2]
                self._file.seek(start * _TYPE.itemsize)
                rows.append(np.frombuffer(self._file.read((end - start) * _TYPE.itemsize), _TYPE))
        return rows
