"""Lines up the contenders of each suite, checks them against PyTorch, and times them."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable
from dataclasses import dataclass, field

import ml_dtypes
import numpy as np
import torch

from benchmarks.kernels import names
from benchmarks.kernels.peers import OneDnn, Peer, PyTorch, floor
from benchmarks.kernels.sessions import Sessions
from benchmarks.kernels.timing import Contender, Timing, check, race
from benchmarks.kernels.workloads import Array, Workload, random_values

# A dX of this size is taken to be beyond the cache.
BEYOND_CACHE_BYTES = 40_000_000


@dataclass
class Row:
    """One workload's results in one suite."""

    suite: str
    threads: int
    workload: str
    timings: dict[str, Timing]
    scratch_bytes: dict[str, int] = field(default_factory=dict)


class Lineup:
    def __init__(self, workload: Workload, threads: int) -> None:
        self.workload, self.threads = workload, threads
        self.x, self.dy = random_values(workload.x_shape, seed=1), random_values(workload.y_shape, seed=2)
        self.ours = Sessions(workload, self.x, self.dy, threads)
        self.ours_last = Sessions(workload, self.x, self.dy, threads, channels_last=True)

    def expected(self, suite: str, images: int | None = None) -> Array:
        """PyTorch's answer, for the last `images` of the batch or for all."""
        images = images or len(self.x)
        judge = PyTorch(self.workload.with_batch(images), self.x[-images:], self.dy[-images:])
        contender = judge.forward() if suite == names.FORWARD else judge.backward()
        contender.call()
        assert contender.result is not None
        return contender.result()

    def capped(self) -> dict[str, Contender]:
        return {names.OURS: self.ours.backward(), **self._peers(Peer.backward)}

    def backward(self) -> dict[str, Contender]:
        contenders = {
            **self.capped(),
            names.FLOOR: floor(self.workload),
            names.OURS_LAST: self.ours_last.backward(),
        }
        for name, dtype in ((names.FLOAT16, np.float16), (names.BFLOAT16, ml_dtypes.bfloat16)):
            contenders[name] = Sessions(self.workload, self.x, self.dy, self.threads, dtype=dtype).backward()
        if self.workload.pool == "max":
            indices = PyTorch(self.workload, self.x, self.dy).flat_indices()
            contenders[names.FROM_INDICES] = self.ours.backward_from_indices(indices)
            contenders[names.FROM_X] = self.ours.backward_from_x()
        contenders[names.STANDARD] = self.ours.backward(target="standard")
        return contenders

    def both(self) -> dict[str, Contender]:
        contenders = {
            names.OURS: self.ours.both(),
            names.OURS_LAST: self.ours_last.both(),
            **self._peers(Peer.both),
        }
        if not self.workload.is_adaptive:
            contenders[names.STOCK] = self.ours.stock_both()
        return contenders

    def forward(self) -> dict[str, Contender]:
        ours = {names.OURS: self.ours.forward(), names.OURS_LAST: self.ours_last.forward()}
        return {**ours, **self._peers(Peer.forward)}

    def _peers(self, contender: Callable[[Peer], Contender]) -> dict[str, Contender]:
        given = (self.workload, self.x, self.dy)
        peers: dict[str, Peer] = {names.PYTORCH: PyTorch(*given), names.PYTORCH_LAST: PyTorch(*given, True)}
        if OneDnn.can_run(self.workload):
            peers |= {names.ONEDNN: OneDnn(*given, False), names.ONEDNN_BLOCKED: OneDnn(*given, True)}
        return {name: contender(peer) for name, peer in peers.items()}


def applies(suite: str, workload: Workload) -> bool:
    if suite == names.BOTH:
        return workload.is_max
    if suite == names.FORWARD:
        return workload.is_adaptive
    return suite != names.SCALING or 4 * math.prod(workload.x_shape) >= BEYOND_CACHE_BYTES


def measure(suite: str, workload: Workload, threads: int, rounds: int) -> Row:
    torch.set_num_threads(threads)
    if suite == names.SCALING:
        return _measure_scaling(workload, threads, rounds)
    lineup = Lineup(workload, threads)
    contenders = {
        names.BACKWARD: lineup.backward,
        names.BOTH: lineup.both,
        names.FORWARD: lineup.forward,
        names.CAPPED: lineup.capped,
    }[suite]()
    expected = lineup.expected(suite)
    for name, contender in contenders.items():
        check(f"{name} on {workload.name}", contender, expected)
    return Row(suite, threads, workload.name, race(contenders, rounds))


def _measure_scaling(workload: Workload, threads: int, rounds: int) -> Row:
    sizes = {
        names.OURS: workload,
        names.TEN_BATCHES: workload.with_batch(10 * workload.x_shape[0]),
        names.TEN_PLANES: workload.with_ten_times_the_plane(),
    }
    contenders, scratch = {}, {}
    for name, sized in sizes.items():
        lineup = Lineup(sized, threads)
        contenders[name] = lineup.ours.backward()
        before = _heap_bytes()
        contenders[name].call()
        after = _heap_bytes()
        # With more threads, how many of them got a task in time decides the amount.
        if before is not None and after is not None and threads == 1:
            scratch[name] = after - before
        check(f"{name} on {workload.name}", contenders[name], lineup.expected(names.BACKWARD, images=1))
    return Row(names.SCALING, threads, workload.name, race(contenders, rounds), scratch)


class _MallocInfo(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_size_t)
        for name in (
            "arena",
            "ordblks",
            "smblks",
            "hblks",
            "hblkhd",
            "usmblks",
            "fsmblks",
            "uordblks",
            "rest",
            "top",
        )
    )


def _heap_bytes() -> int | None:
    """What the C heap has handed out, or None without glibc. A node keeps its scratch after a run."""
    mallinfo = getattr(ctypes.CDLL(None), "mallinfo2", None)
    if mallinfo is None:
        return None
    mallinfo.restype = _MallocInfo
    info = mallinfo()
    return int(info.uordblks + info.hblkhd)
