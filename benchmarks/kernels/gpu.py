"""The backward pass on a GPU: ours on XLA, and PyTorch's, each in both layouts.

Launching a kernel takes about as long as these run. So each side launches many at once, on inputs of their
own: ours as one program, and PyTorch's as one CUDA graph.
"""

from __future__ import annotations

import os
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np
import onnx_ir as ir
import torch
from onnx import NodeProto

from benchmarks.kernels import names
from benchmarks.kernels.peers import Peer
from benchmarks.kernels.sessions import Sessions
from benchmarks.kernels.suites import Lineup, Row
from benchmarks.kernels.timing import Contender, check, race
from benchmarks.kernels.workloads import Array, Workload, as_channels_first, stored
from onnx_poolgrad.runtime.xla.program import as_function

COPIES, LAUNCHES = 16, 8


class XlaSessions(Sessions):
    def backward(self, target: str = "") -> Contender:
        with jax.enable_x64(True):
            return super().backward()

    def _run_once(self, node: NodeProto, inputs: dict[str, Array], outputs: dict[str, Array]) -> None:
        results = jax.jit(as_function(ir.from_proto(self._model([node], inputs, outputs))))(inputs)
        for name, array in outputs.items():
            array[...] = results[name]

    def _contender(
        self, nodes: list[NodeProto], inputs: dict[str, Array], outputs: dict[str, Array], target: str = ""
    ) -> Contender:
        function = jax.jit(as_function(ir.from_proto(self._model(nodes, inputs, outputs))))

        def in_turn(copies: list[dict[str, jax.Array]]) -> list[jax.Array]:
            results: list[jax.Array] = []
            for given in copies:
                # Or XLA could merge the copies into one kernel.
                results[-1:], held = jax.lax.optimization_barrier((results[-1:], given))
                results.append(function(held)["dX"])
            return results

        first = jax.device_put(inputs)
        copies = [jax.device_put(first, may_alias=False) for _ in range(COPIES)]
        program = jax.jit(in_turn).lower(copies).compile()

        def call() -> None:
            for _ in range(LAUNCHES - 1):
                program(copies)
            program(copies)[-1].block_until_ready()

        return Contender(call, lambda: as_channels_first(np.asarray(program(copies)[-1]), self.channels_last))


class OnDevice(Peer):
    """The ops that autograd calls. In a CUDA graph, allocating their outputs takes no time."""

    def __init__(self, workload: Workload, x: torch.Tensor, dy: torch.Tensor) -> None:
        super().__init__(workload)
        self.x, self.dy = (tensor.unsqueeze(2) if self.lifted else tensor for tensor in (x, dy))

    def run_forward(self) -> None:
        if self.workload.is_max:
            op = self._op("adaptive_max_{}" if self.workload.is_adaptive else "max_{}_with_indices")
            _, self.indices = op(self.x, *self._arguments())

    def run_backward(self) -> None:
        name = {
            "max": "max_{}_with_indices_backward",
            "average": "avg_{}_backward",
            "adaptive_max": "adaptive_max_{}_backward",
            "adaptive_average": "_adaptive_avg_{}_backward",
        }[self.workload.pool]
        geometry = () if self.workload.is_adaptive else self._arguments()
        winners = [self.indices] if self.workload.is_max else []
        self.dx = self._op(name)(self.dy, self.x, *geometry, *winners)


def pytorch(lineup: Lineup, channels_last: bool, device: str) -> Contender:
    x, dy = (
        torch.from_numpy(as_channels_first(stored(array, channels_last), channels_last)).to(device)
        for array in (lineup.x, lineup.dy)
    )
    peers = [OnDevice(lineup.workload, x, dy.clone()) for _ in range(COPIES)]
    contenders = [peer.backward() for peer in peers]

    def in_turn() -> None:
        for contender in contenders:
            contender.call()

    launch: Callable[[], Any] = in_turn
    if device == "cuda":
        in_turn()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):  # XLA has threads of its own.
            in_turn()
        launch = graph.replay

    def call() -> None:
        for _ in range(LAUNCHES):
            launch()
        torch.get_device_module(device).synchronize()

    # A graph holds only the addresses of its tensors, so the result keeps all the peers.
    return Contender(call, lambda: peers[-1]._array(peers[-1].dx))


def measure(workloads: Sequence[Workload], rounds: int, device: str) -> Iterator[Row]:
    """A contender that fails or is wrong is reported, and left out."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if device == "cuda" and jax.default_backend() != "gpu":
        sys.exit("JAX finds no GPU")
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        lineups = list(pool.map(partial(Lineup, threads=1), workloads))
        compiled = [
            {
                name: pool.submit(XlaSessions(each.workload, each.x, each.dy, 1, is_last).backward).result
                for name, is_last in ((names.OURS, False), (names.OURS_LAST, True))
            }
            for each in lineups
        ]
    for lineup, ours in zip(lineups, compiled, strict=True):
        makers = ours | {
            name: partial(pytorch, lineup, is_last, device)
            for name, is_last in ((names.PYTORCH, False), (names.PYTORCH_LAST, True))
        }
        expected, contenders = lineup.expected(names.BACKWARD, images=2), {}
        for name, make in makers.items():
            try:
                check(name, contender := make(), expected)
                contenders[name] = contender
            except Exception:
                print(f"{name} on {lineup.workload.name}:", traceback.format_exc(-2), file=sys.stderr)
        timings = {
            name: replace(timing, milliseconds=timing.milliseconds / (COPIES * LAUNCHES))
            for name, timing in race(contenders, rounds).items()
        }
        yield Row(names.GPU, 1, lineup.workload.name, timings)
