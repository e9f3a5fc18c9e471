"""Checks contenders, and times them in turns."""

from __future__ import annotations

import resource
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from benchmarks.kernels.workloads import Array

# A turn has as many calls as fit in this time. A call longer than the second needs no warming up.
TURN_SECONDS = 0.004
LONG_CALL_SECONDS = 0.03
TRIES, STRAY_PAGE_FAULTS = 8, 2
TOLERANCES = {"float32": 1e-5, "float16": 1e-3, "bfloat16": 8e-3}


class WrongResultError(Exception):
    pass


@dataclass(frozen=True)
class Contender:
    call: Callable[[], object]
    result: Callable[[], Array] | None  # the last call's, channels first; None for the floor, which has none


@dataclass(frozen=True)
class Timing:
    milliseconds: float  # the median of the turns
    spread: float  # their interquartile range, as a share of the median


def check(name: str, contender: Contender, expected: Array) -> None:
    """Compares the last images of the result with `expected`."""
    contender.call()
    if contender.result is None:
        return
    actual = contender.result()[-len(expected) :]
    limit = TOLERANCES[actual.dtype.name] * float(np.abs(expected).max())
    for image, wanted in zip(actual, expected, strict=True):
        error = float(np.abs(image.astype(np.float32) - wanted).max())
        if not error <= limit:  # NaN fails too
            raise WrongResultError(f"{name} is off by {error:.3g}, expected at most {limit:.3g}")


def race(contenders: Mapping[str, Contender], rounds: int) -> dict[str, Timing]:
    """Each round gives every contender one turn, so that a change in the machine's load reaches them all."""
    turns: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, contender in contenders.items():
            _wait_for_idle_threads()
            turns[name].append(_take_turn(contender.call))
    timings = {}
    for name, seconds in turns.items():
        low, median, high = np.percentile(seconds, [25, 50, 75])
        timings[name] = Timing(float(median * 1e3), float((high - low) / median))
    return timings


def _take_turn(call: Callable[[], object]) -> float:
    first = _seconds(call)
    if first > LONG_CALL_SECONDS:
        return first
    return float(np.median([_seconds(call) for _ in range(max(1, round(TURN_SECONDS / first)))]))


def _seconds(call: Callable[[], object]) -> float:
    """A call that had to page in fresh memory timed the allocator, and gets another try."""
    for _ in range(TRIES):
        faults = _page_faults()
        start = time.perf_counter()
        call()
        seconds = time.perf_counter() - start
        if _page_faults() - faults <= STRAY_PAGE_FAULTS:
            break
    return seconds


def _page_faults() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt


def _wait_for_idle_threads() -> None:
    """A thread pool spins for a while after its work, and would take a core from the next contender."""
    for _ in range(50):
        before = time.process_time()
        time.sleep(0.005)
        if time.process_time() - before < 0.001:
            return
