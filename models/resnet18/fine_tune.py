"""Fine-tunes an ImageNet ResNet-18 on scikit-learn's digits. PyTorch only writes the forward model."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
import resnet
import torch
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import onnx_poolgrad as pg

import onnxruntime

Arrays = dict[str, npt.NDArray[Any]]

TRAINED = ["layer4.*", "fc.*"]
EPOCHS = 4
BATCH_SIZE = 32
LEARNING_RATE = 4e-3
EXPECTED_ACCURACY = 0.95


def digits() -> tuple[Arrays, Arrays]:
    images, labels = load_digits(return_X_y=True)
    images = (images / 16).reshape(-1, 1, 8, 8).astype(np.float32)
    x, held_x, y, held_y = train_test_split(images, labels, test_size=0.25, stratify=labels, random_state=0)
    return {"input": x, "labels": y}, {"input": held_x, "labels": held_y}


def make_net() -> torch.nn.Module:
    torch.manual_seed(0)
    net = resnet.pretrained(size=64)
    net.fc = torch.nn.Linear(512, 10)
    net.layer4.train()  # The stages before it keep ImageNet's statistics.
    return net


def train(trainer: pg.Trainer, data: Arrays, held_out: Arrays) -> tuple[list[float], list[float]]:
    """Returns each step's loss, and the held-out accuracy before training and after each epoch."""
    count, shuffler = len(data["labels"]), np.random.default_rng(0)
    batches = count // BATCH_SIZE
    rates = iter(np.linspace(LEARNING_RATE, 0, EPOCHS * batches, endpoint=False))
    losses, accuracies = [], [trainer.evaluate(held_out).accuracy]
    for epoch in range(1, EPOCHS + 1):
        for indices in np.array_split(shuffler.permutation(count), batches):
            batch = {name: array[indices] for name, array in data.items()}
            losses.append(trainer.step(batch, learning_rate=next(rates)))
        accuracies.append(trainer.evaluate(held_out).accuracy)
        print(f"epoch {epoch}  loss {np.mean(losses[-batches:]):.4f}  held-out accuracy {accuracies[-1]:.2%}")
    return losses, accuracies


def draw(losses: list[float], accuracies: list[float], path: Path) -> None:
    figure = Figure(figsize=(8, 2.8), layout="constrained")
    left, right = figure.subplots(1, 2)
    left.semilogy(np.linspace(0, EPOCHS, len(losses)), losses, linewidth=1)
    left.set(title="Training loss of each step")
    right.plot(100 * np.array(accuracies), marker="o")
    right.set(title="Held-out accuracy (%)", ylim=(0, 115), yticks=range(0, 101, 25))
    for epoch, accuracy in enumerate(accuracies):
        right.annotate(
            f"{100 * accuracy:.1f}", (epoch, 100 * accuracy + 6), ha="center" if epoch else "right"
        )
    for axes in (left, right):
        axes.set(xlabel="epoch", xticks=range(EPOCHS + 1), xlim=(-0.5, EPOCHS + 0.3))
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-o", "--output", type=Path, default=Path("out"), help="a folder (default: out)")
    parser.add_argument("--threads", type=int, metavar="N", help="default: all cores")
    arguments = parser.parse_args()
    folder = arguments.output
    folder.mkdir(parents=True, exist_ok=True)

    data, held_out = digits()
    np.savez(folder / "digits.npz", **data)
    np.savez(folder / "digits-held-out.npz", **held_out)
    resnet.write_forward(make_net(), (1, 8, 8), folder / "resnet18.onnx")
    step = pg.export_training_graph(folder / "resnet18.onnx", optimizer="adamw", train=TRAINED)
    trainer = pg.Trainer(step, threads=arguments.threads)
    losses, accuracies = train(trainer, data, held_out)
    trainer.save(folder / "digits.onnx", inference=True)
    draw(losses, accuracies, folder / "digits.png")

    (scores,) = onnxruntime.InferenceSession(folder / "digits.onnx").run(None, {"input": held_out["input"]})
    right, count = int((scores.argmax(1) == held_out["labels"]).sum()), len(scores)
    print(f"{folder / 'digits.onnx'} on plain onnxruntime: {right} of {count} right, {right / count:.2%}")
    return 0 if right / count == accuracies[-1] > EXPECTED_ACCURACY else 1


if __name__ == "__main__":
    sys.exit(main())
