"""Plain files: opening with clear errors, and atomic writes."""

from __future__ import annotations

import contextlib
import os
import secrets
import stat
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

from onnx_poolgrad.errors import FileError, UsageError

AnyPath = str | os.PathLike[str]

HEAD_BYTES = 4096
"""As much of a file's start as `recognise` looks at."""

# Offset, signature, and what a file with it is.
_SIGNATURES = (
    (0, b"version https://git-lfs", "a Git LFS pointer (`git lfs pull` fetches the real file)"),
    (0, b"/annex/objects/", "a git-annex pointer (`git annex get` fetches the real file)"),
    (4, b"ORTM", "an .ort file, onnxruntime's own format (use the .onnx file that it was made from)"),
    (4, b"ODTC", "an onnxruntime-training checkpoint (`rewrite` takes it as --checkpoint)"),
    (4, b"TFL3", "a TensorFlow Lite model"),
    (0, b"\x93NUMPY", "a NumPy .npy file"),
    (0, b"\x89HDF", "an HDF5 file"),
    (0, b"\x1f\x8b", "a gzip archive"),
    (0, b"GGUF", "a GGUF file"),
    (8, b'{"', "a safetensors file"),
    *((0, bytes([0x80, protocol]), "a pickle or an old PyTorch checkpoint") for protocol in range(2, 6)),
)


def recognise(head: bytes) -> str | None:
    """What a file that starts so is, for telling a user who gave the wrong one."""
    if not head:
        return "empty"
    if head.startswith(b"PK"):
        if b".pkl" in head or b"/archive_format" in head:
            return "a PyTorch checkpoint"
        return "a NumPy .npz archive" if b".npy" in head else "a zip archive"
    for offset, signature, kind in _SIGNATURES:
        if head.startswith(signature, offset):
            return kind
    if head.lstrip().lower().startswith((b"<!doctype html", b"<html")):
        return "a web page, perhaps from a failed download"
    return "text" if all(byte >= 0x20 or byte in b"\t\r\n" for byte in head) else None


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
    temporary = target.with_name(f".{target.name[:48]}.{secrets.token_hex(4)}.tmp")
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


def rename_durably(source: Path, target: Path) -> None:
    source.replace(target)
    # Not every system can sync a directory.
    with contextlib.suppress(OSError):
        directory = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(directory)
        finally:
            os.close(directory)


def refuse_overwriting(outputs: Iterable[AnyPath | None], inputs: Mapping[str, AnyPath | None]) -> None:
    """`inputs` are by what they hold. Links and other spellings of one file count as the same."""
    for output in filter(None, outputs):
        for what, source in inputs.items():
            with contextlib.suppress(OSError):
                if source and Path(output).is_file() and Path(output).samefile(source):
                    raise UsageError(f"cannot write {output}: it holds {what}")
