"""Times a step on one thread: natively, under Node with and without our kernels, and in other libraries."""

from __future__ import annotations

import argparse
import json
import math
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import onnx
import torch

import onnx_poolgrad as pg
from benchmarks.step.nets import CNN, OTHER
from benchmarks.step.racing import ROOT
from benchmarks.web.nets import MLP, NETS, PLAIN

HERE = Path(__file__).parent
NATIVE, KERNELS, MIXED, ALONE = "native", "kernels", "kernels, mixed", "onnxruntime-web alone"
PEERS = {"tfjs": "tfjs", "jax-js": "jaxJs"}
GRAPHS = {"default": {}, "mixed": {"precision": "mixed"}, "standard": {"target": "standard"}}
WARM_UP_SECONDS, TURN_SECONDS, PEER_SECONDS = 3, 0.5, 8

Step = Callable[[], tuple[float, float]]
"""Takes a step, and returns its loss and seconds."""


def write_files(name: str, folder: Path) -> None:
    net, forward = NETS[name], folder / "forward.onnx"
    batch = net.batch()
    pg.torch.export_module(net.seeded(), torch.from_numpy(batch["input"][:2]), forward, input_names=["input"])
    for graph, options in GRAPHS.items():
        onnx.save(pg.export_training_graph(forward, optimizer="adamw", **options), folder / f"{graph}.onnx")
    tensors = {key: {"dims": x.shape, "data": x.ravel().tolist()} for key, x in batch.items()}
    (folder / "batch.json").write_text(json.dumps(tensors))


def native(name: str, folder: Path) -> Step:
    trainer, batch = pg.Trainer(folder / "default.onnx", threads=1), NETS[name].batch()

    def step() -> tuple[float, float]:
        began = time.perf_counter()
        return trainer.step(batch), time.perf_counter() - began

    return step


def under_node(stack: ExitStack, side: str, folder: Path, *graphs: str) -> Step:
    command = [
        "node",
        HERE / "steps.mjs",
        side,
        folder / "batch.json",
        *(folder / f"{x}.onnx" for x in graphs),
    ]
    process = stack.enter_context(
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    )

    def step() -> tuple[float, float]:
        print(file=process.stdin, flush=True)
        loss, seconds = (process.stdout.readline() or sys.exit(f"{side} ended early")).split()
        return float(loss), float(seconds)

    return step


def turn(step: Step, seconds: float) -> list[tuple[float, float]]:
    results = [step()]
    while sum(taken for _, taken in results) < seconds:
        results.append(step())
    return results


def measure(name: str, folder: Path, rounds: int) -> dict[str, float]:
    """Each side's median step, in its best turn."""
    write_files(name, folder)
    with ExitStack() as stack:
        sides = [
            (NATIVE, native(name, folder)),
            (KERNELS, under_node(stack, "kernels", folder, "default")),
            (MIXED, under_node(stack, "kernels", folder, "mixed")),
            (ALONE, under_node(stack, "alone", folder, "default")),
            (ALONE, under_node(stack, "alone", folder, "standard")),
        ]
        losses = [turn(step, WARM_UP_SECONDS)[0][0] for _, step in sides]
        if not all(math.isclose(loss, losses[0], rel_tol=1e-2) for loss in losses):
            sys.exit(f"the first losses of {name} disagree: {losses}")
        best: dict[str, float] = {}
        for side, step in sides * rounds:
            median = statistics.median(seconds for _, seconds in turn(step, TURN_SECONDS))
            best[side] = min(best.get(side, median), median)
    for peer, function in PEERS.items() if name in (PLAIN, MLP) else ():
        with ExitStack() as stack:
            best[peer] = min(
                seconds for _, seconds in turn(under_node(stack, function, folder), PEER_SECONDS)
            )
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nets", nargs="+", choices=NETS, default=list(NETS))
    parser.add_argument("--rounds", type=int, default=4)
    options = parser.parse_args()
    install = ["npm", "install", "--silent", "--ignore-scripts", "--no-audit", "--no-fund"]
    subprocess.run([*install, "--no-package-lock"], cwd=HERE, check=True)
    subprocess.run(install, cwd=ROOT / "models/browser", check=True)
    subprocess.run(["npm", "run", "--silent", "build"], cwd=ROOT / "models/browser/package", check=True)

    columns, results = [NATIVE, KERNELS, MIXED, ALONE, *PEERS], {}
    print("| ms for a step | " + " | ".join(columns) + " |\n|" + "---|" * (1 + len(columns)))
    for name in options.nets:
        with tempfile.TemporaryDirectory() as folder:
            best = results[name] = measure(name, Path(folder), options.rounds)
        cells = [
            f"{1000 * best[side]:,.{1 if best[side] < 0.1 else 0}f}" if side in best else ""
            for side in columns
        ]
        print(f"| {name} | " + " | ".join(cells) + " |", flush=True)

    deep = [name for name in results if NETS[name].kind != OTHER]
    cnns = [name for name in results if NETS[name].kind == CNN]
    print("\nSpeed, by geometric mean:")
    for title, names, other in (("CNNs and BERT", deep, NATIVE), ("CNNs", cnns, ALONE)):
        for side in (KERNELS, MIXED) if names else ():
            speed = statistics.geometric_mean(results[name][other] / results[name][side] for name in names)
            print(f"  {title}, {side}: {speed:.3g} times {other}")


if __name__ == "__main__":
    main()
