"""The contenders that run in PyTorch: its own kernels in both layouts, oneDNN's, and the floor."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Tensor

from benchmarks.kernels.timing import Contender
from benchmarks.kernels.workloads import Array, Workload, allocate, as_channels_first, stored, stored_shape

aten = torch.ops.aten

# Takes the place of an output before the next is allocated, so that the next can have its memory.
NOTHING = torch.empty(0)


class Peer(ABC):
    """PyTorch's own one-axis pools run as two-axis pools of height 1, and so do these."""

    y: Tensor
    dx: Tensor

    def __init__(self, workload: Workload) -> None:
        self.workload = workload
        self.lifted = int(len(workload.x_shape) == 3)
        self.rank = len(workload.x_shape) - 2 + self.lifted

    @abstractmethod
    def run_forward(self) -> None: ...

    @abstractmethod
    def run_backward(self) -> None: ...

    def forward(self) -> Contender:
        return Contender(self.run_forward, lambda: self._array(self.y))

    def backward(self) -> Contender:
        self.run_forward()
        return Contender(self.run_backward, lambda: self._array(self.dx))

    def both(self) -> Contender:
        def run() -> None:
            self.run_forward()
            self.run_backward()

        return Contender(run, lambda: self._array(self.dx))

    def _lift(self, values: Any, fill: int) -> list[int]:
        return [fill] * self.lifted + list(values)

    def _lift_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*shape[:2], *self._lift(shape[2:], 1))

    def _array(self, tensor: Tensor) -> Array:
        array = tensor.detach().to_dense().cpu().numpy()
        return array[:, :, 0] if self.lifted else array

    def _arguments(self) -> tuple[Any, ...]:
        if self.workload.is_adaptive:
            return (self._lift(self.workload.attributes["output_size"], 1),)
        window = self.workload.window
        geometry = (
            self._lift(window.kernel_shape, 1),
            self._lift(window.strides, 1),
            self._lift(window.pads[: window.rank], 0),
        )
        if self.workload.is_max:
            return (*geometry, self._lift(window.dilations, 1), window.ceil_mode)
        return (*geometry, window.ceil_mode, bool(self.workload.attributes.get("count_include_pad")), None)

    def _op(self, name: str) -> Any:
        return getattr(aten, name.format(f"pool{self.rank}d"))


class PyTorch(Peer):
    """Outputs are preallocated for every op that has a native `out` form."""

    def __init__(self, workload: Workload, x: Array, dy: Array, channels_last: bool = False) -> None:
        super().__init__(workload)

        def tensor(array: Array) -> Tensor:
            return torch.from_numpy(as_channels_first(array, channels_last))

        def output(shape: tuple[int, ...], dtype: DTypeLike = np.float32) -> Tensor:
            return tensor(allocate(stored_shape(self._lift_shape(shape), channels_last), dtype))

        self.x, self.dy = (
            tensor(stored(a.reshape(self._lift_shape(a.shape)), channels_last)) for a in (x, dy)
        )
        self.y, self.dx = output(workload.y_shape), output(workload.x_shape)
        self.indices = output(workload.y_shape, np.int64) if workload.is_max else None
        self.arguments = self._arguments()

    def run_forward(self) -> None:
        if self.workload.is_max:
            op = self._op("adaptive_max_{}" if self.workload.is_adaptive else "max_{}_with_indices")
            op.out(self.x, *self.arguments, out=self.y, indices=self.indices)
        elif self.rank == 3 and not self.x.is_contiguous():
            self.y = self._op("adaptive_avg_{}" if self.workload.is_adaptive else "avg_{}")(
                self.x, *self.arguments
            )
        else:
            op = self._op("adaptive_avg_{}" if self.workload.is_adaptive else "avg_{}")
            op.out(self.x, *self.arguments, out=self.y)

    def run_backward(self) -> None:
        pool, given = self.workload.pool, (self.dy, self.x)
        # The `out` forms of the 3-D averages write a channels-last tensor as if it were channels first.
        takes_out = self.rank == 2 or self.dy.is_contiguous()
        if not self.workload.is_max and (not takes_out or (self.workload.is_adaptive and self.rank == 2)):
            self.dx = NOTHING
            self._allocate_backward()
        elif pool == "max":
            op = self._op("max_{}_with_indices_backward")
            op.grad_input(*given, *self.arguments, self.indices, grad_input=self.dx)
        elif pool == "adaptive_max":
            self._op("adaptive_max_{}_backward").grad_input(*given, self.indices, grad_input=self.dx)
        elif pool == "average":
            self._op("avg_{}_backward").grad_input(*given, *self.arguments, grad_input=self.dx)
        else:
            aten.adaptive_avg_pool3d_backward.grad_input(*given, grad_input=self.dx)

    def _allocate_backward(self) -> None:
        if self.workload.is_adaptive:
            self.dx = self._op("_adaptive_avg_{}_backward")(self.dy, self.x)
        else:
            self.dx = self._op("avg_{}_backward")(self.dy, self.x, *self.arguments)

    def flat_indices(self) -> Array:
        """The winners as ONNX numbers them: over the whole of X, where PyTorch counts within a plane."""
        assert self.indices is not None
        self.run_forward()
        batch, channels, *plane = self.workload.x_shape
        starts = np.arange(batch * channels).reshape(batch, channels, *[1] * len(plane)) * math.prod(plane)
        return stored(self._array(self.indices) + starts, channels_last=False, dtype=np.int64)


