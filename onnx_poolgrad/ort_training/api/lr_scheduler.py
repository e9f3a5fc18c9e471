"""The learning rate's schedule."""

from __future__ import annotations

import numpy as np

from onnx_poolgrad.ort_training.api.optimizer import Optimizer
from onnx_poolgrad.ort_training.errors import ApiError
from onnx_poolgrad.trainer.locking import locked


class LinearLRScheduler:
    """The rate rises from 0 to `initial_lr` during the warm-up, and then falls to 0 at the last step.

    It goes by the optimizer's count of steps, which is part of the optimizer's state.
    """

    def __init__(
        self, optimizer: Optimizer, warmup_step_count: int, total_step_count: int, initial_lr: float
    ) -> None:
        self._optimizer, self._lock = optimizer, optimizer._lock
        self._warmup, self._total = warmup_step_count, total_step_count
        if not 0 <= self._warmup <= self._total:
            raise ApiError(
                f"warmup_step_count is {warmup_step_count}, expected 0 to total_step_count, which is "
                f"{total_step_count}. onnxruntime-training 1.19 takes each for the other; "
                "if the script makes up for that, swap them back"
            )
        optimizer._progress.initial_learning_rate = float(np.float32(initial_lr))
        self.step()

    @locked
    def step(self) -> None:
        progress = self._optimizer._progress
        if progress.step < self._warmup:
            share = progress.step / self._warmup
        else:
            share = max(self._total - progress.step, 0) / max(self._total - self._warmup, 1)
        self._optimizer.set_learning_rate(progress.initial_learning_rate * float(np.float32(share)))
