"""Runs a Flower server and three clients on this host, and compares their result with FedAvg in NumPy."""

from __future__ import annotations

import argparse
import contextlib
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import onnx
from numpy_fedavg import Arrays, fedavg

import onnx_poolgrad as pg

import onnxruntime

HERE = Path(__file__).resolve().parent
HOST = "127.0.0.1"
SHARES = (40, 70, 130)
ROUNDS, EPOCHS, BATCH_SIZE, LEARNING_RATE = 3, 2, 16, 0.3
TOLERANCE = 1e-5
PATIENCE = 600

NET = """<ir_version: 8, opset_import: ["": 17]>
net (float[n, 6] input) => (float[n, 3] scores) {
    sums = Gemm(input, w1, b1)
    hidden = Tanh(sums)
    scores = Gemm(hidden, w2, b2)
}"""
SHAPES = {"w1": (6, 16), "b1": (16,), "w2": (16, 3), "b2": (3,)}


def points(count: int, odds: list[float], seed: int) -> Arrays:
    """Three clouds, drawn with these odds."""
    random = np.random.default_rng(seed)
    labels = random.choice(3, count, p=odds)
    return {"input": random.normal(3 * np.eye(3, 6)[labels]).astype(np.float32), "labels": labels}


def write_step(path: Path) -> Arrays:
    random, model = np.random.default_rng(0), onnx.parser.parse_model(NET)
    weights = {name: random.normal(0, 0.3, shape).astype(np.float32) for name, shape in SHAPES.items()}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(v, name) for name, v in weights.items())
    onnx.save(pg.export_training_graph(model, optimizer="sgd", learning_rate=LEARNING_RATE), path)
    return weights


@contextlib.contextmanager
def running(log: Path, script: str, *arguments: object) -> Iterator[subprocess.Popen[bytes]]:
    # Left alone, Flower reports its use and looks for updates over the internet.
    quiet = {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_DISABLE_UPDATE_CHECK": "1", "FLWR_HOME": str(log.parent)}
    environment = os.environ | quiet | {"no_grpc_proxy": HOST}
    words = [sys.executable, str(HERE / script), *map(str, arguments)]
    with log.open("w") as file, subprocess.Popen(words, stdout=file, stderr=file, env=environment) as process:
        try:
            yield process
        finally:
            process.kill()


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0


def federate(folder: Path, step: Path, data_files: list[Path], output: Path) -> None:
    with socket.create_server((HOST, 0)) as unused:
        port = unused.getsockname()[1]
    common, deadline = [step, "--address", f"{HOST}:{port}"], time.monotonic() + PATIENCE
    processes: list[subprocess.Popen[bytes]] = []

    def wait_until(is_ready: Callable[[], bool]) -> None:
        while not is_ready():
            if any(process.poll() for process in processes) or time.monotonic() > deadline:
                sys.exit(f"the run failed; see the logs in {folder}")
            time.sleep(0.2)

    with contextlib.ExitStack() as stack:
        flags = [*common, "--clients", len(data_files), "--rounds", ROUNDS, "-o", output]
        processes.append(stack.enter_context(running(folder / "server.log", "server.py", *flags)))
        wait_until(lambda: is_listening(port))
        for data in data_files:
            flags = [*common, "--data", data, "--epochs", EPOCHS, "--batch-size", BATCH_SIZE]
            processes.append(stack.enter_context(running(data.with_suffix(".log"), "client.py", *flags)))
        wait_until(lambda: processes[0].poll() == 0)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-o", "--output", type=Path, default=Path("out"), help="a folder (default: out)")
    folder = parser.parse_args().output.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    step, output = folder / "step.onnx", folder / "federated.onnx"
    output.unlink(missing_ok=True)

    first = write_step(step)
    # The clients differ in how much they hold, and each holds mostly one class.
    shares = [points(count, np.roll([0.8, 0.1, 0.1], n).tolist(), n) for n, count in enumerate(SHARES)]
    data_files = [folder / f"client-{number}.npz" for number in range(len(shares))]
    for path, share in zip(data_files, shares, strict=True):
        np.savez(path, **share)
    federate(folder, step, data_files, output)

    expected = fedavg(first, shares, ROUNDS, EPOCHS, BATCH_SIZE, LEARNING_RATE)
    found = {t.name: onnx.numpy_helper.to_array(t) for t in onnx.load(output).graph.initializer}
    moved, error = (max(np.abs(found[n] - other[n]).max() for n in SHAPES) for other in (first, expected))
    held_out = points(300, [1 / 3] * 3, seed=len(shares))
    (scores,) = onnxruntime.InferenceSession(output).run(None, {"input": held_out["input"]})
    print(f"{output}: held-out accuracy {(scores.argmax(1) == held_out['labels']).mean():.1%}")
    print(f"The weights moved by up to {moved:.2g}, and differ from NumPy's FedAvg by up to {error:.2g}")
    return 0 if error < TOLERANCE else 1


if __name__ == "__main__":
    sys.exit(main())
