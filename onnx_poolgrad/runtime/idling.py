"""Lets the host do something useful while a device runs a step."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Generic, TypeVar

_Item = TypeVar("_Item")
_TASK = contextvars.ContextVar[Callable[[], None] | None]("task", default=None)


@contextlib.contextmanager
def meanwhile(task: Callable[[], None] | None) -> Iterator[None]:
    """In this block and thread, a runner calls the task whenever it would wait."""
    token = _TASK.set(task)
    try:
        yield
    finally:
        _TASK.reset(token)


def use_wait() -> None:
    if task := _TASK.get():
        task()


class ReadAhead(Generic[_Item]):
    """Can read its next item early. What goes wrong then is raised when the item's turn comes."""

    def __init__(self, items: Iterator[_Item], send: Callable[[_Item], _Item]) -> None:
        self._items, self._send = items, send
        self._early: Future[_Item] | None = None

    def prepare(self) -> None:
        if self._early is None:
            self._early = Future()
            try:
                self._early.set_result(self._send(next(self._items)))
            except Exception as fault:
                self._early.set_exception(fault)

    def __next__(self) -> _Item:
        early, self._early = self._early, None
        return next(self._items) if early is None else early.result()
