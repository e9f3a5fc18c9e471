"""One contender on a GPU. It prints its first losses, waits for a line, and prints its time and memory."""

from __future__ import annotations

import json
import math
import os
import statistics
import sys
import time

import numpy as np

from benchmarks.step.workers import PYTORCH, SIDES, Contender, Data, Job

# torch.compile warms up in the first step, and records its CUDA graphs in the next.
FIRST_STEPS = 3
TURN_SECONDS, FEWEST_STEPS = 0.4, 7


def median_seconds(job: Job) -> float:
    times: list[float] = []
    while sum(times) < TURN_SECONDS or len(times) < FEWEST_STEPS:
        began = time.perf_counter()
        job()
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def xla_bytes(data: Data) -> int:
    """From XLA's plan. Its allocator's peak holds the autotuner's trials, and cannot be reset."""
    import jax
    from jax.extend.backend import get_backend

    plans = [program.get_compiled_memory_stats() for program in get_backend().live_executables()]
    running = max(
        x.temp_size_in_bytes + x.output_size_in_bytes - x.alias_size_in_bytes + x.generated_code_size_in_bytes
        for x in plans
    )
    return running + sum(array.nbytes for array in (*jax.live_arrays(), *data.values()))


def serve(contender: Contender) -> None:
    # What a library prints must not pass for an answer.
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    data = dict(np.load(contender.path("batch.npz")))
    job = SIDES[contender.side](contender)(data)
    losses = [job()]
    print(file=answers)
    if is_cuda := contender.side == PYTORCH and contender.device == "cuda":
        import torch

        torch.cuda.reset_peak_memory_stats()  # It holds cuDNN's trials.
    losses += [job() for _ in range(FIRST_STEPS - 1)]
    print(json.dumps({"losses": losses}), file=answers)
    if sys.stdin.readline():
        print(json.dumps({"seconds": median_seconds(job)}), file=answers)
        is_xla = contender.provider == "xla"
        peak = torch.cuda.max_memory_allocated() if is_cuda else xla_bytes(data) if is_xla else math.nan
        print(json.dumps({"megabytes": peak / 2**20}), file=answers)


if __name__ == "__main__":
    serve(Contender(**json.loads(sys.argv[1])))
