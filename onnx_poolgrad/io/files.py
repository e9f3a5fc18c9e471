"""Opens files to read, with errors that name the cause."""

from __future__ import annotations

import contextlib
import json
import os
import stat
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from onnx_poolgrad.errors import FileError, UsageError

AnyPath = str | os.PathLike[str]

OPEN_FILES_ARE_LOCKED = sys.platform == "win32"
"""Whether the system refuses to remove or replace a file that is open or mapped."""

# What archivers, file servers and Windows leave among their users' files.
_SYSTEM_FOLDERS = {"__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found"}


def as_path(path: AnyPath) -> Path:
    name = os.fspath(path) if isinstance(path, str | os.PathLike) else None
    if not isinstance(name, str):
        raise UsageError(f"expected a path, got {type(path).__name__}")
    if not name or "\0" in name:
        raise FileError(f"{name!r} is not a file name")
    return Path(name)


@contextlib.contextmanager
def reading(path: Path) -> Iterator[BinaryIO]:
    """Opens a regular file. Any failure to read it becomes a FileError."""
    try:
        mode = path.stat().st_mode
        if not stat.S_ISREG(mode):
            # A pipe or a device might never end.
            kind = "a directory" if stat.S_ISDIR(mode) else "not a regular file"
            raise FileError(f"cannot read {path}: it is {kind}")
        with path.open("rb") as file:
            yield file
    except FileNotFoundError as fault:
        raise FileError(f"cannot read {path}: it does not exist (no such file)") from fault
    except OSError as fault:
        raise FileError(f"cannot read {path}: {fault.strerror or fault}") from fault


def is_same_file(first: AnyPath, second: AnyPath) -> bool:
    with contextlib.suppress(OSError, ValueError):
        return Path(first).samefile(second)
    return False


def visible_entries(folder: Path) -> list[Path]:
    """In the order of their names."""
    try:
        entries = (entry for entry in folder.iterdir() if not entry.name.startswith("."))
        return sorted((entry for entry in entries if entry.name not in _SYSTEM_FOLDERS), key=str)
    except OSError as fault:
        raise FileError(f"cannot read the folder {folder}: {fault.strerror or fault}") from fault


def read_config(path: Path) -> dict[str, Any]:
    """A JSON object, which is empty if there is no such file."""
    if not path.is_file():
        return {}
    with reading(path) as file:
        try:
            config = json.loads(file.read())
        except (ValueError, RecursionError) as fault:
            raise FileError(f"cannot read {path}: it is not JSON ({fault})") from fault
    if not isinstance(config, dict):
        raise FileError(f"cannot read {path}: it holds no JSON object")
    return config
