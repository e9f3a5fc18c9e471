"""ResNet-18 with the ImageNet weights of timm/resnet18.a1_in1k, as a forward ONNX model."""

from __future__ import annotations

import argparse
from collections import OrderedDict
from pathlib import Path

import timm
import torch
from torch import Tensor, nn

from onnx_poolgrad.torch import export_module

WEIGHTS = "resnet18.a1_in1k"
MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Preprocess(nn.Module):
    """Takes gray or RGB images with values from 0 to 1, of any size."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size

    def forward(self, x: Tensor) -> Tensor:
        x = nn.functional.interpolate(x, (self.size, self.size), mode="bilinear")
        return (x - torch.tensor(MEAN).view(3, 1, 1)) / torch.tensor(DEVIATION).view(3, 1, 1)


def pretrained(size: int) -> nn.Sequential:
    """The net, behind a step that scales its input to `size` pixels square."""
    net = timm.create_model(WEIGHTS, pretrained=True, act_layer=lambda inplace: nn.ReLU())
    return nn.Sequential(OrderedDict([("preprocess", Preprocess(size)), *net.named_children()])).eval()


def write_forward(net: nn.Module, image_shape: tuple[int, ...], path: Path) -> None:
    export_module(net, torch.rand(2, *image_shape), path, input_names=["input"], output_names=["scores"])


def main() -> None:
    parser = argparse.ArgumentParser(description="Write the plain net, for normalised images of any size.")
    parser.add_argument("output", type=Path)
    path, net = parser.parse_args().output, pretrained(size=224)[1:]
    names = {"input_names": ["input"], "output_names": ["scores"]}
    sizes = {0: "batch", 2: "height", 3: "width"}
    export_module(net, torch.rand(2, 3, 224, 224), path, dynamic_shapes=(sizes,), **names)


if __name__ == "__main__":
    main()
