"""Products of symbolic sizes, such as the batch times the heads. Equal products get the same symbol."""

from __future__ import annotations

import collections
import json
from collections.abc import Iterable

Dim = int | str | None
OWN_SYMBOL = "?"
"""Opens the symbols that inference makes up."""
_PRODUCT = f"{OWN_SYMBOL}*"


def is_product(dim: Dim) -> bool:
    return isinstance(dim, str) and dim.startswith(_PRODUCT)


def quotient(above: Iterable[Dim], below: Iterable[Dim] = ()) -> Dim:
    """One product of sizes over another. None unless it is known to leave no remainder."""
    top, bottom = _factors(above), _factors(below)
    if top is None or bottom is None or not bottom[0] or top[0] % bottom[0] or bottom[1] - top[1]:
        return None
    number, symbols = top[0] // bottom[0], sorted((top[1] - bottom[1]).elements())
    if not number or not symbols:
        return number
    return symbols[0] if number == len(symbols) == 1 else _PRODUCT + json.dumps([number, *symbols])


def _factors(dims: Iterable[Dim]) -> tuple[int, collections.Counter[str]] | None:
    number, symbols = 1, collections.Counter[str]()
    for dim in dims:
        for factor in json.loads(str(dim).removeprefix(_PRODUCT)) if is_product(dim) else [dim]:
            if isinstance(factor, str):
                symbols[factor] += 1
            elif factor is None or factor < 0:
                return None
            else:
                number *= factor
    return number, symbols
