"""Einsum's equations."""

from __future__ import annotations

import collections
import string
from collections.abc import Sequence


def einsum_terms(equation: str, ranks: Sequence[int]) -> tuple[list[str], str]:
    """A letter for each axis of the operands and of the result. ValueError if the ranks do not fit."""
    left, arrow, result = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    if not arrow:
        counts = collections.Counter(filter(str.isalpha, left))
        result = "..." + "".join(sorted(letter for letter, count in counts.items() if count == 1))
    hidden = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks, strict=True)]
    spare = "".join(letter for letter in string.ascii_letters if letter not in equation)[: max(hidden)]
    terms = [term.replace("...", spare[len(spare) - n :]) for term, n in zip(terms, hidden, strict=True)]
    if list(map(len, terms)) != list(ranks):
        raise ValueError(f"the equation {equation!r} does not fit operands of rank {list(ranks)}")
    return terms, result.replace("...", spare)
