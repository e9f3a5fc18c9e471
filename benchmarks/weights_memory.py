"""Peak memory where weights dominate, beside PyTorch: `python -m benchmarks.weights_memory`.

Each contender, in a process of its own, takes AdamW steps on a tiny batch and then saves its weights and
moments. The figures are the growth of the peak resident memory beyond the imports.
"""

import argparse
import itertools
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.step.workers import megabytes

BATCH, STEPS, RATE = 4, 4, 1e-6


def weights(layers, width):
    random = np.random.default_rng(0)
    for _ in range(layers):
        yield (random.random((width, width), np.float32) - 0.5) * np.float32(4.9 / width**0.5)


def batch(width):
    return np.random.default_rng(1).standard_normal((BATCH, width), np.float32), np.arange(BATCH)


def write_forward(folder, layers, width):
    import onnx
    from onnx import helper

    names, nodes, stored = [f"x{index}" for index in range(layers + 1)], [], []
    for weight, (x, y) in zip(weights(layers, width), itertools.pairwise(names), strict=True):
        stored.append(onnx.numpy_helper.from_array(weight, f"{y}.weight"))
        nodes += [
            helper.make_node("Relu", [x], [f"{x}.relu"]),
            helper.make_node("Gemm", [f"{x}.relu", f"{y}.weight"], [y], transB=1),
        ]
    x, y = (
        helper.make_tensor_value_info(names[end], onnx.TensorProto.FLOAT, ["n", width]) for end in (0, -1)
    )
    graph = helper.make_graph(nodes, "layers", [x], [y], stored)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    onnx.save(model, folder / "forward.onnx")


def ours(folder, layers, width):
    from onnx_poolgrad import Trainer

    yield
    trainer = Trainer(folder / "step.onnx", learning_rate=RATE, threads=1)
    data = dict(zip(("x0", "labels"), batch(width), strict=True))
    for _ in range(STEPS):
        yield trainer.step(data)
    trainer.save(folder / "trained.onnx")


def pytorch(folder, layers, width):
    import torch
    import torch._dynamo  # the first optimizer would import it, and be charged for its memory

    yield
    torch.set_num_threads(1)
    parameters = [torch.nn.Parameter(torch.from_numpy(weight)) for weight in weights(layers, width)]
    optimizer = torch.optim.AdamW(parameters, RATE, fused=True)
    for _ in range(STEPS):
        optimizer.zero_grad()
        x, labels = map(torch.from_numpy, batch(width))
        for weight in parameters:
            x = torch.nn.functional.linear(x.relu(), weight)
        loss = torch.nn.functional.cross_entropy(x, labels)
        loss.backward()
        optimizer.step()
        yield loss.item()
    torch.save([parameters, optimizer.state_dict()], folder / "trained.pt")


def work(job, folder, layers, width):
    """Prints the losses, the processor's milliseconds for the last step, and the peaks."""
    arguments = (Path(folder), int(layers), int(width))
    if job == "write":
        write_forward(*arguments)
        return
    stages = {"ours": ours, "PyTorch": pytorch}[job](*arguments)
    next(stages)
    imported, losses = megabytes("VmRSS"), [next(stages) for _ in range(STEPS - 1)]
    began = time.process_time()
    losses.append(next(stages))
    spent, stepping = time.process_time() - began, megabytes("VmHWM") - imported
    next(stages, None)
    print(json.dumps([losses, 1000 * spent, stepping, megabytes("VmHWM") - imported]))


def compare(size, layers):
    width = round((size * 2**20 / 4 / layers) ** 0.5)
    with tempfile.TemporaryDirectory() as folder:

        def run(*words):
            return subprocess.run([sys.executable, *words], check=True, stdout=subprocess.PIPE).stdout

        def job(name):
            return run("-m", __spec__.name, "--work", name, folder, str(layers), str(width))

        job("write")
        paths = [f"{folder}/forward.onnx", "-o", f"{folder}/step.onnx"]
        run("-m", "onnx_poolgrad", "export", *paths, "--optimizer", "adamw")
        (losses, *own), (expected, *peer) = (json.loads(job(name)) for name in ("ours", "PyTorch"))
    np.testing.assert_allclose(losses[:2], expected[:2], rtol=0.01, atol=0.01)
    cells = " | ".join(f"{a:,.0f} / {b:,.0f}" for a, b in zip(own, peer, strict=True))
    print(f"| {size:,} MB in {layers} | {cells} | {own[-1] / peer[-1]:.2f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--megabytes", type=int, nargs="+", default=[100, 1000], help="of weights")
    parser.add_argument("--layers", type=int, nargs="+", default=[1, 8, 400])
    parser.add_argument("--work", nargs=4, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.work:
        work(*options.work)
        return
    print(
        "| weights | step, ms: ours / PyTorch | peak, MB | with a save, MB | ratio |\n|---|---|---|---|---|"
    )
    for size, layers in itertools.product(options.megabytes, options.layers):
        compare(size, layers)


if __name__ == "__main__":
    main()
