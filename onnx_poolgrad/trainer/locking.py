"""Lets threads that share an object take turns."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Concatenate, ParamSpec, Protocol, TypeVar


class Lock:
    """A thread may take it again. A copy of its owner gets a new one."""

    def __init__(self) -> None:
        self.inner = threading.RLock()

    def __reduce__(self) -> tuple[type[Lock], tuple[()]]:
        return Lock, ()


class _Guarded(Protocol):
    _lock: Lock


_Owner = TypeVar("_Owner", bound=_Guarded)
_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def locked(
    method: Callable[Concatenate[_Owner, _Arguments], _Result],
) -> Callable[Concatenate[_Owner, _Arguments], _Result]:
    """The method runs while its object's `_lock` is held."""

    @functools.wraps(method)
    def in_turn(self: _Owner, /, *arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> _Result:
        with self._lock.inner:
            return method(self, *arguments, **keywords)

    return in_turn
