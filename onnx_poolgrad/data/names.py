"""Matches the names of columns and classes, which people type in many ways."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Callable, Iterable

_WHOLE = re.compile(r"(-?\d+)[.,](?!000$)0+(?:e\+00)?")
_TRUTHS = {"false": "0", "true": "1"}


def tidy(name: str) -> str:
    """Without stray blanks. macOS spells an accented letter as two characters."""
    return " ".join(unicodedata.normalize("NFC", name).replace("\u200b", "").split())


def folded(name: str) -> str:
    """The same for any letter case, and for 1, 1.0 and True."""
    name = tidy(unicodedata.normalize("NFKC", name)).casefold()
    return whole[1] if (whole := _WHOLE.fullmatch(name)) else _TRUTHS.get(name, name)


def letters(name: str) -> str:
    """The same for `sepal length (cm)` and `sepal_length__cm_`, as skl2onnx calls that column."""
    return "".join(filter(str.isalnum, folded(name))) or name


class Names:
    """Finds a name's place. Letter case and blanks count only where they tell two names apart."""

    def __init__(self, names: Iterable[str], *looser: Callable[[str], str]) -> None:
        self._tables: dict[Callable[[str], str], dict[str, list[int]]] = {
            form: {} for form in (str, tidy, folded, *looser)
        }
        for place, name in enumerate(names):
            for form, table in self._tables.items():
                table.setdefault(form(name), []).append(place)

    def all(self, name: str) -> list[int]:
        """The places of those that match best."""
        return next(filter(None, (table.get(form(name)) for form, table in self._tables.items())), [])

    def find(self, name: str) -> int | None:
        places = self.all(name)
        return places[0] if len(places) == 1 else None
