"""Writes that leave either the old file or the whole new one."""

from __future__ import annotations

import contextlib
import os
import secrets
import shutil
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from onnx_poolgrad.errors import FileError, UsageError
from onnx_poolgrad.io import files
from onnx_poolgrad.io.files import AnyPath, as_path, is_same_file

_PAUSES = [0.01 * 2**n for n in range(8)]


@contextlib.contextmanager
def write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as fault:
        raise FileError(f"cannot write {path}: {fault.strerror or fault}") from fault


def check_writable(path: AnyPath) -> Path:
    """Fails now if writing is sure to fail later. Returns the file that would change, past any symlinks."""
    given = as_path(path)
    with write_errors(given):
        if is_stream(given):
            return given
        target = Path(os.path.realpath(given))
        if target.is_dir() or os.fspath(path).endswith(("/", os.sep)):
            fault = "it is a directory; name a file"
        elif target.is_symlink():
            fault = "it is a symbolic link that leads back to itself"
        elif not target.parent.is_dir():
            fault = f"the directory {target.parent} does not exist"
        elif not os.access(target.parent, os.W_OK) or (target.exists() and not os.access(target, os.W_OK)):
            fault = "permission denied"
        else:
            return target
    raise FileError(f"cannot write {given}: {fault}")


def check_folder_writable(path: AnyPath, names: Iterable[str] = ()) -> Path:
    """The same for a folder that will get files of these names. Only the folder itself may be missing."""
    given = as_path(path)
    with write_errors(given):
        target = Path(os.path.realpath(given))
        if target.exists() and not target.is_dir():
            raise FileError(f"cannot write {given}: it is a file; name a folder")
        if not target.exists():
            return check_writable(target)
        if not os.access(target, os.W_OK):
            raise FileError(f"cannot write {given}: permission denied")
    for name in names:
        check_writable(given / name)
    return target


@contextlib.contextmanager
def staged_folder(path: AnyPath) -> Iterator[Path]:
    """An empty folder, whose files reach `path` only once all are written. Other files there stay."""
    target = check_folder_writable(path)
    is_new = not target.exists()
    staging = (target.parent if is_new else target) / _temporary_name(target)
    with write_errors(Path(path)):
        staging.mkdir()
        try:
            yield staging
            written = list(staging.iterdir())
            for file in written:
                sync(file)
            for source in [staging] if is_new else written:
                rename_durably(source, target if is_new else target / source.name)
        finally:
            shutil.rmtree(staging, ignore_errors=True)


def _temporary_name(target: Path) -> str:
    return f".{target.name[:48]}.{secrets.token_hex(4)}.tmp"


def is_stream(path: Path) -> bool:
    """Whether this is a pipe or a device, which must be written to and never replaced."""
    return path.is_char_device() or path.is_fifo()


@contextlib.contextmanager
def atomic_write(path: AnyPath) -> Iterator[BinaryIO]:
    """A file that takes `path`'s place, and its permissions, only once it is whole and on the disk."""
    target = check_writable(path)
    with write_errors(Path(path)):
        if is_stream(target):
            with target.open("wb") as stream:
                yield stream
            return
        with temporary_beside(target) as temporary:
            with create_durably(temporary, like=target) as file:
                yield file
            rename_durably(temporary, target)


@contextlib.contextmanager
def temporary_beside(target: Path) -> Iterator[Path]:
    """A fresh name in the target's directory, where a rename is atomic. Nothing is left under it."""
    temporary = target.with_name(_temporary_name(target))
    try:
        yield temporary
    finally:
        temporary.unlink(missing_ok=True)


@contextlib.contextmanager
def create_durably(path: Path, like: Path) -> Iterator[BinaryIO]:
    """A new file, with the owner and permissions of `like` if that exists."""
    with path.open("xb") as file:
        # Only root may give a file away, and some file systems have no permissions.
        with contextlib.suppress(OSError):
            old = like.stat()
            path.chmod(old.st_mode & 0o777)
            if hasattr(os, "chown"):
                os.chown(path, old.st_uid, old.st_gid)
        yield file
        file.flush()
        os.fsync(file.fileno())


def sync(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file.fileno())


def _replace(source: Path, target: Path) -> None:
    """On Windows, virus scanners and indexers hold a new file for a moment."""
    if not files.OPEN_FILES_ARE_LOCKED:
        source.replace(target)
        return
    for pause in _PAUSES:
        with contextlib.suppress(PermissionError):
            source.replace(target)
            return
        time.sleep(pause)
    raise PermissionError("a program has it open, or permission is denied")


def rename_durably(source: Path, target: Path) -> None:
    _replace(source, target)
    # Not every system can sync a directory.
    with contextlib.suppress(OSError):
        directory = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(directory)
        finally:
            os.close(directory)


def refuse_overwriting(outputs: Iterable[AnyPath], source: AnyPath, what: str) -> None:
    """`source` holds `what`. Links and other spellings of one file count as the same."""
    for output in outputs:
        if is_same_file(output, source) and Path(output).is_file():
            raise UsageError(f"cannot write {output}: it holds {what}")
