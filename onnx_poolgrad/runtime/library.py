"""Finds the native library."""

from __future__ import annotations

import os
import sys
from importlib import metadata
from pathlib import Path

from onnx_poolgrad.errors import UsageError

_FILE_NAME = {"win32": "onnx_poolgrad.dll", "darwin": "libonnx_poolgrad.dylib"}.get(
    sys.platform, "libonnx_poolgrad.so"
)
_OVERRIDE = "ONNX_POOLGRAD_LIBRARY"


def find_library() -> Path | None:
    """The native library, or None where the package was built without it."""
    if override := os.environ.get(_OVERRIDE):
        if not Path(override).is_file():
            raise UsageError(f"{_OVERRIDE} names {override}, which is not a file")
        return Path(override).resolve()
    # Not __file__: in an editable install, and from a checkout's root, that is the source folder.
    for distribution in metadata.distributions(name="onnx-poolgrad"):
        path = Path(str(distribution.locate_file(f"onnx_poolgrad/{_FILE_NAME}")))
        if path.is_file():
            return path.resolve()
    return None


def get_library_path() -> str:
    """The path to pass to `SessionOptions.register_custom_ops_library`."""
    path = find_library()
    if path is None:
        raise UsageError(
            "this installation has no native library: reinstall onnx-poolgrad with a C++17 compiler, "
            "or use the standard target, which needs none"
        )
    return str(path)
