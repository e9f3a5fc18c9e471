"""Trains the step benchmark's nets for three steps at batch 2, on XLA and on the CPU. Names choose nets.

Each step is also lowered for CUDA. That must hold no call to the host, no float64, and no scatter but those
of the net's own tables and indices.
"""

import re
import sys
import tempfile
from pathlib import Path

import numpy as np

import onnx_poolgrad as pg
from benchmarks.step import files
from benchmarks.step.nets import NETS
from benchmarks.step.workers import STEP
from onnx_poolgrad.runtime.xla.runner import XlaRunner

TOLERANCES = {"float32": 1e-3, "mixed": 5e-2}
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
        pg.Trainer(folder / "step.onnx", learning_rate=1e-5, **settings),
        np.load(folder / "batch.npz"),
    )
    return np.array([trainer.step(dict(batch)) for _ in range(3)])


def main(names):
    XlaRunner._compile, failed = compile_and_inspect, []
    for name in names or [name for name, net in NETS.items() if net.call == STEP or name == "LeNet-fit"]:
        with tempfile.TemporaryDirectory() as scratch:
            files.write_forward(folder := Path(scratch, name))
            files.write_batch(folder, min(2, NETS[name].batch_shape[0]))
            files.write_step(folder, recompute=False)
            expected = losses(folder)
            for precision, tolerance in TOLERANCES.items():
                error = np.abs(losses(folder, providers=["xla"], precision=precision) / expected - 1).max()
                print(f"{name}, {precision}: the losses differ by {error:.1e}", flush=True)
                failed += [] if error < tolerance else [f"{name} ({precision})"]
    return f"failed: {', '.join(failed)}" if failed else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
