"""Holds signals back while the state is half changed."""

from __future__ import annotations

import contextlib
import functools
import signal
import threading
from collections.abc import Callable, Iterator

_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGALRM", "SIGUSR1", "SIGUSR2", "SIGBREAK")
_SIGNALS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Python's handlers, such as the one that raises KeyboardInterrupt, run once the block has ended."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    with contextlib.ExitStack() as postponed, contextlib.ExitStack() as restoring:
        for number in _SIGNALS:
            if callable(handler := signal.getsignal(number)):
                restoring.callback(signal.signal, number, handler)
                signal.signal(number, functools.partial(_postpone, postponed, handler))
        yield


def _postpone(later: contextlib.ExitStack, handler: Callable[..., object], *arguments: object) -> None:
    later.callback(handler, *arguments)
