"""The temporary files from which onnxruntime opens a large model."""

from __future__ import annotations

import atexit
import contextlib
import secrets
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from onnx_poolgrad.io import files
from onnx_poolgrad.io.safe_writing import write_errors

_PREFIX = "onnx-poolgrad-session-"


@contextlib.contextmanager
def session_files() -> Iterator[tuple[Path, Path]]:
    """Empty files for a model and its data, which go when the block ends.

    Windows keeps the data while a session maps it. A later call, in any process, removes that.
    """
    if files.OPEN_FILES_ARE_LOCKED:
        _remove_leftovers()
        atexit.unregister(_remove_leftovers)
        atexit.register(_remove_leftovers)
    model = Path(tempfile.gettempdir(), f"{_PREFIX}{secrets.token_hex(8)}.onnx")
    pair = model, model.with_suffix(".data")
    try:
        with write_errors(model):
            for path in pair:
                path.touch(0o600, exist_ok=False)
        yield pair
    finally:
        _remove(pair)


def _remove_leftovers() -> None:
    """The model's file is made first, so data without it has been opened already."""
    found = Path(tempfile.gettempdir()).glob(f"{_PREFIX}*.data")
    _remove(data for data in found if not data.with_suffix(".onnx").exists())


def _remove(paths: Iterable[Path]) -> None:
    for path in paths:
        with contextlib.suppress(OSError):
            path.unlink()
