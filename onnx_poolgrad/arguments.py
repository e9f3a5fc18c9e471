"""Checks the numbers that users pass."""

from __future__ import annotations

import math
from numbers import Integral, Real
from typing import Any

import numpy as np

from onnx_poolgrad.errors import UsageError


def is_integer(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def checked_count(name: str, value: int, least: int) -> int:
    if not is_integer(value) or value < least:
        raise UsageError(f"{name} is {value!r}, expected an integer of at least {least}")
    return int(value)


def checked_number(name: str, value: Any, below: float = math.inf) -> float:
    number = value.item() if isinstance(value, np.ndarray) and value.size == 1 else value
    is_huge = isinstance(number, int) and number.bit_length() > 1023  # float() would overflow.
    if is_huge or not isinstance(number, Real) or not 0 <= float(number) < below:
        limit = "" if below == math.inf else f" and below {below:g}"
        raise UsageError(f"{name} is {value!r}, expected a finite number of at least 0{limit}")
    return float(number)
