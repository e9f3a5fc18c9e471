"""ResNet-18 with the ImageNet weights of timm/resnet18.a1_in1k, as a forward ONNX model."""

from __future__ import annotations

import argparse
from collections import OrderedDict
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import Tensor, nn

from onnx_poolgrad.torch import export_module

WEIGHTS = "timm/resnet18.a1_in1k"
MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Block(nn.Module):
    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        stride = after // before
        self.conv1, self.bn1 = nn.Conv2d(before, after, 3, stride, 1, bias=False), nn.BatchNorm2d(after)
        self.conv2, self.bn2 = nn.Conv2d(after, after, 3, 1, 1, bias=False), nn.BatchNorm2d(after)
        shortcut = [nn.Conv2d(before, after, 1, stride, bias=False), nn.BatchNorm2d(after)]
        self.downsample = nn.Sequential(*shortcut) if stride > 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        branch = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu()))
        return (branch + self.downsample(x)).relu()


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
    layers: dict[str, nn.Module] = {
        "preprocess": Preprocess(size),
        "conv1": nn.Conv2d(3, 64, 7, 2, 3, bias=False),
        "bn1": nn.BatchNorm2d(64),
        "relu": nn.ReLU(),
        "maxpool": nn.MaxPool2d(3, 2, 1),
    }
    for stage, (before, after) in enumerate([(64, 64), (64, 128), (128, 256), (256, 512)], 1):
        layers[f"layer{stage}"] = nn.Sequential(Block(before, after), Block(after, after))
    layers |= {"pool": nn.AdaptiveAvgPool2d(1), "flatten": nn.Flatten(), "fc": nn.Linear(512, 1000)}
    net = nn.Sequential(OrderedDict(layers))
    net.load_state_dict(load_file(hf_hub_download(WEIGHTS, "model.safetensors")))
    return net.eval()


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
