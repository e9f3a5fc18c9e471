"""Picks tensors by glob."""

from __future__ import annotations

import difflib
import fnmatch
import re
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from typing import Generic, TypeVar

from onnx_poolgrad.errors import UsageError

Patterns = str | Iterable[str] | None
Item = TypeVar("Item", bound=Hashable)

_SUGGESTIONS = 6


def listed(patterns: Patterns) -> list[str]:
    return [patterns] if isinstance(patterns, str) else list(patterns or ())


class Finder(Generic[Item]):
    """Finds items by any of their names, of which the first is their own."""

    def __init__(self, names: Mapping[Item, Sequence[str]], looks_inside: bool = True) -> None:
        """With `looks_inside`, a module's path finds all that is in the module."""
        self._names, self._looks_inside = names, looks_inside

    def among(self, items: Iterable[Item]) -> Finder[Item]:
        return Finder({item: self._names[item] for item in items}, self._looks_inside)

    def find(self, pattern: str) -> list[Item]:
        """An item's own name, brackets and all, finds only that."""
        if own := [item for item, names in self._names.items() if names[0] == pattern]:
            return own
        fits = re.compile(fnmatch.translate(pattern)).match
        inside = (f"{pattern}.",) * self._looks_inside
        return [
            item
            for item, names in self._names.items()
            if any(name == pattern or fits(name) or name.startswith(inside) for name in names)
        ]

    def matching(self, patterns: Iterable[str], option: str, kind: str) -> list[Item]:
        """What the patterns find. Each must find something."""
        found: list[Item] = []
        for pattern in patterns:
            if not (matches := self.find(pattern)):
                known = [names[0] for names in self._names.values()]
                raise UsageError(f"{option} {pattern!r} matches no {kind}; {near_names(pattern, known)}")
            found += matches
        return list(dict.fromkeys(found))


def near_names(pattern: str, names: Collection[str]) -> str:
    if not names:
        return "the model has none"
    core = pattern.strip("*").lower()
    containing = [name for name in names if core in name.lower()]
    similar = difflib.get_close_matches(core, names, _SUGGESTIONS, cutoff=0)
    return "the nearest are " + ", ".join(list(dict.fromkeys(containing + similar))[:_SUGGESTIONS])
