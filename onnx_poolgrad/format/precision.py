"""The precision in which a step graph trains, or in which a forward model is to be trained."""

from __future__ import annotations

from collections.abc import Mapping

from onnx_poolgrad.choices import PRECISIONS
from onnx_poolgrad.errors import ModelError, UsageError

PRECISION_KEY = "onnx_poolgrad.precision"


def checked_precision(precision: str | None) -> str | None:
    if precision is not None and not (isinstance(precision, str) and precision in PRECISIONS):
        raise UsageError(f"unknown precision {precision!r}; choose one of {', '.join(PRECISIONS)}")
    return precision


def precision_in(metadata: Mapping[str, str]) -> str:
    if (precision := metadata.get(PRECISION_KEY, "float32")) not in PRECISIONS:
        raise ModelError(f"the metadata entry {PRECISION_KEY} is damaged")
    return precision
