"""Writes a net's models and batch into a folder, for the workers to read."""

from __future__ import annotations

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import torch
from torch.utils.flop_counter import FlopCounterMode

import onnx_poolgrad as pg
from benchmarks.step.nets import net_in
from benchmarks.step.workers import EVALUATE, PREDICT

RECOMPUTING = "recomputing"


def write_forward(folder: Path) -> None:
    """Kept from run to run, since PyTorch's export takes longer than the timing."""
    if (folder / "facts.json").exists():
        return
    folder.mkdir(parents=True, exist_ok=True)
    net = net_in(folder)
    module, example = (
        net.seeded(),
        torch.from_numpy(np.resize(net.batch()["input"], (2, *net.batch_shape[1:]))),
    )
    pg.torch.export_module(module, example, folder / "forward.onnx", input_names=["input"])
    with FlopCounterMode(display=False) as counter, torch.backends.mkldnn.flags(enabled=False):
        module(example)
    # The backward pass has the forward products twice, or once where the weights are frozen.
    passes = 1 if net.call in (EVALUATE, PREDICT) or net.head else 2 if net.is_adapted else 3
    (folder / "facts.json").write_text(json.dumps({"flops": passes * counter.get_total_flops() / 2}))


def write_batch(folder: Path, batch_size: int | None) -> int:
    """Returns the number of samples."""
    net = net_in(folder)
    size = (batch_size or net.batch_shape[0]) * net.batches
    batch = {name: np.resize(array, (size, *array.shape[1:])) for name, array in net.batch().items()}
    np.savez(folder / "batch.npz", **batch)
    return size


def write_step(folder: Path, recompute: bool) -> float:
    """Returns the operations in the job's products, for one sample."""
    net = net_in(folder)
    for name in ("step", RECOMPUTING)[: 1 + recompute]:
        options = {**net.export, **({"recompute": True} if name == RECOMPUTING else {})}
        options |= {"train": [f"{net.head}.*"]} if net.head else {}
        step = pg.export_training_graph(folder / "forward.onnx", optimizer="adamw", **options)
        onnx.save(step, folder / f"{name}.onnx")
    if net.call in (EVALUATE, PREDICT):
        pg.Trainer(folder / "step.onnx").save(folder / "inference.onnx", inference=True)
    return float(json.loads((folder / "facts.json").read_text())["flops"])


def write_with(python: str, folder: Path, batch_size: int | None) -> None:
    """Has the release that this Python has installed write both models. It may not read ours."""
    # -I and the last place on the path keep this checkout's package out of its sight.
    script = f"""import sys, pathlib
sys.path.append({str(Path(__file__).resolve().parents[2])!r})
from benchmarks.step import files
files.write_forward(folder := pathlib.Path({str(folder)!r}))
files.write_batch(folder, {batch_size})
files.write_step(folder, False)"""
    subprocess.run([python, "-I", "-c", script], check=True)


if __name__ == "__main__":
    write_forward(Path(sys.argv[1]))
    write_step(Path(sys.argv[1]), recompute=False)
