"""Holds signals back while the state is half changed, or a step is under way."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` makes enums, in a fifth of a small step's time.
import contextlib
import functools
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

_NAMES = ("INT", "TERM", "HUP", "QUIT", "BREAK", "USR1", "USR2", "XCPU", "ALRM")
_SIGNALS = [number for name in _NAMES if (number := getattr(signal, f"SIG{name}", None))]


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Python's handlers, such as the one that raises KeyboardInterrupt, run once the block has ended."""
    with contextlib.ExitStack() as postponed, _catching(lambda _, old: callable(old), postponed.callback):
        yield


@contextlib.contextmanager
def noting_stops() -> Iterator[list[int]]:
    """Notes the signals that would end the process, so that the step under way ends and is saved."""
    received: list[int] = []
    # Under nohup a hang-up must go on being ignored.
    with _catching(
        lambda number, old: number == signal.SIGINT or old == signal.SIG_DFL,
        lambda _, number, frame: received.append(number),
    ):
        yield received


def _catching(is_chosen: Callable[[int, Any], bool], catch: Callable[..., Any]) -> contextlib.ExitStack:
    """`catch` gets the old handler before its arguments. Only the main thread has signals."""
    with contextlib.ExitStack() as restoring:
        for number in _SIGNALS if threading.current_thread() is threading.main_thread() else ():
            if is_chosen(number, old := _signal.getsignal(number)):
                restoring.callback(_signal.signal, number, old)
                _signal.signal(number, functools.partial(catch, old))
        return restoring.pop_all()
