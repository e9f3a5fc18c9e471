"""Terminal output in which names from a model stay text."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Collection, Iterable, Sequence
from typing import TYPE_CHECKING

from onnx_poolgrad.errors import plain

if TYPE_CHECKING:
    from rich.console import Console

_UNWRAPPED = 10_000


def console() -> Console:
    """A console without markup. Piped output is not wrapped or cut."""
    from rich.console import Console

    stream = sys.stdout
    if hasattr(stream, "reconfigure"):
        stream.reconfigure(errors="backslashreplace")
    width = None if stream.isatty() else _UNWRAPPED
    return Console(file=stream, markup=False, emoji=False, highlight=False, width=width)


def write_utf8() -> None:
    """Python on Windows writes to pipes and files in a code page, which lacks most characters."""
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure") and not os.environ.get("PYTHONIOENCODING"):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")


def say(text: str = "") -> None:
    # Not through rich, which ends the process at once if the reader has gone.
    print(plain(text), file=console().file, flush=True)


def report(kind: str, message: str) -> None:
    """An error or a warning, on stderr. Work goes on without it if that is closed or full."""
    with contextlib.suppress(OSError):
        print(f"onnx-poolgrad: {kind}: " + "\n".join(map(plain, message.split("\n"))), file=sys.stderr)


def abandon_stdout() -> None:
    """After a failed write: Python flushes stdout again at exit, and would complain."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def show_table(
    header: Sequence[str], rows: Iterable[Sequence[object]], numeric: Collection[str] = ()
) -> None:
    from rich.table import Table

    table = Table(box=None, pad_edge=False)
    for title in header:
        table.add_column(title, justify="right" if title in numeric else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(plain, row))
    terminal = console()
    with terminal.capture() as captured:
        terminal.print(table)
    print(*(line.rstrip() for line in captured.get().splitlines()), sep="\n")
