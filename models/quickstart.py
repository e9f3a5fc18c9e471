"""Rewrites a graph from onnxruntime-training, and trains it on stock onnxruntime."""

from __future__ import annotations

import os
import shlex
import sys
from pathlib import Path

import numpy as np

from onnx_poolgrad.cli import main as onnx_poolgrad

LENET = Path(os.path.relpath(Path(__file__).parent / "ort-training" / "lenet_avg"))
OUT = Path("out")


def write_stripes(path: Path, count: int, seed: int) -> None:
    """Noisy 16 x 16 images of stripes, labelled by which of four ways they run."""
    random = np.random.default_rng(seed)
    labels = random.integers(4, size=count)
    angles = (labels * np.pi / 4).reshape(-1, 1, 1, 1)
    rows, columns = np.mgrid[:16, :16]
    phases = random.uniform(0, 2 * np.pi, angles.shape)
    stripes = np.sin(0.6 * (rows * np.cos(angles) + columns * np.sin(angles)) + phases)
    np.savez(path, input=(stripes + random.normal(0, 0.3, stripes.shape)).astype(np.float32), labels=labels)


def run(*arguments: object) -> None:
    words = [str(argument) for argument in arguments]
    print(f"\n$ onnx-poolgrad {shlex.join(words)}", flush=True)
    if code := onnx_poolgrad(words):
        sys.exit(code)


def main() -> None:
    OUT.mkdir(exist_ok=True)
    step, data = OUT / "step.onnx", OUT / "stripes.npz"
    write_stripes(data, count=512, seed=0)
    run("rewrite", LENET / "training_model.onnx", "--checkpoint", LENET / "checkpoint", "-o", step, "--check")
    settings = "--optimizer=adamw", "--lr=0.03", "--epochs=8"
    run("train", step, "--data", data, "-o", OUT / "trained.onnx", *settings)


if __name__ == "__main__":
    main()
