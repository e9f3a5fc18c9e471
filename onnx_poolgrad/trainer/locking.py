"""Lets threads that share an object take turns."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any, TypeVar, cast

_Method = TypeVar("_Method", bound=Callable[..., Any])


class Lock:
    """A thread may take it again. A copy of its owner gets a new one."""

    def __init__(self) -> None:
        self.inner = threading.RLock()

    def __reduce__(self) -> tuple[type[Lock], tuple[()]]:
        return Lock, ()


def locked(method: _Method) -> _Method:
    """The method runs while its object's `_lock` is held."""

    @functools.wraps(method)
    def in_turn(self: Any, /, *arguments: Any, **keywords: Any) -> Any:
        with self._lock.inner:
            return method(self, *arguments, **keywords)

    return cast(_Method, in_turn)
