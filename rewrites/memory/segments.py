"""Chooses where to cut a forward pass, so that a backward pass which repeats each segment peaks lowest.

During a segment's turn, memory holds its saved tensors, a few gradients, and what passes the earlier cuts.
In a CNN the first cuts are by far the largest. They need not be held all along: when their turn nears, the
start of the net runs one more time.
"""

from __future__ import annotations

import functools

import numpy as np

_MOST_CUTS = 150
_GRADIENTS_ALIVE = 2
_SLACK = 1.1
"""How far above the least possible peak to aim: that little room spares much of the repeated work."""
_EARLY_SHARES = (0.15, 0.2, 0.25)
"""Of the nodes that make an activation, how many may run a third time. More is not always thriftier."""


def best_cuts(crossing: np.ndarray, stored: np.ndarray, largest: np.ndarray) -> tuple[list[int], int]:
    """From the bytes that pass each place, are saved before it, and are made at it.

    Returns the places before which to cut, and the index of the first cut that is held all along.
    """
    end = len(crossing)
    stretches = np.array_split(np.arange(1, end), min(_MOST_CUTS, max(end - 1, 1)))
    places = [0, *(int(part[crossing[part].argmin()]) for part in stretches if len(part))]

    @functools.cache
    def need(start: int, stop: int) -> float:
        return float(stored[stop] - stored[start] + _GRADIENTS_ALIVE * largest[start:stop].max())

    def within(budget: float, early: float) -> list[int] | None:
        cheapest: dict[int, tuple[float, list[int]]] = {0: (0.0, [0])}

        def held(start: int, stop: int) -> float:
            return float(crossing[start]) if start <= early < stop else cheapest[start][0]

        for place in places:
            starts = [
                start for start in cheapest if place and held(start, place) + need(start, place) <= budget
            ]
            if starts:
                before, cuts = min((held(start, place), cheapest[start][1]) for start in starts)
                cheapest[place] = before + crossing[place], [*cuts, place]
            if place in cheapest and held(place, end) + need(place, end) <= budget:
                return cheapest[place][1]
        return None

    def least_budget(early: float) -> float:
        low, high = 0.0, need(0, end)
        for _ in range(10):
            middle = (low + high) / 2
            low, high = (low, middle) if within(middle, early) else (middle, high)
        return high

    makers = np.flatnonzero(largest) if largest.any() else [0]
    tried = ((least_budget(early), early) for early in np.quantile(makers, _EARLY_SHARES).tolist())
    plain, (thrifty, early) = least_budget(0), min(tried)
    budget, early = (thrifty, early) if _SLACK * thrifty < plain else (plain, 0)
    cuts = within(_SLACK * budget, early) or [0]
    return cuts, sum(cut <= early for cut in cuts) - 1
