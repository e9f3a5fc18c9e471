"""Proves beforehand that an update stays finite, since one in place cannot be taken back."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnx_poolgrad.export.optimizers import AdamW, Optimizer, Sgd
from onnx_poolgrad.format.roles import MASTER_SUFFIX, STATE_PREFIX
from onnx_poolgrad.graph.known_values import Array

LIMIT = 1e28
"""Far enough below the largest float32 for any rounding, any product on the way, and a sum over all items."""

_UNDER_A_ROOT = ("/exp_avg_sq", "/bias_correction1", "/bias_correction2")


class Bounds(NamedTuple):
    """No weight, and no moment, is larger in magnitude. Infinite where nothing is known."""

    weights: float = 0.0
    moments: float = 0.0

    def with_size(self, name: str, size: float) -> Bounds:
        size = math.inf if math.isnan(size) else size
        if name.startswith(STATE_PREFIX) and not name.endswith(MASTER_SUFFIX):
            return Bounds(self.weights, max(self.moments, size))
        return Bounds(max(self.weights, size), self.moments)

    def with_tensor(self, name: str, array: Array) -> Bounds:
        if not array.size:
            return self
        with np.errstate(invalid="ignore"):
            low, high = float(array.min()), float(array.max())
        return self.with_size(name, math.inf if low < 0 and name.endswith(_UNDER_A_ROOT) else max(-low, high))

    def after(self, optimizer: Optimizer | None, rate: float, norm: float) -> Bounds:
        """Those that hold after an update by gradients of this norm."""
        if isinstance(optimizer, Sgd):
            velocity = optimizer.momentum * self.moments + norm + optimizer.weight_decay * self.weights
            return Bounds(self.weights + rate * velocity, velocity)
        if not isinstance(optimizer, AdamW) or not least_divisor(optimizer):
            return Bounds(math.inf, math.inf)
        # Each moment, and each bias correction, is a weighted mean of its old value and one of these.
        moments = max(self.moments, norm * norm, 1)
        change = max(rate, 1) * moments / least_divisor(optimizer)
        return Bounds(self.weights * max(1, abs(1 - rate * optimizer.weight_decay)) + change, moments)

    def are_finite(self, dtype: ir.DataType | None) -> bool:
        """Whether their sum is, which is how the graph tells."""
        return self.weights + self.moments < float(
            np.finfo(np.float64 if dtype == ir.DataType.DOUBLE else np.float32).max
        )

    def are_within(self, weight_limit: float) -> bool:
        return self.weights < min(weight_limit, LIMIT) and self.moments < LIMIT


def least_divisor(optimizer: AdamW) -> float:
    """Of the first moment in an update. 0 if it is too small to prove anything."""
    first, second = (1 - beta for beta in optimizer.betas)
    return 0 if optimizer.eps * second < 1 / LIMIT else min(optimizer.eps, 1) * first * math.sqrt(second)
