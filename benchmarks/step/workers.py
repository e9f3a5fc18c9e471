"""One contender in a process of its own, so that each has its own runtime, threads and peak memory.

It prints its first result, then answers each line on stdin with the seconds that its job takes, and at the
end of input prints its peak memory in MB beyond what the imports took. An earlier release runs this file too,
so our side imports nothing else from the benchmark.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
import resource
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

LEARNING_RATE = 1e-4
SHORTEST_TURN = 0.3
OURS, PYTORCH, ONNXRUNTIME = "ours", "PyTorch", "onnxruntime"
# What a job calls. The last is the whole `train` command, from start to exit.
STEP, FIT, EVALUATE, PREDICT, COMMAND = "step", "fit", "evaluate", "predict", "command"

Data = dict[str, Any]
Job = Callable[[], float]


@dataclass(frozen=True)
class Contender:
    side: str
    folder: str
    call: str
    batch_size: int
    threads: int
    provider: str = ""
    device: str = "cpu"  # PyTorch's
    compile_mode: str = ""  # of torch.compile, or none
    graph: str = "step"
    is_mixed: bool = False
    is_channels_last: bool = False
    epochs: int = 1
    module: str = "benchmarks.step.workers"

    def as_argument(self) -> str:
        return json.dumps(asdict(self))

    def path(self, name: str) -> Path:
        return Path(self.folder, name)


Side = Callable[[Contender], Callable[[Data], Job]]


def ours(contender: Contender) -> Callable[[Data], Job]:
    from onnx_poolgrad import Trainer

    def start(data: Data) -> Job:
        options: dict[str, Any] = {"providers": [contender.provider]} if contender.provider else {}
        options |= {"precision": "mixed"} if contender.is_mixed else {}
        graph, size = contender.path(f"{contender.graph}.onnx"), contender.batch_size
        trainer = Trainer(graph, learning_rate=LEARNING_RATE, threads=contender.threads, **options)
        # The samples change places, so that no `fit` finds the frozen part's results from the one before.
        orders = itertools.cycle([data, {name: array[::-1] for name, array in data.items()}])
        return {
            STEP: lambda: trainer.step(data),
            FIT: lambda: trainer.fit(next(orders), contender.epochs, size)[0],
            EVALUATE: lambda: trainer.evaluate(data, size).loss,
            PREDICT: lambda: _checksum(*trainer.predict(data).values()),
        }[contender.call]

    return start


def plain_onnxruntime(contender: Contender) -> Callable[[Data], Job]:
    import onnxruntime

    def start(data: Data) -> Job:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = contender.threads
        session = onnxruntime.InferenceSession(contender.path("inference.onnx"), options)
        parts = np.split(data["input"], len(data["input"]) // contender.batch_size)

        def evaluate() -> float:
            scores = np.concatenate([session.run(None, {"input": part})[0] for part in parts])
            return float(np.mean(np.logaddexp.reduce(scores, 1) - scores[range(len(scores)), data["labels"]]))

        if contender.call == EVALUATE:
            return evaluate
        return lambda: _checksum(*session.run(None, {"input": data["input"]}))

    return start


def pytorch(contender: Contender) -> Callable[[Data], Job]:
    import torch
    import torch._dynamo  # the first optimizer would import it, and be charged for its memory

    from benchmarks.step.nets import net_in

    net, device = net_in(Path(contender.folder)), contender.device
    with torch.device("meta"), contextlib.suppress(NotImplementedError, RuntimeError):
        net.for_pytorch()  # Only for its imports, so it may fail for want of values.
    torch.set_num_threads(contender.threads)
    torch.backends.cudnn.benchmark = True
    precision = functools.partial(torch.autocast, device, torch.bfloat16, contender.is_mixed)

    def start(data: Data) -> Job:
        module = net.for_pytorch().to(device)
        if contender.call in (EVALUATE, PREDICT):
            module.eval()
        inputs, labels = torch.from_numpy(data["input"]), torch.from_numpy(data["labels"])
        if contender.is_channels_last:
            order = torch.channels_last if inputs.ndim == 4 else torch.channels_last_3d
            module, inputs = module.to(memory_format=order), inputs.contiguous(memory_format=order)
        trained = [weight for weight in module.parameters() if weight.requires_grad]
        optimizer = torch.optim.AdamW(trained, LEARNING_RATE, fused=True)

        def loss_of(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
            with precision() if contender.is_mixed else contextlib.nullcontext():
                return net.loss(module(x), y)

        forward = torch.compile(loss_of, mode=contender.compile_mode) if contender.compile_mode else loss_of

        def step(x: torch.Tensor = inputs, y: torch.Tensor = labels) -> float:
            optimizer.zero_grad()
            loss = forward(x.to(device), y.to(device))
            loss.backward()
            optimizer.step()
            return loss.item()

        # Indexing a tensor is far faster than a DataLoader.
        def epoch() -> float:
            batches = torch.randperm(len(inputs)).split(contender.batch_size)
            return float(np.mean([step(inputs[rows], labels[rows]) for rows in batches]))

        def fit() -> float:
            first, *_ = (epoch() for _ in range(contender.epochs))
            return first

        @torch.inference_mode()
        def evaluate() -> float:
            batches = zip(inputs.split(contender.batch_size), labels.split(contender.batch_size), strict=True)
            return float(np.mean([loss_of(x, y).item() for x, y in batches]))

        @torch.inference_mode()
        def predict() -> float:
            with precision():
                return _checksum(module(inputs).float().numpy())

        return {STEP: step, FIT: fit, EVALUATE: evaluate, PREDICT: predict}[contender.call]

    return start


def command(contender: Contender) -> Callable[[Data], Job]:
    """Ours is the `train` command, and PyTorch's a script that fits for one epoch."""
    output, log = contender.path("trained.onnx"), contender.path("log.jsonl")

    def train() -> float:
        for path in (output, log):
            path.unlink(missing_ok=True)
        flags = {"data": contender.path("batch.npz"), "output": output, "log": log, "lr": LEARNING_RATE}
        flags |= {"batch-size": contender.batch_size, "threads": contender.threads}
        flags |= {"precision": "mixed"} if contender.is_mixed else {}
        words = [sys.executable, "-m", "onnx_poolgrad", "train", str(contender.path("step.onnx"))]
        words += [f"--{flag}={value}" for flag, value in flags.items()]
        subprocess.run(words, check=True, capture_output=True)
        return float(json.loads(log.read_text())["loss"])

    def script() -> float:
        words = [sys.executable, "-m", "benchmarks.step.workers", replace(contender, call=FIT).as_argument()]
        return float(subprocess.check_output(words, stdin=subprocess.DEVNULL).split()[0])

    return lambda data: train if contender.side == OURS else script


SIDES = {OURS: ours, PYTORCH: pytorch, ONNXRUNTIME: plain_onnxruntime}


def _checksum(scores: np.ndarray) -> float:
    return float(np.abs(scores).mean())


def megabytes(field: str) -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


def serve(contender: Contender, side: Side, counts_imports: bool = False) -> None:
    start = side(contender)
    imported = 0 if counts_imports else megabytes("VmRSS")
    job = start(dict(np.load(contender.path("batch.npz"))))
    print(job(), flush=True)
    for _ in sys.stdin:
        began, count = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - began) < SHORTEST_TURN:
            job()
            count += 1
        print(elapsed / count, flush=True)
    if contender.call == COMMAND:
        print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024, flush=True)
    else:
        print(megabytes("VmHWM") - imported, flush=True)


if __name__ == "__main__":
    given = Contender(**json.loads(sys.argv[1]))
    serve(given, command if given.call == COMMAND else SIDES[given.side])
