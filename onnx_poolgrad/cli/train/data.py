"""The data of `train`: its arguments, and the files behind them."""

from __future__ import annotations

import argparse
import hashlib
import os
from dataclasses import dataclass

from onnx_poolgrad.cli.data_options import open_data
from onnx_poolgrad.data.sources import Source, hold_out
from onnx_poolgrad.data.stored import StoredData


@dataclass(frozen=True)
class TrainingData:
    training: Source
    held_out: Source | None
    scored_from: StoredData
    fraction: float | None

    @classmethod
    def open(cls, options: argparse.Namespace, outputs: list[str]) -> TrainingData:
        """Refuses `outputs` that would change the data."""
        fraction = _fraction(options.held_out)
        paths = {"the data": options.data}
        if options.held_out and fraction is None:
            paths["the held-out data"] = options.held_out
        data, *others = sources = open_data(options, paths, outputs)
        training, held_out = (
            (data, next(iter(others), None)) if fraction is None else hold_out(data, fraction)
        )
        return cls(training, held_out, sources[-1], fraction)

    def held_out_digest(self, settings: str) -> str:
        """Of its content, wherever that lies."""
        content = self.scored_from.content()
        return hashlib.sha256(repr((content, self.fraction, settings)).encode()).hexdigest()


def _fraction(text: str | None) -> float | None:
    """A file that is named like a number is still a file."""
    if not text or os.path.lexists(text):
        return None
    try:
        return float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        return None
