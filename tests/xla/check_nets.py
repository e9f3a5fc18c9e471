"""Trains the step benchmark's nets for three steps at batch 2, on XLA and on the CPU. Names choose nets.

Each step is also lowered for CUDA. That must hold no call to the host, no float64, and no scatter but those
of the net's own tables and indices.
"""

import re
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

import onnx_poolgrad as pg
from benchmarks.step import files
from benchmarks.step.nets import NETS
from benchmarks.step.workers import STEP
from onnx_poolgrad.runtime.xla.runner import XlaRunner

TOLERANCES = {"float32": 1e-3, "mixed": 5e-2}
PYTORCH_TYPES = {"float32": (torch.float32, torch.float64), "mixed": (torch.bfloat16, torch.float32)}
RATE, STEPS = 1e-5, 3
_SCATTERING = ("EmbeddingGrad", "ScatterElements", "ScatterND")
_compile = XlaRunner._compile


def compile_and_inspect(runner, arguments):
    text = runner.lowered(arguments, "cuda")[0].as_text()
    allowed = sum(node.op_type in _SCATTERING for node in runner._model.graph.all_nodes())
    assert "stablehlo.dot_general" in text or "stablehlo.convolution" in text
    assert not re.search(r"callback|infeed|outfeed|is_host_transfer", text), "it calls the host"
    assert not re.search(r"[<x]f64>", text), "it has float64"
    assert len(re.findall(r"stablehlo\.(?:select_and_)?scatter\W*\(", text)) <= allowed, "it scatters"
    return _compile(runner, arguments)


def losses(folder, **settings):
    """The rate is low, since Adam turns rounding errors in small gradients into whole steps."""
    trainer, batch = (
        pg.Trainer(folder / "step.onnx", learning_rate=RATE, **settings),
        np.load(folder / "batch.npz"),
    )
    return np.array([trainer.step(dict(batch)) for _ in range(STEPS)])


def pytorch_losses(folder, dtype):
    net, batch = NETS[folder.name], np.load(folder / "batch.npz")
    module, x, labels = net.for_pytorch(), torch.tensor(batch["input"]), torch.tensor(batch["labels"])
    if dtype == torch.float64:
        module, x = module.double(), x.double() if x.is_floating_point() else x
    optimizer, found = torch.optim.AdamW([w for w in module.parameters() if w.requires_grad], RATE), []
    for _ in range(STEPS):
        optimizer.zero_grad()
        with torch.autocast("cpu", enabled=dtype == torch.bfloat16):
            loss = net.loss(module(x), labels)
        loss.backward()
        optimizer.step()
        found.append(loss.item())
    return np.array(found)


def distance(got, expected):
    return np.abs(got / expected - 1).max()


def follows(folder, precision, expected):
    """A deep untrained net magnifies rounding. Then PyTorch shows how far this precision must stray."""
    error = distance(losses(folder, providers=["xla"], precision=precision), expected)
    print(f"{folder.name}, {precision}: the losses differ by {error:.1e}", flush=True)
    if error < TOLERANCES[precision]:
        return True
    rounding = distance(*(pytorch_losses(folder, dtype) for dtype in PYTORCH_TYPES[precision]))
    print(f"  and PyTorch's, from those in its next wider type, by {rounding:.1e}", flush=True)
    return error < 4 * rounding


def main(names):
    XlaRunner._compile, failed = compile_and_inspect, []
    for name in names or [name for name, net in NETS.items() if net.call == STEP or name == "LeNet-fit"]:
        with tempfile.TemporaryDirectory() as scratch:
            files.write_forward(folder := Path(scratch, name))
            files.write_batch(folder, min(2, NETS[name].batch_shape[0]))
            files.write_step(folder, recompute=False)
            expected = losses(folder)
            failed += [f"{name} ({x})" for x in TOLERANCES if not follows(folder, x, expected)]
    return f"failed: {', '.join(failed)}" if failed else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
