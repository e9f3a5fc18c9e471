"""Puts the ranks' gradients together, as if one process had taken all their samples."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from onnx_poolgrad.errors import warn
from onnx_poolgrad.graph.nodes import dtype_of
from onnx_poolgrad.runtime import to_array
from onnx_poolgrad.schemas import GRAD_SUFFIX
from onnx_poolgrad.training.averaging import Kind, are_in_proportion
from onnx_poolgrad.training.objective import Objective
from onnx_poolgrad.training.parallel import Ranks, SharedBuffer
from onnx_poolgrad.training.sessions import Buffers, to_buffers


class Combiner:
    """`likes` has a tensor of the type and shape of each gradient, and of each next statistic."""

    def __init__(self, likes: Mapping[str, ir.Value], is_mean: bool, ranks: Ranks) -> None:
        self._is_mean, self._ranks = is_mean, ranks
        self._types = {name: dtype_of(like).numpy() for name, like in likes.items()}
        shapes = [like.shape.numpy() if like.shape else () for like in likes.values()]
        dtype = np.dtype(float if np.dtype(float) in self._types.values() else np.float32)
        self._buffer = SharedBuffer([(3,), *shapes], dtype)

    def combine(
        self, share: float, samples: int, loss: float, results: Buffers
    ) -> tuple[float, float, Buffers]:
        """Weighs gradients by each rank's share of the loss, and statistics by its samples."""
        totals, *listed = self._buffer.parts
        parts = dict(zip(self._types, listed, strict=True))
        with np.errstate(all="ignore"):
            if not share:
                self._buffer.whole.fill(0)
            else:
                totals[:] = share, samples, loss * share
                for name, part in parts.items():
                    weight = totals[0 if name.endswith(GRAD_SUFFIX) else 1]
                    np.multiply(to_array(results[name]), weight, part, dtype=part.dtype)
            self._ranks.add_up(self._buffer.whole)
            share, samples, loss = totals.tolist()
            divisor = share if self._is_mean and share else 1
            for name, part in parts.items():
                part /= divisor if name.endswith(GRAD_SUFFIX) else samples
            combined = {name: np.asarray(part, self._types[name]) for name, part in parts.items()}
        return share, loss / divisor, to_buffers(combined)


def warn_if_inexact(objective: Objective, divisors: list[list[float]]) -> None:
    """`divisors` are those of the parts of a batch: the ranks' shards, or the steps of one update."""
    if objective.averaging.kind == Kind.UNKNOWN:
        warn(
            "the graph does not show how its loss combines samples, so each part of a batch is weighted by "
            "its number of samples; the step may differ from that of one process on the whole batch"
        )
    elif not are_in_proportion(divisors):
        warn(
            "the loss has several means, over different numbers of items, and each part of a batch is "
            "weighted for the first; the step differs from that of one process on the whole batch"
        )
