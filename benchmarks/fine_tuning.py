"""Fine-tunes all of a pretrained ResNet-18 on digits, here and in PyTorch, on the same batches.

Our time includes both exports. This training blows rounding errors up within a few steps, so the first
losses of both sides are compared with a run in float64. Fails if ours stray twice as far as PyTorch's,
or if our accuracy is a point lower.
"""

from __future__ import annotations

import argparse
import copy
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import timm
import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

import onnx_poolgrad as pg

EPOCHS, BATCH_SIZE, PIXELS, HELD_OUT = 3, 32, 128, 453
LEARNING_RATE = 5e-4
COMPARED_STEPS = 10

Batch = tuple[Tensor, Tensor, float]
Step = Callable[[Tensor, Tensor, float], float]
Predict = Callable[[Tensor], np.ndarray]


class Run(NamedTuple):
    losses: np.ndarray
    accuracy: float
    setup_seconds: float
    seconds: float


def ours(net: nn.Module, threads: int) -> tuple[Step, Predict]:
    example = torch.zeros(2, 3, PIXELS, PIXELS)
    forward = pg.torch.export_module(net, example, input_names=["input"], output_names=["scores"])
    trainer = pg.Trainer(pg.export_training_graph(forward, optimizer="adamw"), threads=threads)
    return (
        lambda x, labels, rate: trainer.step(
            {"input": x.numpy(), "labels": labels.numpy()}, learning_rate=rate
        ),
        lambda x: trainer.predict({"input": x.numpy()})["scores"],
    )


def pytorch(net: nn.Module, threads: int) -> tuple[Step, Predict]:
    torch.set_num_threads(threads)
    net = net.to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(net.parameters(), fused=True)

    def step(x: Tensor, labels: Tensor, rate: float) -> float:
        optimizer.param_groups[0]["lr"] = rate
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(net(x.contiguous(memory_format=torch.channels_last)), labels)
        loss.backward()
        optimizer.step()
        return loss.item()

    return step, torch.no_grad()(lambda x: net.eval()(x).numpy())


def digits() -> tuple[list[Batch], Tensor, Tensor]:
    """The batches with their learning rates, and the held-out images and labels."""
    pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
    images = nn.functional.interpolate(pixels.float().view(-1, 1, 8, 8) / 8 - 1, PIXELS, mode="bilinear")
    images, shuffler = images.repeat(1, 3, 1, 1), np.random.default_rng(0)
    held, rest = np.split(shuffler.permutation(len(labels)), [HELD_OUT])
    order = np.concatenate([shuffler.permutation(rest) for _ in range(EPOCHS)]).reshape(-1, BATCH_SIZE)
    rates = np.linspace(LEARNING_RATE, 0, len(order), endpoint=False).tolist()
    batches = [(images[rows], labels[rows], rate) for rows, rate in zip(order, rates, strict=True)]
    return batches, images[held], labels[held]


def run(start: Callable[[nn.Module, int], tuple[Step, Predict]], net: nn.Module, threads: int) -> Run:
    batches, images, labels = digits()
    began = time.perf_counter()
    step, predict = start(copy.deepcopy(net), threads)
    setup = time.perf_counter() - began
    losses = [step(*batch) for batch in batches]
    guesses = np.concatenate([predict(part).argmax(1) for part in images.split(BATCH_SIZE)])
    return Run(
        np.array(losses), float(np.mean(guesses == labels.numpy())), setup, time.perf_counter() - began
    )


def exact_losses(net: nn.Module, threads: int) -> np.ndarray:
    step, _ = pytorch(copy.deepcopy(net).double(), threads)
    return np.array([step(x.double(), labels, rate) for x, labels, rate in digits()[0][:COMPARED_STEPS]])


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fine_tuning", description=__doc__)
    parser.add_argument("--threads", type=int, default=2, metavar="N")
    threads = parser.parse_args().threads
    torch.manual_seed(0)
    net = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=10).train()
    runs = {"ours": run(ours, net, threads), "PyTorch": run(pytorch, net, threads)}
    exact = exact_losses(net, threads)
    gaps = {name: np.abs(each.losses[:COMPARED_STEPS] - exact) for name, each in runs.items()}
    print("| | seconds | of which set-up | loss against float64 | last epoch's loss | held-out accuracy |")
    print("|---" * 6 + "|")
    for name, (losses, accuracy, setup, seconds) in runs.items():
        gap, last = gaps[name].mean(), losses[-len(losses) // EPOCHS :].mean()
        print(f"| {name} | {seconds:.0f} | {setup:.0f} | {gap:.3f} | {last:.2f} | {accuracy:.1%} |")
    strays = gaps["ours"][0] > 1e-4 or gaps["ours"].mean() > 2 * gaps["PyTorch"].mean()
    return int(strays or runs["ours"].accuracy < runs["PyTorch"].accuracy - 0.01)


if __name__ == "__main__":
    sys.exit(main())
