"""Times one SGD step against PyTorch eager and onnxruntime-training, and prints a Markdown table."""

from __future__ import annotations

import argparse
import functools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import onnx
import torch

import onnx_poolgrad as pg
from benchmarks.step.nets import CLASSES, NETS
from benchmarks.step.workers import CONTENDERS, LEARNING_RATE

ROOT = Path(__file__).resolve().parents[2]
PEER = "onnxruntime-training"
SPIN_DOWN_SECONDS = 0.15


def write_models(folder: Path) -> None:
    """The batch is static: with a symbolic one, onnxruntime-training's average gradients are empty."""
    net = NETS[folder.name]
    random = np.random.default_rng(0)
    images = random.standard_normal(net.batch_shape, np.float32)
    np.savez(folder / "batch.npz", input=images, labels=random.integers(CLASSES, size=len(images)))
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            net.seeded(),
            (torch.from_numpy(images),),
            folder / "forward.onnx",
            dynamo=False,
            opset_version=17,
            training=torch.onnx.TrainingMode.TRAINING,
            do_constant_folding=False,
            input_names=["input"],
        )
    onnx.save(pg.export_training_graph(folder / "forward.onnx", optimizer="sgd"), folder / "step.onnx")


@functools.cache
def true_losses(folder: Path) -> list[float]:
    """The first two, in float64. In float32, PyTorch's own may fall on the wrong side of a kink."""
    net, batch = NETS[folder.name].seeded().double(), np.load(folder / "batch.npz")
    images, labels = torch.from_numpy(batch["input"]).double(), torch.from_numpy(batch["labels"])
    first = torch.nn.functional.cross_entropy(net(images), labels)
    first.backward()
    torch.optim.SGD(net.parameters(), LEARNING_RATE).step()
    return [first.item(), torch.nn.functional.cross_entropy(net(images), labels).item()]


def worker_command(python: str, *arguments: object) -> list[str]:
    return [python, "-m", "benchmarks.step.workers", *map(str, arguments)]


def peer_can_build(python: str, folder: Path) -> bool:
    # It leaves scratch files in the working directory.
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run(
        worker_command(python, "generate", folder),
        cwd=folder,
        env=environment,
        capture_output=True,
        text=True,
    )
    if done.returncode and "gradient builder has not been registered" not in done.stderr:
        sys.exit(f"{PEER} failed:\n{done.stderr}")
    return done.returncode == 0


class Worker:
    def __init__(self, command: list[str]) -> None:
        self.process = subprocess.Popen(
            command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        self.losses: list[float] = json.loads(self._answer())
        self.seconds: list[float] = []

    def take_turn(self) -> None:
        time.sleep(SPIN_DOWN_SECONDS)
        print(file=self.process.stdin, flush=True)
        self.seconds.append(float(self._answer()))

    def finish(self) -> float:
        return float(self.process.communicate()[0])

    def _answer(self) -> str:
        assert self.process.stdout is not None
        return str(self.process.stdout.readline()) or sys.exit(f"{self.process.args!r} ended early")


def measure(pythons: dict[str, str], folder: Path, threads: int, rounds: int) -> list[str]:
    workers = {
        name: Worker(worker_command(python, name, folder, threads)) for name, python in pythons.items()
    }
    if not np.allclose(workers["ours"].losses, expected := true_losses(folder), rtol=2e-3):
        sys.exit(f"{folder.name}: our losses {workers['ours'].losses} are not {expected}")
    for _ in range(rounds):
        for worker in workers.values():
            worker.take_turn()
    medians = {name: statistics.median(worker.seconds) for name, worker in workers.items()}
    cells = []
    for name in CONTENDERS:
        if name not in workers:
            cells.append("-")
            continue
        low, _, high = statistics.quantiles(workers[name].seconds)
        ratio = "" if name == "ours" else f", **{medians[name] / medians['ours']:.2f}x**"
        cells.append(f"{1e3 * medians[name]:.1f} ±{50 * (high - low) / medians[name]:.0f}%{ratio}")
    peaks = " / ".join(f"{workers[name].finish():.0f}" if name in workers else "-" for name in CONTENDERS)
    return [folder.name, "x".join(map(str, NETS[folder.name].batch_shape)), str(threads), *cells, peaks]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.step", description=__doc__)
    parser.add_argument("--nets", nargs="+", choices=NETS, default=list(NETS))
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2], metavar="N")
    parser.add_argument("--rounds", type=int, default=9, help="turns for each contender (default: 9)")
    parser.add_argument("--peer-python", metavar="PATH", help=f"a Python that has {PEER}")
    options = parser.parse_args()

    header = ["net", "batch", "threads", *(f"{name}, ms" for name in CONTENDERS), "peak MB, in that order"]
    print("| " + " | ".join(header) + " |\n" + "|---" * len(header) + "|")
    for name in options.nets:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch, name)
            folder.mkdir()
            write_models(folder)
            pythons = {"ours": sys.executable, "PyTorch": sys.executable}
            if options.peer_python and peer_can_build(
                peer := str(Path(options.peer_python).absolute()), folder
            ):
                pythons[PEER] = peer
            for threads in options.threads:
                print("| " + " | ".join(measure(pythons, folder, threads, options.rounds)) + " |", flush=True)


if __name__ == "__main__":
    main()
