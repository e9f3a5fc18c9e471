"""PyTorch's float64 gradient, taken on the same side of each kink as a float32 run.

Among millions of cells, a few ReLU inputs lie within rounding of 0, and a few pool windows have two maxima
within rounding of each other. Either side is right, yet the choice moves the gradient by far more.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode


class SameSides(TorchFunctionMode):
    """Makes each ReLU, and a max pool after one, choose as another run did."""

    def __init__(self, rectified: Iterable[Tensor]) -> None:
        """Takes the results of that run's ReLUs, in order."""
        super().__init__()
        self._rectified, self._last = iter(rectified), torch.empty(0)
        self.flips = {"ReLU": 0, "max pool": 0}
        self.margin = 0.0
        """The most that a choice changed a result, as a share of its layer's largest."""

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        own = function(*args, **(kwargs or {}))
        if function in (Tensor.relu, functional.relu):
            self._last = next(self._rectified)
            return self._noted("ReLU", own, args[0] * (self._last > 0))
        if function is functional.max_pool2d:
            _, winners = function(self._last, *args[1:], **{**(kwargs or {}), "return_indices": True})
            return self._noted("max pool", own, args[0].flatten(2).gather(2, winners.flatten(2)).view_as(own))
        return own

    def _noted(self, kind: str, own: Tensor, chosen: Tensor) -> Tensor:
        self.flips[kind] += int((own != chosen).sum())
        self.margin = max(self.margin, ((own - chosen).abs().max() / own.abs().max()).item())
        return chosen
