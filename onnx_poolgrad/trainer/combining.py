"""Puts the gradients of several runs and ranks together, as if one run had taken all their samples."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from onnx_poolgrad.graph.facts import Fact
from onnx_poolgrad.runtime.opening import to_array
from onnx_poolgrad.runtime.sessions import Buffers, to_buffers
from onnx_poolgrad.trainer.parallel import Ranks


class Combiner:
    def __init__(self, gradients: Mapping[str, Fact], statistics: Mapping[str, Fact], ranks: Ranks) -> None:
        self._ranks, self._gradients, facts = ranks, gradients, {**gradients, **statistics}
        self._types = {name: (fact.dtype or ir.DataType.FLOAT).numpy() for name, fact in facts.items()}
        shapes = [ir.Shape(fact.dims or ()).numpy() for fact in facts.values()]
        dtype = np.dtype(float if np.dtype(float) in self._types.values() else np.float32)
        # All lie end to end, after the samples and the loss, so that one all-reduce sums them.
        ends = np.cumsum([2, *map(math.prod, shapes)])
        self._whole = np.zeros(ends[-1], dtype)
        self._totals, *pieces = np.split(self._whole, ends[:-1])
        listed = map(np.ndarray.reshape, pieces, shapes)
        self._parts = dict(zip(self._types, listed, strict=True))

    def clear(self) -> None:
        self._whole.fill(0)

    def add(self, weight: float, samples: float, loss: float, results: Buffers) -> None:
        """The loss and the gradients count by `weight`, and the statistics by `samples`."""
        with np.errstate(all="ignore"):
            self._totals += samples, loss * weight
            for name, part in self._parts.items():
                factor = weight if name in self._gradients else samples
                part += np.multiply(to_array(results[name]), factor, dtype=part.dtype)

    def total(self) -> tuple[float, Buffers]:
        """The loss and the results, over all ranks."""
        samples, loss = self._ranks.add_up(self._whole)[:2].tolist()
        with np.errstate(all="ignore"):
            for name, part in self._parts.items():
                if name not in self._gradients:
                    part /= samples
            combined = {name: np.asarray(part, self._types[name]) for name, part in self._parts.items()}
        return loss, to_buffers(combined)
