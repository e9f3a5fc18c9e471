"""Puts the gradients of several runs and ranks together, as if one run had taken all their samples."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from onnx_poolgrad.format.keys import GRAD_SUFFIX
from onnx_poolgrad.graph.nodes import dtype_of
from onnx_poolgrad.runtime.opening import to_array
from onnx_poolgrad.runtime.sessions import Buffers, to_buffers
from onnx_poolgrad.trainer.parallel import Ranks, SharedBuffer


class Combiner:
    """`likes` has a tensor of the type and shape of each gradient, and of each next statistic."""

    def __init__(self, likes: Mapping[str, ir.Value], ranks: Ranks) -> None:
        self._ranks = ranks
        self._types = {name: dtype_of(like).numpy() for name, like in likes.items()}
        shapes = [like.shape.numpy() if like.shape else () for like in likes.values()]
        dtype = np.dtype(float if np.dtype(float) in self._types.values() else np.float32)
        self._buffer = SharedBuffer([(2,), *shapes], dtype)
        self._totals, *listed = self._buffer.parts
        self._parts = dict(zip(self._types, listed, strict=True))

    def clear(self) -> None:
        self._buffer.whole.fill(0)

    def add(self, weight: float, samples: float, loss: float, results: Buffers) -> None:
        """The loss and the gradients count by `weight`, and the statistics by `samples`."""
        with np.errstate(all="ignore"):
            self._totals += samples, loss * weight
            for name, part in self._parts.items():
                factor = weight if name.endswith(GRAD_SUFFIX) else samples
                part += np.multiply(to_array(results[name]), factor, dtype=part.dtype)

    def total(self) -> tuple[float, Buffers]:
        """The loss and the results, over all ranks."""
        samples, loss = self._ranks.add_up(self._buffer.whole)[:2].tolist()
        with np.errstate(all="ignore"):
            for name, part in self._parts.items():
                if not name.endswith(GRAD_SUFFIX):
                    part /= samples
            combined = {name: np.asarray(part, self._types[name]) for name, part in self._parts.items()}
        return loss, to_buffers(combined)
