"""Finds the native library."""

from __future__ import annotations

import ctypes
import functools
import os
import sys
from importlib import metadata
from pathlib import Path

from onnx_poolgrad.errors import UsageError, warn

_FILE_NAME = {"win32": "onnx_poolgrad.dll", "darwin": "libonnx_poolgrad.dylib"}.get(
    sys.platform, "libonnx_poolgrad.so"
)
_OVERRIDE = "ONNX_POOLGRAD_LIBRARY"


def find_library() -> Path | None:
    """The library that sessions use. onnxruntime's own operators outrun one without tuned kernels."""
    path = installed_library()
    return path if path and _has_tuned_kernels(path) else None


def instruction_set(library: Path) -> str:
    """The widest kernels that it has for this CPU: avx512, avx2, baseline or general."""
    ask = ctypes.CDLL(str(library)).poolgrad_instruction_set
    ask.restype = ctypes.c_char_p
    return str(ask().decode())


@functools.cache
def _has_tuned_kernels(library: Path) -> bool:
    try:
        if instruction_set(library) != "general":
            return True
    except (OSError, AttributeError):  # onnxruntime will say what is wrong with this file.
        return True
    warn(
        f"{library} was built without the tuned kernels, so layers run on onnxruntime's standard operators;"
        " build it with GCC or clang to train faster"
    )
    return False


def installed_library() -> Path | None:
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
    path = installed_library()
    if path is None:
        raise UsageError(
            "this installation has no native library: reinstall onnx-poolgrad with a C++17 compiler, "
            "or use the standard target, which needs none"
        )
    return str(path)
