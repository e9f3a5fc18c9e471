"""One contender in a process of its own, so that each has its own runtime, threads and peak memory.

It prints its first loss, then answers each line on stdin with the seconds that a step takes, and at the end
of input prints its peak memory in MB beyond what the imports took.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

LEARNING_RATE = 1e-4
SHORTEST_TURN = 0.3
OURS, RECOMPUTING, CHANNELS_FIRST, CHANNELS_LAST = "step", "recomputing", "channels first", "channels last"

Step = Callable[[], float]
Start = Callable[[dict[str, Any]], Step]


def ours(folder: Path, threads: int, provider: str, name: str) -> Start:
    from onnx_poolgrad import Trainer

    def start(batch: dict[str, Any]) -> Step:
        options = {"providers": [provider]} if provider else {}
        trainer = Trainer(folder / f"{name}.onnx", learning_rate=LEARNING_RATE, threads=threads, **options)
        return lambda: trainer.step(batch)

    return start


def pytorch(folder: Path, threads: int, provider: str, layout: str) -> Start:
    import torch
    import torch._dynamo  # the first optimizer would import it, and be charged for its memory

    from benchmarks.step.nets import NETS

    net, device = NETS[folder.name], "cuda" if provider else "cpu"
    with torch.device("meta"), contextlib.suppress(NotImplementedError):
        net.for_pytorch()  # Only for its imports, so it may fail for want of values.
    torch.set_num_threads(threads)

    def start(batch: dict[str, Any]) -> Step:
        module = net.for_pytorch().to(device)
        x, labels = torch.from_numpy(batch["input"]), torch.from_numpy(batch["labels"])
        if layout == CHANNELS_LAST:
            order = torch.channels_last if x.ndim == 4 else torch.channels_last_3d
            module, x = module.to(memory_format=order), x.contiguous(memory_format=order)
        trained = [weight for weight in module.parameters() if weight.requires_grad]
        optimizer = torch.optim.AdamW(trained, LEARNING_RATE, fused=True)

        def step() -> float:
            optimizer.zero_grad()
            loss = net.loss(module(x.to(device)), labels.to(device))
            loss.backward()
            optimizer.step()
            return loss.item()

        return step

    return start


CONTENDERS = {
    **{name: functools.partial(ours, name=name) for name in (OURS, RECOMPUTING)},
    **{layout: functools.partial(pytorch, layout=layout) for layout in (CHANNELS_FIRST, CHANNELS_LAST)},
}


def megabytes(field: str) -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


def serve(contender: str, folder: Path, threads: int, provider: str) -> None:
    start = CONTENDERS[contender](folder, threads, provider)
    imported = megabytes("VmRSS")
    step = start(dict(np.load(folder / "batch.npz")))
    print(step(), flush=True)
    for _ in sys.stdin:
        began, count = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - began) < SHORTEST_TURN:
            step()
            count += 1
        print(elapsed / count, flush=True)
    print(megabytes("VmHWM") - imported, flush=True)


if __name__ == "__main__":
    serve(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]), sys.argv[4])
