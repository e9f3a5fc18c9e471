"""Picks names by glob."""

from __future__ import annotations

import difflib
import fnmatch
from collections.abc import Collection, Iterable

from onnx_poolgrad.errors import UsageError

Patterns = str | Iterable[str] | None

_SUGGESTIONS = 6


def listed(patterns: Patterns) -> list[str]:
    return [patterns] if isinstance(patterns, str) else list(patterns or ())


def matching(patterns: Iterable[str], names: Collection[str], option: str, kind: str) -> list[str]:
    """The names that the patterns match. One that is itself a name, brackets and all, matches only that."""
    found: list[str] = []
    for pattern in patterns:
        matches = [pattern] if pattern in names else [n for n in names if fnmatch.fnmatchcase(n, pattern)]
        if not matches:
            raise UsageError(f"{option} {pattern!r} matches no {kind}; {near_names(pattern, names)}")
        found += matches
    return list(dict.fromkeys(found))


def matches_any(name: str, patterns: Iterable[str]) -> bool:
    return any(name == pattern or fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


def near_names(pattern: str, names: Collection[str]) -> str:
    if not names:
        return "the model has none"
    core = pattern.strip("*").lower()
    containing = [name for name in names if core in name.lower()]
    similar = difflib.get_close_matches(core, names, _SUGGESTIONS, cutoff=0)
    return "the nearest are " + ", ".join(list(dict.fromkeys(containing + similar))[:_SUGGESTIONS])
