"""The temporary files from which onnxruntime opens a large model."""

from __future__ import annotations

import atexit
import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from onnx_poolgrad.io import files

_PREFIX, _MODEL, _DATA = "onnx-poolgrad-session-", "model.onnx", "model.onnx.data"


@contextlib.contextmanager
def session_files() -> Iterator[tuple[Path, Path]]:
    """The paths for a model and its data file, which go when the block ends.

    Windows keeps the data while a session maps it. A later call, in any process, removes that.
    """
    if files.OPEN_FILES_ARE_LOCKED:
        _remove_leftovers()
        atexit.unregister(_remove_leftovers)
        atexit.register(_remove_leftovers)
    with tempfile.TemporaryDirectory(prefix=_PREFIX, ignore_cleanup_errors=True) as folder:
        Path(folder, _MODEL).touch()
        yield Path(folder, _MODEL), Path(folder, _DATA)


def _remove_leftovers() -> None:
    """The model's file is made first, so data without it is no longer needed under its name."""
    with contextlib.suppress(OSError):
        for data in list(Path(tempfile.gettempdir()).glob(f"{_PREFIX}*/{_DATA}")):
            if not data.with_name(_MODEL).exists():
                shutil.rmtree(data.parent, ignore_errors=True)
