"""Keeps two live commands from writing one file."""

from __future__ import annotations

import contextlib
import errno
import os
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path

from onnx_poolgrad.errors import UsageError, warn
from onnx_poolgrad.io.safe_writing import check_writable, is_stream, write_errors

_HELD_ELSEWHERE = (errno.EAGAIN, errno.EACCES)
_LONGEST_NAME = 48


@contextlib.contextmanager
def locked(path: str) -> Iterator[None]:
    """The system's lock, which ends with the process. It is on a file of its own, as saving replaces `path`.

    The filelock package would leave that file behind.
    """
    target = check_writable(path)
    if is_stream(target):
        yield
        return
    rest = target.name[_LONGEST_NAME:]
    lock = target.with_name(f".{target.name[:_LONGEST_NAME]}{zlib.crc32(os.fsencode(rest)) or ''}.lock")
    with write_errors(Path(path)):
        descriptor = _acquire(lock, path)
    try:
        yield
    finally:
        # POSIX must remove the file while it is locked. Windows removes it only once nobody has it open.
        if sys.platform == "win32":
            os.close(descriptor)
        with contextlib.suppress(OSError):
            lock.unlink()
        if sys.platform != "win32":
            os.close(descriptor)


def _acquire(lock: Path, path: str) -> int:
    while True:
        with contextlib.ExitStack() as closing:
            is_anothers = lock.exists() and not os.access(lock, os.W_OK)
            descriptor = os.open(lock, os.O_RDONLY if is_anothers else os.O_RDWR | os.O_CREAT, 0o666)
            closing.callback(os.close, descriptor)
            try:
                _lock(descriptor)
            except OSError as fault:
                if fault.errno in _HELD_ELSEWHERE:
                    raise UsageError(
                        f"another run that is still alive writes {path}; stop it, or name another file"
                    ) from None
                warn(f"the file system has no locks ({fault.strerror}), so let no other run write {path}")
            # The last holder may have removed the file since it was opened here.
            with contextlib.suppress(FileNotFoundError):
                if os.path.samestat(os.fstat(descriptor), lock.stat()):
                    closing.pop_all()
                    return descriptor


def _lock(descriptor: int) -> None:
    if sys.platform == "win32":
        import msvcrt

        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
    else:
        import fcntl

        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
