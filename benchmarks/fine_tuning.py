"""Fine-tunes all of a pretrained ResNet-18 on digits, here and in PyTorch, on the same batches.

Our time includes both exports. Fails if our losses or accuracy part from PyTorch's.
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


def run(start: Callable[[nn.Module, int], tuple[Step, Predict]], net: nn.Module, threads: int) -> Run:
    digits, labels = map(torch.tensor, load_digits(return_X_y=True))
    images = nn.functional.interpolate(digits.float().view(-1, 1, 8, 8) / 8 - 1, PIXELS, mode="bilinear")
    images, shuffler = images.repeat(1, 3, 1, 1), np.random.default_rng(0)
    held, rest = np.split(shuffler.permutation(len(labels)), [HELD_OUT])
    batches = np.concatenate([shuffler.permutation(rest) for _ in range(EPOCHS)]).reshape(-1, BATCH_SIZE)
    rates = np.linspace(LEARNING_RATE, 0, len(batches), endpoint=False).tolist()
    began = time.perf_counter()
    step, predict = start(copy.deepcopy(net), threads)
    setup = time.perf_counter() - began
    losses = [step(images[rows], labels[rows], rate) for rows, rate in zip(batches, rates, strict=True)]
    guesses = np.concatenate([predict(images[rows]).argmax(1) for rows in np.array_split(held, 15)])
    accuracy = float(np.mean(guesses == labels[held].numpy()))
    return Run(np.array(losses), accuracy, setup, time.perf_counter() - began)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fine_tuning", description=__doc__)
    parser.add_argument("--threads", type=int, default=2, metavar="N")
    threads = parser.parse_args().threads
    torch.manual_seed(0)
    net = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=10).train()
    runs = {"ours": run(ours, net, threads), "PyTorch": run(pytorch, net, threads)}
    print("| | seconds | of which set-up | last epoch's loss | held-out accuracy |\n|---|---|---|---|---|")
    for name, (losses, accuracy, setup, seconds) in runs.items():
        last = losses[-len(losses) // EPOCHS :].mean()
        print(f"| {name} | {seconds:.1f} | {setup:.1f} | {last:.4f} | {accuracy:.2%} |")
    gaps = np.abs(runs["ours"].losses - runs["PyTorch"].losses)
    early = gaps[:COMPARED_STEPS].max()
    print(
        f"\nThe losses differ by {early:.1e} at most in {COMPARED_STEPS} steps, and {gaps.max():.1e} in all."
    )
    return int(early > 1e-2 or runs["ours"].accuracy < runs["PyTorch"].accuracy - 0.01)


if __name__ == "__main__":
    sys.exit(main())
