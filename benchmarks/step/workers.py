"""One contender in a process of its own, so that each has its own runtime, threads and peak memory.

It prints the first two losses, then answers each line on stdin with the seconds that a step takes, and at the
end of input prints its peak memory in MB beyond what the imports took.
"""

from __future__ import annotations

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

LEARNING_RATE = 1e-3
SHORTEST_TURN = 0.1

Step = Callable[[], float]
Start = Callable[[Path, dict[str, Any], int], Step]


def ours() -> Start:
    from onnx_poolgrad import Trainer

    def start(folder: Path, batch: dict[str, Any], threads: int) -> Step:
        trainer = Trainer(folder / "step.onnx", learning_rate=LEARNING_RATE, threads=threads)
        return lambda: trainer.step(batch)

    return start


def onnxruntime_training() -> Start:
    import onnxruntime
    from onnxruntime.training import api

    onnxruntime.set_default_logger_severity(3)

    def start(folder: Path, batch: dict[str, Any], threads: int) -> Step:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        state = api.CheckpointState.load_checkpoint(folder / "checkpoint")
        module = api.Module(folder / "training_model.onnx", state, session_options=options)
        optimizer = api.Optimizer(folder / "optimizer_model.onnx", module)
        optimizer.set_learning_rate(LEARNING_RATE)
        module.train()

        def step() -> float:
            module.lazy_reset_grad()
            loss = module(batch["input"], batch["labels"])
            optimizer.step()
            return float(loss)

        return step

    return start


def pytorch() -> Start:
    import torch
    import torch._dynamo  # the first optimizer would import it, and be charged for its memory

    from benchmarks.step.nets import NETS

    def start(folder: Path, batch: dict[str, Any], threads: int) -> Step:
        torch.set_num_threads(threads)
        net = NETS[folder.name].seeded()
        optimizer = torch.optim.SGD(net.parameters(), LEARNING_RATE)
        images, labels = torch.from_numpy(batch["input"]), torch.from_numpy(batch["labels"])

        def step() -> float:
            optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(net(images), labels)
            loss.backward()
            optimizer.step()
            return loss.item()

        return step

    return start


CONTENDERS = {"ours": ours, "onnxruntime-training": onnxruntime_training, "PyTorch": pytorch}


def generate_artifacts(folder: Path) -> None:
    import onnx
    from onnxruntime.training import artifacts

    forward = onnx.load(folder / "forward.onnx")
    names = [tensor.name for tensor in forward.graph.initializer]
    artifacts.generate_artifacts(
        forward,
        requires_grad=[name for name in names if "running_" not in name],
        frozen_params=[name for name in names if "running_" in name],
        loss=artifacts.LossType.CrossEntropyLoss,
        optimizer=artifacts.OptimType.SGD,
        artifact_directory=folder,
    )


def megabytes(field: str) -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


def serve(contender: str, folder: Path, threads: int) -> None:
    start = CONTENDERS[contender]()
    imported = megabytes("VmRSS")
    step = start(folder, dict(np.load(folder / "batch.npz")), threads)
    print(json.dumps([step(), step()]), flush=True)
    for _ in sys.stdin:
        began, count = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - began) < SHORTEST_TURN:
            step()
            count += 1
        print(elapsed / count, flush=True)
    print(megabytes("VmHWM") - imported, flush=True)


if __name__ == "__main__":
    if sys.argv[1] == "generate":
        generate_artifacts(Path(sys.argv[2]))
    else:
        serve(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]))
