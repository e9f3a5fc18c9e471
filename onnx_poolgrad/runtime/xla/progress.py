"""Says that XLA is compiling, which can take minutes."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from collections.abc import Iterator

from onnx_poolgrad.errors import plain

_QUIET_SECONDS, _SECONDS_APART = 3, 15


@contextlib.contextmanager
def compiling(what: str) -> Iterator[None]:
    begun, is_over = time.monotonic(), threading.Event()

    def say(text: str) -> None:
        with contextlib.suppress(OSError, ValueError):
            print(f"{text} for {plain(what)}: {time.monotonic() - begun:.0f} s", file=sys.stderr, flush=True)

    def report() -> None:
        if not is_over.wait(_QUIET_SECONDS):
            say("compiling")
            while not is_over.wait(_SECONDS_APART):
                say("still compiling")
            say("done compiling")

    (thread := threading.Thread(target=report, daemon=True)).start()
    try:
        yield
    finally:
        is_over.set()
        thread.join()
