"""Simulates a training step on many cores, and prints how many times faster it is than on one.

The kernels plan for so many threads, and `executor.cc` times each of their tasks on one core and schedules
them. All else counts as serial: Python, and onnxruntime's own kernels, although many of those use threads.
The cores are taken to share no cache and no memory bandwidth, so real ones will gain less.
"""

from __future__ import annotations

import argparse
import ctypes
import os
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np

import onnx_poolgrad as pg
from benchmarks.step import files
from benchmarks.step.nets import NETS
from benchmarks.step.racing import ROOT

SERIAL = "serial"


def install_executor(folder: Path) -> ctypes.CDLL:
    path, source = folder / "executor.so", Path(__file__).with_name("executor.cc")
    flags = ["-std=c++17", "-O2", "-shared", "-fPIC", f"-I{ROOT / 'custom_ops'}"]
    subprocess.run(["c++", *flags, source, "-o", path, "-ldl"], check=True)
    os.environ["SIMULATED_LIBRARY"], os.environ["ONNX_POOLGRAD_LIBRARY"] = pg.get_library_path(), str(path)
    executor = ctypes.CDLL(str(path))
    executor.take_times.restype = ctypes.c_char_p
    return executor


def simulate(
    executor: ctypes.CDLL, folder: Path, cores: int, options: argparse.Namespace
) -> dict[str, float]:
    """The fastest step's seconds, by operator."""
    os.environ["SIMULATED_CORES"] = str(cores)
    precision = {"precision": "mixed"} if options.precision == "mixed" else {}
    trainer = pg.Trainer(folder / "step.onnx", learning_rate=1e-4, threads=1, **precision)
    batch, steps = dict(np.load(folder / "batch.npz")), []
    for _ in range(1 + options.rounds):
        began = time.thread_time()
        trainer.step(batch)
        seconds = {SERIAL: time.thread_time() - began}
        for op, measured, simulated in map(str.split, executor.take_times().decode().splitlines()):
            seconds[SERIAL] -= float(measured)
            seconds[op] = float(simulated)
        steps.append(seconds)
    return min(steps, key=lambda seconds: sum(seconds.values()))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cores", description=__doc__)
    parser.add_argument("--nets", nargs="+", choices=NETS, default=["ResNet-50", "DistilBERT"], metavar="NET")
    parser.add_argument("--cores", nargs="+", type=int, default=[16, 64], metavar="N")
    parser.add_argument("--batch", type=int, default=32, metavar="N")
    parser.add_argument("--rounds", type=int, default=2, help="steps after the first (default: 2)")
    parser.add_argument("--precision", choices=["float32", "mixed"], default="float32")
    parser.add_argument("--cache", type=Path, default=ROOT / ".cache/step", help="where the exports are kept")
    options = parser.parse_args()
    for name in options.nets:
        files.write_forward(options.cache / name)
        files.write_step(options.cache / name, options.batch, False)
    print("| net | cores | ms | times one core's speed | where the time goes, ms |\n" + "|---" * 5 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        executor = install_executor(Path(scratch))
        for name in options.nets:
            totals = {}
            for cores in [1, *options.cores]:
                seconds = simulate(executor, options.cache / name, cores, options)
                totals[cores] = sum(seconds.values())
                largest = sorted(seconds, key=seconds.__getitem__, reverse=True)[:8]
                shares = ", ".join(f"{op} {1e3 * seconds[op]:.0f}" for op in largest)
                speed = totals[1] / totals[cores]
                print(
                    f"| {name} | {cores} | {1e3 * totals[cores]:.0f} | {speed:.1f} | {shares} |", flush=True
                )


if __name__ == "__main__":
    main()
