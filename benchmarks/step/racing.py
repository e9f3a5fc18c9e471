"""Has our worker and its peer's best take turns."""

from __future__ import annotations

import functools
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import torch

from benchmarks.environments import ALLOCATOR
from benchmarks.step.workers import PYTORCH, Contender

ROOT = Path(__file__).resolve().parents[2]
SPIN_DOWN_SECONDS = 0.1
TRIAL_TURNS = 3


class Worker:
    def __init__(self, contender: Contender, settings: Mapping[str, str], python: str | None = None) -> None:
        """`python` has an earlier release installed, and must not see this checkout."""
        script = str(Path(__file__).with_name("workers.py"))
        program = [python, "-I", script] if python else [sys.executable, "-m", contender.module]
        self.contender = contender
        self.process = subprocess.Popen(
            [*program, contender.as_argument()],
            cwd=ROOT,
            env={**os.environ, **settings, "OMP_NUM_THREADS": str(contender.threads)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.turns: list[float] = []
        self.rival_megabytes = float("inf")

    @functools.cached_property
    def first_result(self) -> float:
        """Waits until the process is ready. Workers start side by side, but none may during a turn."""
        return self._answer()

    def _answer(self) -> float:
        assert self.process.stdout is not None
        return float(self.process.stdout.readline() or sys.exit(f"{self.process.args!r} ended early"))

    def take_turn(self) -> Worker:
        time.sleep(SPIN_DOWN_SECONDS)
        print(file=self.process.stdin, flush=True)
        self.turns.append(self._answer())
        return self

    def seconds(self) -> float:
        return statistics.median(self.turns)

    def finish(self) -> float:
        """Ends the process, and returns its peak memory in MB."""
        return min(float(self.process.communicate()[0]), self.rival_megabytes)


def best_of_pytorch(ours: Contender, has_layouts: bool, settings: Mapping[str, str]) -> Worker:
    """In its faster layout. It gets its best time and its least memory of both allocators."""
    tried = [replace(ours, side=PYTORCH, is_channels_last=x) for x in (False, True)[: 1 + has_layouts]]
    tuned, *slower = _ranked([Worker(each, {**settings, **ALLOCATOR}) for each in tried])
    usual = Worker(tuned.contender, settings)
    for worker in slower:
        worker.finish()
    best, rival = _ranked([tuned, usual])
    best.rival_megabytes = rival.finish()
    best.turns.clear()  # The turn that won is a lucky one.
    return best


def _ranked(workers: Sequence[Worker]) -> list[Worker]:
    """By the best of a few turns, since a heap goes on growing, with page faults, after the first step."""
    first_results(workers)
    for count in range(1, TRIAL_TURNS + 1):
        for worker in workers:
            if len(worker.turns) < count:
                worker.take_turn()
    return sorted(workers, key=lambda worker: min(worker.turns))


def has_bfloat16(is_capped: bool) -> bool:
    """Without instructions for it, PyTorch is many times slower in bfloat16."""
    return not is_capped and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def first_results(workers: Sequence[Worker]) -> list[float]:
    return [worker.first_result for worker in workers]