class OneDnn(Peer):
    """Sliding windows only. These ops allocate their own outputs."""

    def __init__(self, workload: Workload, x: Array, dy: Array, blocked: bool) -> None:
        super().__init__(workload)
        self.x, self.dy = (self._tensor(array, blocked) for array in (x, dy))
        self.x.requires_grad_()  # or the forward pass keeps no winners
        self.arguments = self._arguments()
        self.name = "mkldnn_max_{}" if workload.is_max else "avg_{}"

    @staticmethod
    def can_run(workload: Workload) -> bool:
        available: bool = torch.backends.mkldnn.is_available()  # type: ignore[no-untyped-call]
        return available and not workload.is_adaptive and max(workload.window.dilations) == 1

    def run_forward(self) -> None:
        self.y = NOTHING
        self.y = self._op(self.name)(self.x, *self.arguments)

    def run_backward(self) -> None:
        self.dx = NOTHING
        with torch.no_grad():
            if self.workload.is_max:
                self.dx = self._op(self.name + "_backward")(self.dy, self.y, self.x, *self.arguments)
            else:
                self.dx = self._op(self.name + "_backward")(self.dy, self.x, *self.arguments)

    def _tensor(self, array: Array, blocked: bool) -> Tensor:
        tensor = torch.from_numpy(array.reshape(self._lift_shape(array.shape))).to_mkldnn()
        if not blocked:
            return tensor
        # Only a convolution hands out oneDNN's blocked layout, so apply one that changes nothing.
        channels, ones = array.shape[1], [1] * self.rank
        identity = torch.eye(channels).reshape(channels, channels, *ones).to_mkldnn()
        return torch.mkldnn_convolution(tensor, identity, None, [0] * self.rank, ones, ones, 1)


def floor(workload: Workload) -> Contender:
    """Reads as many bytes as the backward op's inputs hold, and fills a dX with ordinary stores."""
    winner_bytes = {"max": 1, "adaptive_max": 8}.get(workload.pool, 0)
    inputs = torch.from_numpy(allocate((math.prod(workload.y_shape) * (4 + winner_bytes) // 4,))).fill_(1)
    dx = torch.from_numpy(allocate(workload.x_shape))

    def run() -> None:
        inputs.sum()
        dx.fill_(1)  # not 0, which some CPUs write far faster than any real data

    return Contender(run, None)
