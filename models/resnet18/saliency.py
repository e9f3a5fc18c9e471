"""Shows what an ImageNet ResNet-18 looks at: the gradient at its input, and Grad-CAM at its last stage."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
import onnx
import resnet
import torch
from kinks import SameSides
from matplotlib import cbook
from matplotlib.figure import Figure
from PIL import Image, ImageOps

import onnx_poolgrad as pg

Array = npt.NDArray[Any]

SIZE = 224
TOLERANCE = 1e-4
ROUNDING = 1e-5
"""How far from a kink float32 may take the other side, as a share of the layer's largest value."""


def read_image(path: Path | None) -> Array:
    with Image.open(path or cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)) as image:
        square = ImageOps.fit(ImageOps.exif_transpose(image).convert("RGB"), (SIZE, SIZE))
    return np.asarray(square, np.float32).transpose(2, 0, 1)[None] / 255


def explain(forward: Path, image: Array, label: int | None) -> tuple[int, Array, Array, list[Array]]:
    """The class explained, its score's gradient at the image, its Grad-CAM map, and each ReLU's result."""
    model = onnx.load(forward)
    relus = [node.output[0] for node in model.graph.node if node.op_type == "Relu"]
    session = pg.create_session(pg.export_training_graph(model, "none", freeze="*", wrt=["input", *relus]))

    feeds = {"input": image, "scores_grad": np.zeros((1, 1000), np.float32)}
    if label is None:
        label = int(session.run(["scores"], feeds)[0].argmax())
    feeds["scores_grad"][0, label] = 1
    gradient, map_gradients, *maps = session.run(["input_grad", f"{relus[-1]}_grad", *relus], feeds)
    grad_cam = (maps[-1] * map_gradients.mean((2, 3), keepdims=True)).sum(1).clip(min=0)
    return label, gradient[0], grad_cam[0], maps


def difference_from_pytorch(net: torch.nn.Module, image: Array, label: int, gradient: Array) -> float:
    x = torch.tensor(image, dtype=torch.float64, requires_grad=True)
    (expected,) = torch.autograd.grad(net.double()(x)[0, label], x)
    return float(np.linalg.norm(gradient - expected[0].numpy()) / expected.norm().item())


def draw(image: Array, label: int, gradient: Array, grad_cam: Array, path: Path) -> None:
    figure = Figure(figsize=(8, 3.1), layout="constrained")
    panels = figure.subplots(1, 3)
    photo, saliency = image[0].transpose(1, 2, 0), np.abs(gradient).max(0)
    panels[0].imshow(photo)
    panels[1].imshow(saliency, cmap="inferno", vmax=np.quantile(saliency, 0.995))
    panels[2].imshow(photo.mean(2), cmap="gray")
    panels[2].imshow(grad_cam, cmap="inferno", alpha=0.7, extent=(0, SIZE, SIZE, 0), interpolation="bicubic")
    for axes, title in zip(panels, (f"ImageNet class {label}", "Input gradient", "Grad-CAM"), strict=True):
        axes.set_title(title)
        axes.set_axis_off()
    figure.savefig(path, dpi=90)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", type=Path, nargs="?", help="default: Matplotlib's photo of Grace Hopper")
    parser.add_argument("--label", type=int, choices=range(1000), metavar="N", help="default: the top class")
    parser.add_argument("-o", "--output", type=Path, default=Path("out"), help="a folder (default: out)")
    arguments = parser.parse_args()
    arguments.output.mkdir(parents=True, exist_ok=True)
    forward, picture = arguments.output / "imagenet.onnx", arguments.output / "saliency.png"

    image, net = read_image(arguments.image), resnet.pretrained(SIZE)
    resnet.write_forward(net, (3, SIZE, SIZE), forward)
    label, gradient, grad_cam, rectified = explain(forward, image, arguments.label)
    draw(image, label, gradient, grad_cam, picture)
    with SameSides(map(torch.tensor, rectified)) as sides:
        difference = difference_from_pytorch(net, image, label, gradient)
    print(
        f"{picture} shows class {label}; its gradient differs from PyTorch's by {difference:.1e} of its norm"
    )
    print(f"kinks passed on the other side than in float64: {sides.flips}, within {sides.margin:.1e} of it")
    return 0 if difference < TOLERANCE and sides.margin < ROUNDING else 1


if __name__ == "__main__":
    sys.exit(main())
